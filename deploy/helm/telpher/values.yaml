# No image is published: build one with deploy/Dockerfile. The default tag is the chart's appVersion.
image:
  repository: telpher
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The RAM tier, in whole GiB. The pod's memory is this and the headroom, which is for the index and the page cache.
ram: 64Gi
headroom: 16Gi
cpu: 4

# A folder of the node for each drive, and their cap together. The default cap is half of their file systems.
dirs: []
capacity: ""

# Engines mount this folder of the node, and need this group. Every client can read the whole cache.
socketDir: /run/telpher
group: 2000

# A Secret whose entry "keys" is a key file.
keySecret: ""
# A ReadWriteMany claim for a shared directory, which needs a cap.
shared:
  claim: ""
  capacity: ""
# Members of an etcd cluster, through which the nodes become peers.
etcd: []

# Any other variable of `telpher serve`, such as TELPHER_S3. Values are strings. Secrets come through envFrom.
env: {}
envFrom: []
# For a bucket that is reached through the pod's role.
serviceAccountName: ""

nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""
podAnnotations: {}

monitoring:
  # A PodMonitor and a PrometheusRule, with the labels that the Prometheus Operator selects.
  operator: false
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
