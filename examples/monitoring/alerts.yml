groups:
  - name: lockstep
    rules:
      # Raise the times if a model takes longer than this to load, or a handler to finish one request.
      # Only a --metrics-file has the label "file". It outlasts its job, which is then not stalled.
      # A server shows the queue of its whole database, so the work of any server on that counts as progress.
      - alert: LockstepStalled
        expr: |
          sum by (job, instance, file) ({__name__=~"lockstep_requests_running|lockstep_requests_waiting|lockstep_job_requests_remaining"}) > 0
          unless on (job, instance, file) (
               rate(lockstep_requests_total[5m]) > 0
            or rate(lockstep_replica_results_total[5m]) > 0
            or rate(lockstep_prompt_tokens_total[5m]) > 0
            or rate(lockstep_output_tokens_total[5m]) > 0
            or changes(lockstep_fleet_progress[5m]) > 0
            or max by (job, instance, file) (lockstep_rank_up{file!=""}) == 0
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work, and has made no progress for 10 minutes"

      - record: lockstep:rank_active:rate2m
        expr: rate(lockstep_rank_active_seconds_total[2m])

      - alert: LockstepStraggler
        expr: |
          (rate(lockstep_rank_busy_seconds_total[2m]) - rate(lockstep_rank_peer_busy_seconds_total[2m]))
            / (lockstep:rank_active:rate2m > 0.1) > 0.4
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} keeps its replica waiting"

      # What each lead does in a second of work. A replica that reads prompts makes fewer
      # ticks, and one that decodes makes fewer tokens, but only a slow one does both.
      - record: lockstep:replica_tokens:per_active_second
        expr: |
          (rate(lockstep_prompt_tokens_total[2m]) - rate(lockstep_cached_tokens_total[2m]) + rate(lockstep_output_tokens_total[2m]))
            / (lockstep:rank_active:rate2m > 0.1)
      - record: lockstep:replica_ticks:per_active_second
        expr: rate(lockstep_ticks_total[2m]) / lockstep:rank_active:rate2m and lockstep:replica_tokens:per_active_second

      - alert: LockstepSlowReplica
        expr: |
          lockstep:replica_tokens:per_active_second
            < on (job, instance, file) group_left () 0.4 * max by (job, instance, file) (lockstep:replica_tokens:per_active_second)
          and lockstep:replica_ticks:per_active_second
            < on (job, instance, file) group_left () 0.4 * max by (job, instance, file) (lockstep:replica_ticks:per_active_second)
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The replica of rank {{ $labels.rank }} on {{ $labels.instance }} is far slower than another there"

      - alert: LockstepRestartLoop
        expr: increase(lockstep_rank_restarts_total[15m]) > 2.5
        labels: {severity: critical}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} keeps restarting"

      # The second line catches an error that came before the first scrape.
      - alert: LockstepGPUErrors
        expr: |
          increase(lockstep_gpu_xid_errors_total[10m]) > 0
          or (lockstep_gpu_xid_errors_total > 0 unless lockstep_gpu_xid_errors_total offset 10m)
          or increase(lockstep_gpu_ecc_uncorrected_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.instance }} has had an Xid or an uncorrected memory error"
