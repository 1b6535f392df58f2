apiVersion: v1
kind: ConfigMap
metadata: { name: trimtab, namespace: trimtab-system }
data:
  trimtab.toml: |
    [limits]

    # For pods' latency classes, on nodes with sched_ext:
    # [sched]
    # policy = "slo"
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: controller, namespace: trimtab-system }
spec:
  replicas: 2
  selector: { matchLabels: { app.kubernetes.io/name: trimtab-controller } }
  template:
    metadata: { labels: { app.kubernetes.io/name: trimtab-controller } }
    spec:
      serviceAccountName: controller
      priorityClassName: system-cluster-critical
      containers:
        - name: controller
          image: trimtab
          command: [trimtab-kube, controller]
          env: [{ name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }]
          resources: { requests: { cpu: 100m, memory: 128Mi } }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: node, namespace: trimtab-system }
spec:
  selector: { matchLabels: { app.kubernetes.io/name: trimtab-node } }
  template:
    metadata: { labels: { app.kubernetes.io/name: trimtab-node } }
    spec:
      serviceAccountName: node
      priorityClassName: system-node-critical
      nodeSelector: { kubernetes.io/os: linux }
      tolerations: [{ operator: Exists }]
      hostPID: true
      containers:
        - name: daemon
          image: trimtab
          command: [trimtab, run, --config, /etc/trimtab/trimtab.toml]
          readinessProbe: { exec: { command: [trimtab, status] }, periodSeconds: 30, timeoutSeconds: 10 }
          resources: { requests: { cpu: 100m, memory: 64Mi } }
          # It loads BPF, and needs the host's cgroup namespace, which only this gives.
          securityContext: { privileged: true }
          volumeMounts:
            - { name: config, mountPath: /etc/trimtab, readOnly: true }
            - { name: run, mountPath: /run/trimtab }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: bpf, mountPath: /sys/fs/bpf }
        - name: node
          image: trimtab
          command: [trimtab-kube, node, --cgroups, /host/cgroup]
          env: [{ name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }]
          resources: { requests: { cpu: 20m, memory: 32Mi } }
          # The control socket is root's.
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: run, mountPath: /run/trimtab }
            - { name: cgroups, mountPath: /host/cgroup, readOnly: true }
      volumes:
        - { name: config, configMap: { name: trimtab } }
        # The journal must outlast the pod.
        - { name: run, hostPath: { path: /run/trimtab, type: DirectoryOrCreate } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: DirectoryOrCreate } }
