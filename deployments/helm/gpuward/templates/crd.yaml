{{- /* A template, since Helm never upgrades what is in crds/. */ -}}
{{- if .Values.crd.create -}}
{{- $crd := .Files.Get "files/gpuward.dev_gpus.yaml" | fromYaml -}}
{{- $_ := set $crd.metadata "labels" (include "gpuward.labels" . | fromYaml) -}}
{{ toYaml $crd }}
{{- end }}
