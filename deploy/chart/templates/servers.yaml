{{- $ports := include "kvfabric.ports" . | fromYaml }}
{{- $secret := .Values.secret }}
{{- range $component := list "prefill" "decode" }}
{{- $settings := include "kvfabric.serverSettings" (dict "root" $ "component" $component) | fromJson }}
{{- $server := dict "root" $ "component" $component "settings" $settings }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "kvfabric.componentLabels" $server | nindent 4 }}
spec:
  replicas: {{ int $settings.replicas }}
  progressDeadlineSeconds: {{ add $settings.startSeconds $settings.leaveSeconds $settings.drainSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $settings.rollingUpdate }}
  selector:
    matchLabels: {{- include "kvfabric.componentLabels" $server | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvfabric.componentLabels" $server | nindent 8 }}
        kvfabric/rdma: {{ $.Values.rdma.enabled | quote }}
      annotations: {{ toJson $settings.podAnnotations }}
    spec:
      {{- include "kvfabric.podSpec" $server | nindent 6 }}
      containers:
        - name: vllm
          image: {{ required "set `image` to one that was built from deploy/Dockerfile" $.Values.image | toJson }}
          command: [vllm, serve]
          args: {{- include "kvfabric.serverArguments" $server | trim | nindent 12 }}
          env:
            - name: KVFABRIC_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: KVFABRIC_PORT, value: "{{ $ports.session }}"}
            - {name: KVFABRIC_TCP_PORT, value: "{{ $ports.tcp }}"}
            - {name: KVFABRIC_CONTROL_PORT, value: "{{ $ports.control }}"}
            # By default vLLM closes an idle connection after 5 s, perhaps just as a router uses it again.
            - {name: VLLM_HTTP_TIMEOUT_KEEP_ALIVE, value: "600"}
            {{- include "kvfabric.secretVariable" (dict "variable" "KVFABRIC_KEY" "secret" $secret.name "entry" $secret.key) | nindent 12 }}
            {{- include "kvfabric.secretVariable" (dict "variable" "KVFABRIC_OTHER_KEY" "secret" $secret.name "entry" $secret.otherKey) | nindent 12 }}
            {{- include "kvfabric.secretVariable" (dict "variable" "VLLM_API_KEY" "secret" $secret.name "entry" $secret.serverApiKey) | nindent 12 }}
            {{- range $settings.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $ports.http }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $settings.startSeconds 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A busy server answers late, and a restart costs its streams and minutes of loading.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 15
            failureThreshold: 8
          # After SIGTERM, vLLM fails new requests although its /health passes. So it must have left DNS by then.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ int $settings.leaveSeconds }}"]
          resources: {{ include "kvfabric.serverResources" $server }}
          securityContext:
            allowPrivilegeEscalation: false
            {{- if $.Values.rdma.enabled }}
            # A card reads only locked memory.
            capabilities:
              add: [IPC_LOCK]
            {{- end }}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            {{- range $settings.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ toJson $settings.sharedMemory }}}
        {{- range $settings.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# Its name resolves to the pods that are ready, and routers follow it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "kvfabric.componentLabels" $server | nindent 4 }}
spec:
  clusterIP: None
  ipFamilies: [IPv4]
  selector: {{- include "kvfabric.componentLabels" $server | nindent 4 }}
  ports:
    - {name: http, port: {{ $ports.http }}}
{{- end }}
