{{- if .Values.deviceClasses.create }}
{{- range list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.nvidia.com
  labels: {{- include "gpuward.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ . }}'
  {{- if eq . "gpu" }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
