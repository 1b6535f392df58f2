apiVersion: v1
kind: Namespace
metadata:
  name: trimtab-system
  labels: { pod-security.kubernetes.io/enforce: privileged }
---
# GKE admits pods of these classes outside kube-system only under a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: { name: critical-pods, namespace: trimtab-system }
spec:
  hard: { pods: 1G }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical] }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: controller, namespace: trimtab-system }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: node, namespace: trimtab-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: trimtab-controller }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [trimtab.dev], resources: [budgets], verbs: [list, watch] }
  - { apiGroups: [trimtab.dev], resources: [budgets/status], verbs: [update] }
  - { apiGroups: [trimtab.dev], resources: [budgetleases], verbs: [list, watch, create, update, delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: trimtab-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-controller }
subjects: [{ kind: ServiceAccount, name: controller, namespace: trimtab-system }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: election, namespace: trimtab-system }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [trimtab-controller], verbs: [get, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: election, namespace: trimtab-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: election }
subjects: [{ kind: ServiceAccount, name: controller, namespace: trimtab-system }]
---
# A node reads no pod and no Budget, and cannot change a share.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: trimtab-node }
rules:
  - { apiGroups: [trimtab.dev], resources: [budgetleases], verbs: [list, watch] }
  - { apiGroups: [trimtab.dev], resources: [budgetleases/status], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: trimtab-node }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-node }
subjects: [{ kind: ServiceAccount, name: node, namespace: trimtab-system }]
---
# RBAC cannot tell one node from another. A pod's token names its node, since Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: { name: trimtab-node }
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [trimtab.dev], apiVersions: ["*"], operations: [UPDATE], resources: [budgetleases/status] }
  matchConditions:
    - name: from-a-node
      expression: request.userInfo.username == 'system:serviceaccount:trimtab-system:node'
  validations:
    - expression: request.name in request.userInfo.extra['authentication.kubernetes.io/node-name']
      message: a node may renew only its own lease
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: { name: trimtab-node }
spec: { policyName: trimtab-node, validationActions: [Deny] }
