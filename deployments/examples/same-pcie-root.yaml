# Two GPUs under the same PCIe root complex, for faster transfers between them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: same-pcie-root
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - requests: [gpu]
          matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: same-pcie-root
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: same-pcie-root
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
