{{- define "gpuward.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough for the DaemonSet's suffix. */}}
{{- define "gpuward.fullname" -}}
{{- $name := include "gpuward.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{ .Values.fullnameOverride | default $full | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "gpuward.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "gpuward.serviceAccountName" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "gpuward.fullname" .) }}
{{- else -}}
{{ required "serviceAccount.name is required when serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{- define "gpuward.selectorLabels" -}}
{{- $standard := dict "app.kubernetes.io/name" (include "gpuward.name" .) "app.kubernetes.io/instance" .Release.Name -}}
{{ .Values.selectorLabelsOverride | default $standard | toYaml }}
{{- end }}

{{- define "gpuward.labels" -}}
app.kubernetes.io/name: {{ include "gpuward.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes a list of the root and further labels, which win. */}}
{{- define "gpuward.labelsWith" -}}
{{- $labels := include "gpuward.labels" (first .) | fromYaml -}}
{{- range $key, $value := last . }}{{ $_ := set $labels $key (toString $value) }}{{ end -}}
{{ toYaml $labels }}
{{- end }}

{{/* A repository that already ends in a tag or a digest is taken whole. */}}
{{- define "gpuward.image" -}}
{{- $repository := required "image.repository is required: push the result of `make image` and name it here" .Values.image.repository -}}
{{- if not (base $repository | contains ":") -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ $repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- else if .Values.image.tag -}}
{{ fail (printf "image.repository %s has a tag or digest, and image.tag is set too: remove one" $repository) }}
{{- else -}}
{{ $repository }}
{{- end -}}
{{- end }}

{{- define "gpuward.registrarDirectory" -}}
{{ .Values.kubeletPlugin.kubeletRegistrarDirectoryPath | default (print .Values.kubeletRoot "/plugins_registry") | clean }}
{{- end }}

{{- define "gpuward.pluginsDirectory" -}}
{{ .Values.kubeletPlugin.kubeletPluginsDirectoryPath | default (print .Values.kubeletRoot "/plugins") | clean }}
{{- end }}

{{/*
The plugin's settings, as a list of variables. They are not arguments so that a command run with
`kubectl exec` inherits them.
*/}}
{{- define "gpuward.env" -}}
{{- $plugin := .Values.kubeletPlugin -}}
{{- $health := .Values.health -}}
{{- $gates := list -}}
{{- range $name, $on := .Values.featureGates -}}
  {{- $gates = append $gates (printf "%s=%v" $name $on) -}}
{{- end -}}
{{- $settings := dict
  "NVIDIA_VISIBLE_DEVICES" "void"
  "NVIDIA_DRIVER_ROOT" .Values.nvidiaDriverRoot
  "NVIDIA_CDI_HOOK_PATH" .Values.nvidiaCDIHookPath
  "CDI_ROOT" (clean .Values.cdiRoot)
  "KUBELET_REGISTRAR_DIRECTORY_PATH" (include "gpuward.registrarDirectory" .)
  "KUBELET_PLUGINS_DIRECTORY_PATH" (include "gpuward.pluginsDirectory" .)
  "HEALTH_MONITORING" ($health.monitoring | default "off")
  "FENCE_MODE" $health.fenceMode
  "ADDITIONAL_XIDS_TO_IGNORE" (join "," $health.additionalXidsToIgnore)
  "ADDITIONAL_XIDS_TO_FENCE" (join "," $health.additionalXidsToFence)
  "FENCE_UNKNOWN_XIDS" $health.fenceUnknownXids
  "WAIT_FOR_FABRIC" $health.waitForFabric
  "PROBE_INTERVAL" $health.probeInterval
  "HANG_TIMEOUT" $health.hangTimeout
  "DRIVER_GRACE_PERIOD" $health.driverGracePeriod
  "RECOVERY_DELAY" $health.recoveryDelay
  "DYNAMIC_MIG" .Values.dynamicMIG
  "CONSUMABLE_SHARES" .Values.consumableShares
  "NODE_CONDITION" .Values.remediation.nodeCondition
  "DELETE_REFUSED_PODS" .Values.remediation.deleteRefusedPods
  "DELETE_REFUSED_PODS_AFTER" .Values.remediation.deleteRefusedPodsAfter
  "EVICT_ON_FATAL_FAULT" .Values.remediation.evictOnFatalFault
  "FEATURE_GATES" (join "," $gates)
  "LOG_VERBOSITY" .Values.logVerbosity
  "HEALTHCHECK_PORT" $plugin.containers.gpus.healthcheckPort
  "HTTP_ENDPOINT" (ternary $plugin.metrics.gpuHttpEndpoint "" $plugin.metrics.enabled)
  "METRICS_PATH" $plugin.metrics.metricsPath
-}}
{{- $env := dict "NODE_NAME" (dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) -}}
{{- range $name, $value := $settings -}}
  {{- if not (has $value (list nil "")) -}}
    {{- $_ := set $env $name (dict "name" $name "value" (toString $value)) -}}
  {{- end -}}
{{- end -}}
{{- range $plugin.containers.gpus.env -}}
  {{- $_ := unset $env .name -}}
{{- end -}}
{{- $list := list -}}
{{- range $env -}}
  {{- $list = append $list . -}}
{{- end -}}
{{ concat $list ($plugin.containers.gpus.env | default list) | toYaml }}
{{- end }}
