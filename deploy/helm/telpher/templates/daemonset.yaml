{{- $ram := include "telpher.gibibytes" .Values.ram | atoi }}
{{- $headroom := include "telpher.gibibytes" .Values.headroom | atoi }}
{{- if ge $ram (mul 9 $headroom) }}{{ fail "headroom has to be more than a ninth of ram: the server takes 90% of its limit at most" }}{{ end }}
{{- if regexMatch "[:@][^/]*$" .Values.image.repository }}{{ fail "image.repository has a tag: give that as image.tag" }}{{ end }}
{{- if and .Values.capacity (not .Values.dirs) }}{{ fail "capacity needs dirs" }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "telpher.name" . }}
  labels: {{- include "telpher.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "telpher.labels" . | nindent 6 }}
  updateStrategy:
    # Two servers cannot share a socket or a directory, so the old pod has to go first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{- include "telpher.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than TELPHER_SHUTDOWN_TIMEOUT.
      terminationGracePeriodSeconds: 60
      containers:
        - name: telpher
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            {{- range $name, $value := mergeOverwrite (include "telpher.variables" . | fromYaml) .Values.env }}
            {{- if $value }}
            - {name: {{ quote $name }}, value: {{ toJson $value }}}
            {{- end }}
            {{- end }}
            {{- if not (hasKey .Values.env "TELPHER_PEER_ADVERTISE") }}
            - {name: TELPHER_PEER_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: metrics, containerPort: 9400}
            - {name: peers, containerPort: 7400}
          resources:
            requests: {cpu: {{ .Values.cpu | quote }}, memory: {{ add $ram $headroom }}Gi}
            limits: {memory: {{ add $ram $headroom }}Gi}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          securityContext:
            # Root only because the kubelet makes host paths for root.
            runAsUser: 0
            runAsGroup: {{ int64 .Values.group }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/telpher}
            {{- range $i, $_ := .Values.dirs }}
            - {name: cache-{{ $i }}, mountPath: /cache/{{ $i }}}
            {{- end }}
            {{- if .Values.keySecret }}
            - {name: keys, mountPath: /etc/telpher, readOnly: true}
            {{- end }}
            {{- if .Values.shared.claim }}
            - {name: shared, mountPath: /shared}
            {{- end }}
      volumes:
        - {name: socket, hostPath: {path: {{ toJson .Values.socketDir }}, type: DirectoryOrCreate}}
        {{- range $i, $dir := .Values.dirs }}
        - {name: cache-{{ $i }}, hostPath: {path: {{ toJson $dir }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- with .Values.keySecret }}
        - {name: keys, secret: {secretName: {{ quote . }}, defaultMode: 256, items: [{key: keys, path: keys}]}}
        {{- end }}
        {{- with .Values.shared.claim }}
        - {name: shared, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
