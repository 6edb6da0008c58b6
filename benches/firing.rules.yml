# One rule that fires for every proof. Its value changes with each run of the proof.
groups:
  - name: bench
    rules:
      - alert: Slow
        expr: stackproof_proof_latency_seconds > 0
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.subject }} of {{ $labels.service_id }} is slow'
          description: '{{ $labels.instance }} measured {{ $value | humanizeDuration }} for {{ $labels.check }}.'
