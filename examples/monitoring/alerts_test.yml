# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - name: a stalled job, beside one in a long answer, one that is idle and one that was interrupted
    interval: 30s
    input_series:
      - {series: 'lockstep_requests_running{instance="stuck",rank="1"}', values: 4x40}
      - {series: 'lockstep_requests_waiting{instance="stuck",rank="1"}', values: 4x40}
      - {series: 'lockstep_output_tokens_total{instance="stuck",rank="1"}', values: 0+100x4 400x35}
      - {series: 'lockstep_requests_running{instance="long",rank="1"}', values: 1x40}
      - {series: 'lockstep_output_tokens_total{instance="long",rank="1"}', values: 0+100x40}
      - {series: 'lockstep_requests_running{instance="idle",rank="1"}', values: 0x40}
      - {series: 'lockstep_job_requests_remaining{instance="node",file="ended.prom"}', values: 9x40}
      - {series: 'lockstep_rank_up{instance="node",file="ended.prom",rank="0"}', values: 0x40}
      - {series: 'lockstep_rank_up{instance="node",file="other.prom",rank="0"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: LockstepStalled}
      - eval_time: 20m
        alertname: LockstepStalled
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations: {summary: "stuck has work, and has made no progress for 10 minutes"}

  - name: a server whose queue another server works on, beside one whose queue nobody does
    interval: 30s
    input_series:
      - {series: 'lockstep_requests_waiting{instance="spare"}', values: 9x40}
      - {series: 'lockstep_requests_total{instance="spare",status="succeeded"}', values: 0x40}
      - {series: 'lockstep_fleet_progress{instance="spare"}', values: 0+100x40}
      - {series: 'lockstep_requests_waiting{instance="stuck"}', values: 9x40}
      - {series: 'lockstep_fleet_progress{instance="stuck"}', values: 7x40}
    alert_rule_test:
      - eval_time: 20m
        alertname: LockstepStalled
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations: {summary: "stuck has work, and has made no progress for 10 minutes"}

  - name: a straggler, beside a job whose shards are merely uneven
    interval: 30s
    input_series:
      - {series: 'lockstep_rank_busy_seconds_total{instance="a",rank="0"}', values: 0+29x20}
      - {series: 'lockstep_rank_peer_busy_seconds_total{instance="a",rank="0"}', values: 0+10x20}
      - {series: 'lockstep_rank_active_seconds_total{instance="a",rank="0"}', values: 0+30x20}
      - {series: 'lockstep_rank_busy_seconds_total{instance="a",rank="1"}', values: 0+10x20}
      - {series: 'lockstep_rank_peer_busy_seconds_total{instance="a",rank="1"}', values: 0+29x20}
      - {series: 'lockstep_rank_active_seconds_total{instance="a",rank="1"}', values: 0+30x20}
      - {series: 'lockstep_rank_busy_seconds_total{instance="b",rank="0"}', values: 0+29x20}
      - {series: 'lockstep_rank_peer_busy_seconds_total{instance="b",rank="0"}', values: 0+23x20}
      - {series: 'lockstep_rank_active_seconds_total{instance="b",rank="0"}', values: 0+30x20}
    alert_rule_test:
      - eval_time: 8m
        alertname: LockstepStraggler
        exp_alerts:
          - exp_labels: {instance: a, rank: "0", severity: warning}
            exp_annotations: {summary: Rank 0 on a keeps its replica waiting}

  - name: rank 0 reads prompts, rank 1 decodes, and rank 2 is slow
    interval: 30s
    input_series:
      - {series: 'lockstep_rank_active_seconds_total{instance="a",rank="0"}', values: 0+30x20}
      - {series: 'lockstep_rank_active_seconds_total{instance="a",rank="1"}', values: 0+30x20}
      - {series: 'lockstep_rank_active_seconds_total{instance="a",rank="2"}', values: 0+30x20}
      - {series: 'lockstep_cached_tokens_total{instance="a",rank="0"}', values: 0x20}
      - {series: 'lockstep_cached_tokens_total{instance="a",rank="1"}', values: 0x20}
      - {series: 'lockstep_cached_tokens_total{instance="a",rank="2"}', values: 0x20}
      - {series: 'lockstep_prompt_tokens_total{instance="a",rank="0"}', values: 0+9000x20}
      - {series: 'lockstep_prompt_tokens_total{instance="a",rank="1"}', values: 0x20}
      - {series: 'lockstep_prompt_tokens_total{instance="a",rank="2"}', values: 0x20}
      - {series: 'lockstep_output_tokens_total{instance="a",rank="0"}', values: 0x20}
      - {series: 'lockstep_output_tokens_total{instance="a",rank="1"}', values: 0+1000x20}
      - {series: 'lockstep_output_tokens_total{instance="a",rank="2"}', values: 0+200x20}
      - {series: 'lockstep_ticks_total{instance="a",rank="0"}', values: 0+10x20}
      - {series: 'lockstep_ticks_total{instance="a",rank="1"}', values: 0+100x20}
      - {series: 'lockstep_ticks_total{instance="a",rank="2"}', values: 0+20x20}
    alert_rule_test:
      - eval_time: 8m
        alertname: LockstepSlowReplica
        exp_alerts:
          - exp_labels: {instance: a, rank: "2", severity: warning}
            exp_annotations: {summary: The replica of rank 2 on a is far slower than another there}

  - name: three restarts, beside one
    interval: 1m
    input_series:
      - {series: 'lockstep_rank_restarts_total{instance="a",rank="0"}', values: 0x15 1 2 3x30}
      - {series: 'lockstep_rank_restarts_total{instance="a",rank="1"}', values: 0x15 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: LockstepRestartLoop
        exp_alerts:
          - exp_labels: {instance: a, rank: "0", severity: critical}
            exp_annotations: {summary: Rank 0 on a keeps restarting}
      - {eval_time: 40m, alertname: LockstepRestartLoop}

  - name: new errors of GPUs, beside old ones
    interval: 1m
    input_series:
      - {series: 'lockstep_gpu_xid_errors_total{instance="a",gpu="GPU-0"}', values: 0x15 1x10}
      - {series: 'lockstep_gpu_xid_errors_total{instance="a",gpu="GPU-1"}', values: _x17 1x8}
      - {series: 'lockstep_gpu_ecc_uncorrected_errors_total{instance="a",gpu="GPU-2"}', values: 5x15 6x10}
      - {series: 'lockstep_gpu_ecc_uncorrected_errors_total{instance="a",gpu="GPU-3"}', values: 5x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: LockstepGPUErrors}
      - eval_time: 20m
        alertname: LockstepGPUErrors
        exp_alerts:
          - exp_labels: {instance: a, gpu: GPU-0, severity: critical}
            exp_annotations: {summary: GPU-0 on a has had an Xid or an uncorrected memory error}
          - exp_labels: {instance: a, gpu: GPU-1, severity: critical}
            exp_annotations: {summary: GPU-1 on a has had an Xid or an uncorrected memory error}
          - exp_labels: {instance: a, gpu: GPU-2, severity: critical}
            exp_annotations: {summary: GPU-2 on a has had an Xid or an uncorrected memory error}
