# One of the MIG devices that an administrator has created. 1g.10gb is the smallest of an 80 GB GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: static-mig
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
---
apiVersion: v1
kind: Pod
metadata:
  name: static-mig
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: static-mig
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
