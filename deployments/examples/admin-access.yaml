# A monitoring pod that sees every GPU on its node, in use or not, and takes none away.
# Kubernetes allows that only in a namespace with the label below.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-admin
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
            # Without this, one tainted GPU would keep the pod off the node.
            tolerations:
              - operator: Exists
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
