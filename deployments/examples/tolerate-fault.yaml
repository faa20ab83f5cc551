# A diagnostic pod on a GPU that an XID has fenced. It stays Pending until there is one.
# Needs Kubernetes 1.36 or newer: by default, older clusters have no device taints.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: tolerate-fault
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].health == 'Unhealthy'
            tolerations:
              - {key: gpu.nvidia.com/xid, operator: Exists, effect: NoSchedule}
---
apiVersion: v1
kind: Pod
metadata:
  name: tolerate-fault
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: tolerate-fault
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
