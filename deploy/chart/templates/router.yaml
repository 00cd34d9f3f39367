{{- $ports := include "kvfabric.ports" . | fromYaml }}
{{- $secret := .Values.secret }}
{{- $settings := .Values.router }}
{{- $router := dict "root" . "component" "router" "settings" $settings }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "kvfabric.componentLabels" $router | nindent 4 }}
spec:
  replicas: {{ int $settings.replicas }}
  # A router is not ready until it has a server.
  progressDeadlineSeconds: {{ add .Values.servers.startSeconds 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "kvfabric.componentLabels" $router | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvfabric.componentLabels" $router | nindent 8 }}
      annotations: {{ toJson $settings.podAnnotations }}
    spec:
      {{- include "kvfabric.podSpec" $router | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvfabric.componentLabels" $router | nindent 14 }}
      containers:
        - name: router
          image: {{ $settings.image | default .Values.image | toJson }}
          command: [kvfabric, router]
          args:
            - --host=0.0.0.0
            - --port={{ $ports.http }}
            - --metrics-port={{ $ports.metrics }}
            - --log=json
            - --vllm-prefill=dns+http://{{ .Release.Name }}-prefill.{{ .Release.Namespace }}.svc:{{ $ports.http }}
            - --vllm-decode=dns+http://{{ .Release.Name }}-decode.{{ .Release.Namespace }}.svc:{{ $ports.http }}
            {{- include "kvfabric.arguments" $settings.args | trim | nindent 12 }}
          env:
            {{- include "kvfabric.secretVariable" (dict "variable" "KVFABRIC_API_KEY" "secret" $secret.name "entry" $secret.apiKey) | nindent 12 }}
            {{- include "kvfabric.secretVariable" (dict "variable" "VLLM_API_KEY" "secret" $secret.name "entry" $secret.serverApiKey) | nindent 12 }}
            {{- range $settings.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $ports.http }}}
            - {name: metrics, containerPort: {{ $ports.metrics }}}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          # SIGTERM closes the port, so it must have left the Service by then.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ int $settings.leaveSeconds }}"]
          resources: {{ toJson $settings.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "kvfabric.componentLabels" $router | nindent 4 }}
spec:
  type: {{ $settings.serviceType }}
  ipFamilies: [IPv4]
  selector: {{- include "kvfabric.componentLabels" $router | nindent 4 }}
  ports:
    - {name: http, port: {{ $ports.http }}}
