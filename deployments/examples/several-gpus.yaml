# A pod with two GPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: several-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
---
apiVersion: v1
kind: Pod
metadata:
  name: several-gpus
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: several-gpus
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
