apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: budgets.trimtab.dev
spec:
  group: trimtab.dev
  scope: Namespaced
  names: { kind: Budget, plural: budgets, singular: budget }
  versions:
    - name: v1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Pods, type: integer, jsonPath: .status.pods }
        - { name: Nodes, type: integer, jsonPath: .status.nodeCount }
        - { name: CPU-Used, type: string, jsonPath: .status.cpu.used }
        - { name: CPU-Granted, type: string, jsonPath: .status.cpu.granted }
        - { name: Memory-Used, type: string, jsonPath: .status.memory.used }
        - { name: Memory-Granted, type: string, jsonPath: .status.memory.granted }
        - { name: Observe, type: boolean, jsonPath: .spec.observe }
        - { name: Warning, type: string, jsonPath: ".status.warnings[0]" }
      schema:
        openAPIV3Schema:
          description: What the pods that it selects in its own namespace may use between them.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector]
              x-kubernetes-validations:
                - rule: has(self.cpu) || has(self.memory)
                  message: a Budget needs cpu, memory or both
              properties:
                selector:
                  description: A label selector. An empty one selects every pod in the namespace.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: { type: string }
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: { type: string }
                          operator: { type: string, enum: [In, NotIn, Exists, DoesNotExist] }
                          values: { type: array, items: { type: string } }
                cpu:
                  description: A quantity, such as 4, "1.5" or 1500m.
                  x-kubernetes-int-or-string: true
                  pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                memory:
                  description: A quantity, such as 2Gi.
                  x-kubernetes-int-or-string: true
                  pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                observe:
                  description: Report use and grants, and limit nothing.
                  type: boolean
                  default: false
            status:
              description: Use and grants, in all and for the nodes with the largest shares.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: budgetleases.trimtab.dev
spec:
  group: trimtab.dev
  scope: Cluster
  names: { kind: BudgetLease, plural: budgetleases, singular: budgetlease }
  versions:
    - name: v1
      served: true
      storage: true
      subresources: { status: {} }
      schema:
        openAPIV3Schema:
          description: One node's shares of every Budget. The controller writes the spec, and the node the status.
          type: object
          properties:
            spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
            status: { type: object, x-kubernetes-preserve-unknown-fields: true }
