# A GPU chosen by its attributes: Hopper or newer, at least 64 GiB, and not Degraded.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: cel-selector
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: |-
                    device.attributes['gpu.nvidia.com'].cudaComputeCapability.compareTo(semver('9.0.0')) >= 0 &&
                    device.attributes['gpu.nvidia.com'].health != 'Degraded' &&
                    'memory' in device.capacity['gpu.nvidia.com'] &&
                    device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('64Gi')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: cel-selector
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: cel-selector
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
