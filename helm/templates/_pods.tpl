{{/* Each template takes a dict with `root`, the chart's context, and what its comment names. */}}

{{/* `component`, and for workers `pool`. */}}
{{- define "normcheck.selector" -}}
app.kubernetes.io/name: normcheck
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- with .pool }}
normcheck/pool: {{ quote . }}
{{- end }}
{{- end }}

{{/* The same. */}}
{{- define "normcheck.labels" -}}
{{ include "normcheck.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* The same, and `values`: the API's or a pool's. */}}
{{- define "normcheck.podMetadata" -}}
labels:
  {{- include "normcheck.labels" . | nindent 2 }}
{{- with .values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* `values`. It meets the "restricted" Pod Security Standard. */}}
{{- define "normcheck.pod" -}}
automountServiceAccountToken: false
# They would fill the environment with variables that begin with NORMCHECK_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
  {{- with .values.supplementalGroups }}
  supplementalGroups: {{ toJson . }}
  {{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .values "serviceAccountName" "runtimeClassName" "nodeSelector" "tolerations" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
volumes:
  {{- range list "tmp" "home" "data" "cache" }}
  - {name: {{ . }}, emptyDir: {}}
  {{- end }}
  {{- range .values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* `values`, and `image`: a target of the Dockerfile. It ends inside `env`, which the caller goes on with. */}}
{{- define "normcheck.container" -}}
{{- $image := .root.Values.image -}}
image: {{ printf "%s-%s:%s" $image.prefix .image ($image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson (default dict .values.resources) }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: /home/normcheck}
  - {name: data, mountPath: /var/lib/normcheck}
  - {name: cache, mountPath: /var/cache/normcheck}
  {{- range .values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
env:
  {{- range $name, $value := .values.env }}
  {{- /* `quote` alone would write a million as 1e+06. */}}
  - name: {{ quote $name }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | toJson }}
  {{- end }}
{{- end }}

{{/* Takes a list: the variable, the Secret and the key in it. */}}
{{- define "normcheck.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/*
Takes only `pool` and all `pools`. A pod that came first would keep out a pool that has fewer nodes to choose from, as
the CPU's would the NPU's. So a pool stays off the nodes of each that it cannot share with, and whose nodeSelector adds
labels to its own. This gives, as JSON, the lists of conditions of which a node must meet one, or no list for any node.
*/}}
{{- define "normcheck.nodesLeftOver" -}}
{{- $own := default dict .pool.nodeSelector }}
{{- $terms := list list }}
{{- range $other := .pools }}
{{- $theirs := default dict $other.nodeSelector }}
{{- $narrower := gt (len $theirs) (len $own) }}
{{- range $key, $value := $own }}
{{- $narrower = and $narrower (hasKey $theirs $key) (eq (get $theirs $key) $value) }}
{{- end }}
{{- if and $narrower $other.replicas (or $.pool.exclusiveNode $other.exclusiveNode) }}
{{- /* A node is not theirs if it lacks any one of their labels. */}}
{{- $longer := list }}
{{- range $key, $value := $theirs }}
{{- if not (hasKey $own $key) }}
{{- range $terms }}
{{- $longer = append $longer (append . (dict "key" $key "operator" "NotIn" "values" (list $value))) }}
{{- end }}
{{- end }}
{{- end }}
{{- $terms = $longer }}
{{- end }}
{{- end }}
{{- compact $terms | toJson }}
{{- end }}
