# Prometheus's rules for `telpher serve`. The name of the job that scrapes it has to have "telpher" in it.
groups:
  - name: telpher
    rules:
      - alert: TelpherDown
        expr: up{job=~".*telpher.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Telpher on {{ $labels.instance }} does not answer
          description: Its engines recompute every prompt. See the server's log.
      - alert: TelpherEngineDisconnected
        expr: vllm:telpher_connected == 0 or sglang:telpher_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The engine on {{ $labels.instance }} cannot reach Telpher
          description: It recomputes every prompt. Its log names the socket and the cause.
      - alert: TelpherDirectoryDown
        expr: telpher_directories{state="down"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A directory of Telpher on {{ $labels.instance }} is down
          description: Its chunks are misses. The server's log names the drive and the cause.
      - alert: TelpherTierDown
        expr: telpher_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier of Telpher on {{ $labels.instance }} is down
          description: Its chunks are misses. Run telpher doctor there, with the server's settings.
      - alert: TelpherPeersDown
        expr: telpher_tier_members_down{tier="peer"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Telpher on {{ $labels.instance }} cannot reach {{ $value }} of its peers
          description: Their chunks are misses. The server's log names them.
      - alert: TelpherMembersStale
        expr: telpher_tier_members_stale > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Telpher on {{ $labels.instance }} is out of touch with the members of its {{ $labels.tier }} tier
          description: It cannot reach etcd or the shared directory's accounts, so it does not learn who joins or leaves.
      - alert: TelpherCorruptChunks
        expr: increase(telpher_damaged_parts_total{cause="corrupt"}[30m]) > 0 or increase(telpher_tier_corrupt_parts_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Telpher on {{ $labels.instance }} has refused damaged chunks
          description: None was served. Unless the power has failed, suspect the drive or a host with other keys, and run telpher store verify.
      - alert: TelpherIOErrors
        expr: increase(telpher_io_errors_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Telpher on {{ $labels.instance }} keeps failing to {{ $labels.operation }} files
          description: A drive is full, stuck or failing. See the server's and the kernel's logs.
      - alert: TelpherDroppingChunks
        expr: increase(telpher_dropped_parts_total[10m]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The {{ $labels.tier }} tier of Telpher on {{ $labels.instance }} keeps dropping new chunks
          description: Stores outrun it or its write budget. Give it more RAM, or a faster or a further drive.
