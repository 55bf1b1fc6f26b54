# Prometheus alert rules for kvkeep. docs/metrics.md explains the metrics, whose names start with vllm: under vLLM.
# A fault in kvkeep costs time and never an answer, so none of these is critical.
groups:
  - name: kvkeep
    rules:
      - alert: KvkeepTierDown
        expr: '{__name__=~"(vllm:)?kvkeep_tier_state"} == 2'
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.instance }} is down, and gives no hits.
          description: The engine's log names the cause. Run `kvkeep doctor` there.

      - alert: KvkeepTierDegraded
        expr: '{__name__=~"(vllm:)?kvkeep_tier_state"} == 1'
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.instance }} has lost a drive or a server, or cannot write.
          description: The engine's log names the cause. Run `kvkeep doctor` there.

      - alert: KvkeepFaultsCostHits
        expr: |
          sum without (reason) (rate({__name__=~"(vllm:)?kvkeep_missed_tokens_total",
            reason=~"timeout|rested|io_error|error|damaged|missing|newer_format|not_handed_over"}[5m]))
          / rate({__name__=~"(vllm:)?kvkeep_lookup_tokens_total"}[5m]) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: On {{ $labels.instance }}, faults end the lookups of {{ $value | humanizePercentage }} of all tokens.
          description: The label reason of kvkeep_missed_tokens_total says which faults.

      - alert: KvkeepDroppingSaves
        expr: |
          sum without (reason) (rate({__name__=~"(vllm:)?kvkeep_dropped_saves_total",
            reason!~"no_room|cancelled|erased"}[5m]))
          / rate({__name__=~"(vllm:)?kvkeep_lookups_total"}[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} drops {{ $value | humanize }} saves for each request.'
          description: The label reason of kvkeep_dropped_saves_total says why. A tier may be too slow for the traffic.

      - alert: KvkeepSlowLoads
        # Prometheus renames the metric's own label job to exported_job.
        expr: |
          histogram_quantile(0.95, rate({__name__=~"(vllm:)?kvkeep_job_seconds_bucket", exported_job="load"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: On {{ $labels.instance }}, one load in 20 takes {{ $value | humanizeDuration }} or longer.
          description: Compare the tiers with their hardware's limits by `kvkeep bench`.

      - alert: KvkeepDamagedRecords
        # A series starts with its first count, which increase() does not see.
        expr: |
          increase({__name__=~"(vllm:)?kvkeep_faults_total", kind="damaged"}[30m]) > 0
          or ({__name__=~"(vllm:)?kvkeep_faults_total", kind="damaged"}
            unless {__name__=~"(vllm:)?kvkeep_faults_total", kind="damaged"} offset 30m)
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} has met damaged records. They were misses.'
          description: Run `kvkeep verify`, and check the drive.

      - alert: KvkeepTooSmall
        expr: |
          rate({__name__=~"(vllm:)?kvkeep_missed_tokens_total", reason="evicted"}[30m])
          / ignoring (reason) rate({__name__=~"(vllm:)?kvkeep_lookup_tokens_total"}[30m]) > 0.2
        for: 1h
        labels:
          severity: info
        annotations:
          summary: On {{ $labels.instance }}, evictions end the hits of {{ $value | humanizePercentage }} of all tokens.
          description: Record a trace, and let `kvkeep plan` say what larger tiers would gain.

      - alert: KvkeepNoHits
        expr: |
          increase({__name__=~"(vllm:)?kvkeep_lookups_total"}[30m]) > 100
          unless increase({__name__=~"(vllm:)?kvkeep_hits_total"}[30m]) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.instance }} has requests, and none of them hits.'
          description: Look for a timestamp early in the prompts, or a new namespace in `kvkeep status`.
