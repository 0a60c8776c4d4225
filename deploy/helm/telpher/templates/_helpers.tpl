{{/* The alerts find the server by the word telpher in its job's name. */}}
{{- define "telpher.name" -}}
{{- if contains "telpher" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-telpher{{ end -}}
{{- end }}

{{- define "telpher.labels" -}}
app.kubernetes.io/name: telpher
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "telpher.gibibytes" }}{{ regexFind "[0-9]+" . }}{{ end }}

{{/* The server's variables. Empty ones count as unset. */}}
{{- define "telpher.variables" -}}
{{- $dirs := list }}
{{- range $i, $_ := .Values.dirs }}{{ $dirs = append $dirs (printf "/cache/%d" $i) }}{{ end -}}
TELPHER_SOCKET: /run/telpher/telpher.sock
TELPHER_GROUP: {{ int64 .Values.group | quote }}
TELPHER_RAM: {{ .Values.ram | quote }}
TELPHER_DIR: {{ join ":" $dirs | quote }}
TELPHER_CAPACITY: {{ .Values.capacity | quote }}
TELPHER_METRICS: ":9400"
TELPHER_SHUTDOWN_TIMEOUT: 50s
TELPHER_ETCD: {{ join "," .Values.etcd | quote }}
{{- if .Values.keySecret }}
TELPHER_KEY_FILE: /etc/telpher/keys
{{- end }}
{{- if .Values.shared.claim }}
TELPHER_SHARED_DIR: /shared
TELPHER_SHARED_CAPACITY: {{ required "shared.claim needs shared.capacity" .Values.shared.capacity | quote }}
{{- end }}
{{- end }}
