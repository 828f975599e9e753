{{- $pools := dict }}
{{- range $name, $own := .Values.pools }}
{{- /* `merge` would put a default in the place of the pool's own 0, false or []. */}}
{{- $pool := deepCopy $.Values.poolDefaults }}
{{- range $key, $value := $own }}
{{- $default := get $pool $key }}
{{- $_ := set $pool $key $value }}
{{- if kindIs "map" $default }}
{{- $_ := set $pool $key (mergeOverwrite $default $value) }}
{{- end }}
{{- end }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- range $name, $pool := $pools }}
{{- $nodes := include "normcheck.nodesLeftOver" (dict "pool" $pool "pools" $pools) | fromJsonArray }}
{{- $worker := dict "root" $ "component" "worker" "pool" $name "image" $pool.image "values" $pool }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-worker-{{ $name }}
  labels:
    {{- include "normcheck.labels" $worker | nindent 4 }}
spec:
  replicas: {{ $pool.replicas }}
  # A new pod needs the device that an old one holds, and that one may drain for long.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 50%}
  progressDeadlineSeconds: {{ add $pool.drainSeconds 600 }}
  selector:
    matchLabels:
      {{- include "normcheck.selector" $worker | nindent 6 }}
  template:
    metadata:
      {{- include "normcheck.podMetadata" $worker | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: {{ int64 $pool.drainSeconds }}
      # The pause container is then process 1, and reaps what a crashed runtime leaves behind.
      shareProcessNamespace: true
      {{- if or $pool.exclusiveNode $nodes }}
      affinity:
      {{- end }}
      {{- with $nodes }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range . }}
              - matchExpressions: {{ toJson . }}
              {{- end }}
      {{- end }}
      {{- if $pool.exclusiveNode }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: normcheck, app.kubernetes.io/component: worker}
      {{- end }}
      {{- include "normcheck.pod" $worker | nindent 6 }}
      containers:
        - name: worker
          args:
            - worker
            - --pool={{ $name }}
            {{- range $pool.devices }}
            - --device={{ . }}
            {{- end }}
            {{- range $pool.args }}
            - {{ toJson . }}
            {{- end }}
          {{- include "normcheck.container" $worker | nindent 10 }}
            {{- with $.Values }}
            {{- include "normcheck.fromSecret" (list "NORMCHECK_BROKER_URL" .redis.existingSecret .redis.urlKey) | nindent 12 }}
            {{- include "normcheck.fromSecret" (list "NORMCHECK_TOKEN" .tokens.existingSecret .tokens.workerKey) | nindent 12 }}
            {{- end }}
            - {name: NORMCHECK_URL, value: "http://{{ $.Release.Name }}-api:{{ $.Values.service.port }}"}
            - {name: NORMCHECK_HEALTH_FILE, value: /tmp/alive}
            {{- if and $pool.exclusiveNode (not (hasKey (default dict $pool.env) "NORMCHECK_WORKER_HOST")) }}
            # A drain or a quarantine goes with the name, and so outlasts the pod.
            - name: NORMCHECK_WORKER_HOST
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- end }}
          startupProbe:
            exec: &alive
              command: [sh, -c, 'find "$NORMCHECK_HEALTH_FILE" -mmin -1 | grep -q .']
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec: *alive
            periodSeconds: 30
            timeoutSeconds: 10
{{- end }}
