apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [crds.yaml, rbac.yaml, workloads.yaml]
# Give the name under which you pushed the image.
images: [{ name: trimtab, newName: trimtab, newTag: 0.1.0 }]
