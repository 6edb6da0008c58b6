# Twenty rules of the kinds that people write. On a healthy stack none of them fires.
groups:
  - name: bench
    rules:
      - {alert: Failing, expr: 'stackproof_finding_level == 2'}
      - {alert: Degraded, expr: 'stackproof_finding_level{category="proofs"} == 1', for: 5m}
      - {alert: Unverified, expr: 'stackproof_finding_state{state="unverified"} == 1', for: 15m}
      - {alert: Troubled, expr: 'stackproof_finding_state{state=~"fail|errored"} > 0'}
      - {alert: Slow, expr: 'stackproof_proof_latency_seconds > 5', for: 5m}
      - {alert: Status, expr: 'stackproof_proof_http_status{subject=~"p1.*"} >= 500'}
      - {alert: Old, expr: 'time() - stackproof_finding_checked_timestamp_seconds > 86400'}
      - {alert: Gone, expr: 'absent(stackproof_finding_level{subject="p7"})', for: 5m}
      - {alert: Many, expr: 'sum by (category) (stackproof_finding_level) > 10'}
      - {alert: Service, expr: 'max by (service_id) (stackproof_finding_level) > 1'}
      - {alert: Share, expr: 'count(stackproof_finding_level > 0) / count(stackproof_finding_level) > 0.5'}
      - {alert: Loud, expr: 'stackproof_finding_level > 0 unless stackproof_finding_suppressed == 1'}
      - {alert: Overhead, expr: 'stackproof_finding_duration_seconds - stackproof_proof_latency_seconds > 5'}
      - alert: SlowAndOk
        expr: 'stackproof_proof_latency_seconds > 2 and on (subject) stackproof_proof_http_status == 200'
      - {alert: SlowOnAverage, expr: 'avg_over_time(stackproof_proof_latency_seconds[1m]) > 5'}
      - {alert: Changing, expr: 'changes(stackproof_proof_http_status[1m]) > 3'}
      - {alert: Busy, expr: 'rate(process_cpu_seconds_total[1m]) > 2'}
      - {record: 'state:findings:sum', expr: 'sum by (state) (stackproof_finding_state)'}
      - {record: 'job:latency:p99', expr: 'quantile by (job) (0.99, stackproof_proof_latency_seconds)'}
      - {record: 'job:latency:top', expr: 'sum(topk(5, stackproof_proof_latency_seconds))'}
