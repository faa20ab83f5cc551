# One Blackwell GPU if one is free, or else two GPUs of any kind.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: prioritized-list
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: blackwell
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel:
                    expression: device.attributes['gpu.nvidia.com'].architecture == 'Blackwell'
            - name: any-two
              deviceClassName: gpu.nvidia.com
              count: 2
---
apiVersion: v1
kind: Pod
metadata:
  name: prioritized-list
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: prioritized-list
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
