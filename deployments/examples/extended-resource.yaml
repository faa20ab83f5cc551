# A pod written for the device plugin: the scheduler turns nvidia.com/gpu into a claim.
# Needs Kubernetes 1.36 or newer: by default, older clusters do not back extended resources by DRA.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  containers:
    - name: main
      image: docker.io/library/ubuntu:24.04
      command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
