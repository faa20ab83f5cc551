# Two MIG devices of different sizes on one GPU, created for this pod and destroyed after it.
# The GPU must be in MIG mode, and the chart must have dynamicMIG=true.
# Needs Kubernetes 1.36 or newer: by default, older clusters have no partitionable devices.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: dynamic-mig
spec:
  spec:
    devices:
      requests:
        - name: large
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
        - name: small
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '2g.20gb'
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: dynamic-mig
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: dynamic-mig
  containers:
    - name: large
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
            request: large
    - name: small
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
            request: small
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
