{{- /* RBAC cannot tell one node's plugin from another's. A pod's token names its node, so these can. */ -}}
{{- define "gpuward.policies" -}}
slices:
  rule: {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  validations:
    - expression: variables.target.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"gpuward on " + variables.node + " may write only the ResourceSlices of that node"'
    - expression: variables.target.spec.driver == "gpu.nvidia.com"
      message: gpuward may write only the ResourceSlices of driver gpu.nvidia.com
    # A slice in another node's pool could outdate that node's own.
    - expression: request.operation == "DELETE" || variables.target.spec.pool.name == variables.node
      messageExpression: '"gpuward on " + variables.node + " may publish only the pool of that name"'
gpus:
  rule: {apiGroups: [gpuward.dev], apiVersions: ["*"], resources: [gpus, gpus/status], operations: [CREATE, UPDATE, DELETE]}
  validations:
    - expression: variables.target.spec.nodeName == variables.node
      messageExpression: '"gpuward on " + variables.node + " may write only the GPUs of that node"'
    # Or it could take a name that another node needs. A very long node name is cut short.
    - expression: >-
        request.operation != "CREATE" || object.metadata.name == variables.node + "." + object.spec.device ||
        size(variables.node) + size(object.spec.device) >= 253 && object.metadata.name.startsWith(variables.node.substring(0, 160))
      messageExpression: '"gpuward on " + variables.node + " may create only GPUs that are named after that node"'
{{- if .Values.remediation.nodeCondition }}
nodes:
  rule: {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
  validations:
    - expression: variables.target.metadata.name == variables.node
      messageExpression: '"gpuward on " + variables.node + " may write only the status of that node"'
{{- end }}
{{- if .Values.remediation.deleteRefusedPods }}
pods:
  rule: {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  validations:
    - expression: variables.target.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"gpuward on " + variables.node + " may delete only the pods of that node"'
{{- end }}
{{- end }}

{{- if .Values.admissionPolicy.create }}
{{- range $suffix, $policy := include "gpuward.policies" . | fromYaml }}
{{- $name := printf "%s-%s" (include "gpuward.fullname" $) $suffix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpuward.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{{ toJson $policy.rule }}]
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ include "gpuward.namespace" $ }}:{{ include "gpuward.serviceAccountName" $ }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    # No update can change the fields that are checked, so either side of it will do.
    - name: target
      expression: 'request.operation == "CREATE" ? object : oldObject'
  validations:
    - expression: variables.node != ""
      message: gpuward may write only with the token of a pod on a node
      reason: Forbidden
    {{- range $policy.validations }}
    - {{ set . "reason" "Forbidden" | toYaml | indent 6 | trim }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuward.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
