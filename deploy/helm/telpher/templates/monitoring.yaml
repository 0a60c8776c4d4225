{{- if .Values.monitoring.operator }}
{{- $labels := merge (include "telpher.labels" . | fromYaml) .Values.monitoring.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "telpher.name" . }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "telpher.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "telpher.name" . }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "telpher.name" . }}-dashboard
  labels: {{- include "telpher.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  telpher.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
