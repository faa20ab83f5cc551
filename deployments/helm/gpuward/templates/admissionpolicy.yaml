{{- if .Values.admissionPolicy.create -}}
# RBAC cannot tell one node's plugin from another's. A pod's token names its node, so this can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "gpuward.fullname" . }}
  labels: {{- include "gpuward.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ include "gpuward.namespace" . }}:{{ include "gpuward.serviceAccountName" . }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    # An update cannot change the node, the driver or the pool, so either side of it will do.
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject : object'
  validations:
    - expression: variables.node != ""
      message: gpuward may write ResourceSlices only with the token of a pod on a node
      reason: Forbidden
    - expression: variables.slice.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"gpuward on " + variables.node + " may write only the ResourceSlices of that node"'
      reason: Forbidden
    - expression: variables.slice.spec.driver == "gpu.nvidia.com"
      message: gpuward may write only the ResourceSlices of driver gpu.nvidia.com
      reason: Forbidden
    # A slice in another node's pool could outdate that node's own.
    - expression: request.operation == "DELETE" || variables.slice.spec.pool.name == variables.node
      messageExpression: '"gpuward on " + variables.node + " may publish only the pool of that name"'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "gpuward.fullname" . }}
  labels: {{- include "gpuward.labels" . | nindent 4 }}
spec:
  policyName: {{ include "gpuward.fullname" . }}
  validationActions: [Deny]
{{- end }}
