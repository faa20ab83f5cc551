# Its pod is scheduled at once, and prepared only when the ConfigMap "gated" exists.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gated}
spec:
  spec:
    devices:
      requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gated}
spec:
  selector:
    matchLabels: {app: gated}
  template:
    metadata:
      labels: {app: gated}
    spec:
      resourceClaims: [{name: gpu, resourceClaimTemplateName: gated}]
      volumes: [{name: gate, configMap: {name: gated}}]
      containers:
        - name: main
          image: localhost/shell:dev
          command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
          volumeMounts: [{name: gate, mountPath: /gate}]
          resources:
            claims: [{name: gpu}]
