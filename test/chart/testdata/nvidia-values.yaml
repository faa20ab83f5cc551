# What someone who runs NVIDIA's chart beside the GPU Operator might have.
nvidiaDriverRoot: /run/nvidia/driver
gpuResourcesEnabledOverride: true
consumableShares: ""
resourceApiVersion: ""
logVerbosity: "4"
featureGates:
  NVMLDeviceHealthCheck: true
  ComputeDomainCliques: false
resources:
  gpus: {enabled: true}
  computeDomains: {enabled: true}
controller:
  affinity: null
  priorityClassName: ""
kubeletPlugin:
  updateStrategy:
    rollingUpdate: {maxUnavailable: "100%"}
  nodeSelector:
    nvidia.com/dra-kubelet-plugin: "true"
  networkPolicy: {enabled: false}
  containers:
    computeDomains: {healthcheckPort: 51515}
    gpus:
      env:
        - {name: ADDITIONAL_XIDS_TO_IGNORE, value: "48,109"}
        - {name: LOG_VERBOSITY, value: "6"}
