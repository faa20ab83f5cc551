# Two containers that take long turns on one GPU, which costs latency and saves switching.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: time-slicing
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: TimeSlicing
                timeSlicingConfig:
                  interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: time-slicing
  containers:
    - name: first
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
    - name: second
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
