# Two pods on the same GPU: both name one ResourceClaim. Nothing divides its memory between them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-by-pods
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-by-pods-1
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared-by-pods
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-by-pods-2
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: shared-by-pods
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
