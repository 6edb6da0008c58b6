# stackproof's alerts. Prometheus loads this file unmodified, and `stackproof serve` embeds it.
# Evaluate it at least every two minutes, because some rules read their own last result.
# In vmalert, an absent label is nil instead of "", so the templates use `or`.

groups:
  - name: stackproof
    rules:
      # Selects stackproof's targets from `up`, under any job name, and retains them while they are down.
      - record: stackproof:exporter_up
        expr: |
          up and on (job, instance)
          (stackproof_build_info or stackproof:exporter_up or up{job="stackproof"})

      # Targets that are down, or were dropped by service discovery in the last ten minutes.
      - record: stackproof:exporter_away
        expr: |
          group by (job, instance) (stackproof:exporter_up or last_over_time(stackproof_build_info[10m]))
          unless on (job, instance) stackproof_build_info

      # Missing data is not a recovery, so alerts and annotations are retained while the exporter is down.
      # The rules also query `up`, because in vmalert a recorded series is readable only one evaluation later.
      - record: stackproof:finding_info
        expr: |
          stackproof_finding_info
          or (stackproof:finding_info and on (job, instance) (up == 0 or stackproof:exporter_away))

      - record: stackproof:finding_onset_timestamp_seconds
        expr: |
          stackproof_finding_onset_timestamp_seconds
          or (stackproof:finding_onset_timestamp_seconds and on (job, instance) (up == 0 or stackproof:exporter_away))

      # The level is already confirmed, is 0 for symptoms and suppressed findings, and does not rise
      # during maintenance. Each alert drops the display name, so that renaming a service does not
      # create a new alert. `max_severity` is the `severity` of the service or proof.
      - alert: StackproofFindingFailing
        expr: |
          max without (service_name) (stackproof_finding_level{check!="alerting.channel", check!="reliability.events"} == 2)
          unless on (job, instance, check, service_id, subject) stackproof_finding_unresponsive
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofFindingFailing", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: &critical '{{ or $labels.max_severity "critical" }}'
        annotations: &finding_annotations
          summary: &summary >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ or (. | first | label "problem") (. | first | label "title") }}
            {{- else -}}
            {{ $labels.check }}{{ with $labels.service_id }} {{ . }}{{ end }}{{ with $labels.subject }} {{ . }}{{ end }}
            {{- end }}
          service: &service >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | label "service_name" }}
            {{- end }}
          remedy: &remedy >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | label "remedy" }}
            {{- end }}
          link: &link >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | label "link" }}
            {{- end }}
          preceded_by: >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | label "preceded_by" }}
            {{- end }}
          onset: >-
            {{ with printf "stackproof:finding_onset_timestamp_seconds{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | value | humanizeTimestamp }}
            {{- end }}
          symptoms: &symptoms >-
            {{ with printf "stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ range $index, $symptom := printf "stackproof:finding_info{job=%q,instance=%q,cause=%q}"
            $labels.job $labels.instance (. | first | label "id") | query | sortByLabel "title" -}}
            {{ if eq $index 20 }}; and more{{ else if lt $index 20 }}{{ if $index }}; {{ end }}{{ $symptom | label "title" }}{{ end }}
            {{- end }}
            {{- end }}

      - alert: StackproofFindingDegraded
        expr: |
          max without (service_name) (stackproof_finding_level{check!="alerting.channel", check!="reliability.events"} == 1)
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofFindingDegraded", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: &warning '{{ if eq (or $labels.max_severity "") "info" }}info{{ else }}warning{{ end }}'
        annotations: *finding_annotations

      # Fires until the target is observed working, so a hang that ends in a crash is one alert.
      - alert: StackproofServiceUnresponsive
        expr: |
          max without (service_name) (stackproof_finding_unresponsive)
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofServiceUnresponsive", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: *critical
        annotations: *finding_annotations

      # The failing and degraded alerts for a host's event log, with its worst impact as a label.
      - alert: StackproofHostFailing
        expr: |
          max without (service_name) (stackproof_reliability_level == 2)
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofHostFailing", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: critical
        annotations: *finding_annotations

      - alert: StackproofHostDegraded
        expr: |
          max without (service_name) (stackproof_reliability_level == 1)
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofHostDegraded", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: warning
        annotations: *finding_annotations

      - alert: StackproofChannelFailing
        expr: |
          max without (service_name) (stackproof_finding_level{check="alerting.channel"} > 0)
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofChannelFailing", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: critical
        annotations: *finding_annotations

      # Unverified findings that no other alert covers.
      - record: stackproof:finding_lost_sight
        expr: |
          max without (service_name) (stackproof_finding_lost_sight)
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_suppressed == 1
            or stackproof_finding_level > 0
            or stackproof_finding_unresponsive
            or stackproof_finding_info{cause!=""}
          )

      # This alert and the next four do not start during maintenance, and do not end because of it.
      - alert: StackproofFindingUnverified
        expr: |
          stackproof:finding_lost_sight{check!="reliability.verdicts"} == 1
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_maintenance
            unless on (job, instance, check, service_id, subject) ALERTS{alertname="StackproofFindingUnverified", alertstate="firing"}
          )
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofFindingUnverified", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        for: 15m
        labels:
          severity: *warning
        annotations:
          description: stackproof verified this finding before, and can no longer verify it.
          summary: *summary
          service: *service
          remedy: *remedy
          link: *link
          symptoms: *symptoms

      - alert: StackproofFindingNeverVerified
        expr: |
          (stackproof:finding_lost_sight == 0 or stackproof:finding_lost_sight{check="reliability.verdicts"})
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_maintenance
            unless on (job, instance, check, service_id, subject) ALERTS{alertname="StackproofFindingNeverVerified", alertstate="firing"}
          )
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofFindingNeverVerified", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        for: 15m
        labels:
          # A declared proof or backup that cannot run would otherwise go unnoticed.
          severity: '{{ if and (eq $labels.category "proofs" "backup") (ne (or $labels.max_severity "") "info") }}warning{{ else }}info{{ end }}'
        annotations:
          description: stackproof has not been able to verify this finding.
          summary: *summary
          service: *service
          remedy: *remedy
          link: *link
          symptoms: *symptoms

      - alert: StackproofCheckErrored
        expr: |
          max without (service_name, state) (stackproof_finding_state{state="errored"} == 1)
          unless on (job, instance, check, service_id, subject) stackproof_finding_suppressed == 1
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_maintenance
            unless on (job, instance, check, service_id, subject) ALERTS{alertname="StackproofCheckErrored", alertstate="firing"}
          )
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofCheckErrored", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        for: 5m
        labels:
          severity: *warning
        annotations:
          description: The check itself has an error, so the state of its target is unknown.
          summary: *summary
          service: *service
          remedy: *remedy
          link: *link

      - alert: StackproofFindingFlapping
        expr: |
          sum without (service_name) (increase(stackproof_finding_onsets_total[1h])) > 4.5
          and on (job, instance, check, service_id, subject) stackproof_finding_suppressed == 0
          unless on (job, instance, check, service_id, subject) last_over_time(stackproof:finding_info{cause!=""}[1h])
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_maintenance
            unless on (job, instance, check, service_id, subject) ALERTS{alertname="StackproofFindingFlapping", alertstate="firing"}
          )
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofFindingFlapping", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        labels:
          severity: *warning
        annotations:
          description: This problem has started and resolved five or more times within an hour.
          summary: >-
            {{ with printf "last_over_time(stackproof:finding_info{job=%q,instance=%q,check=%q,service_id=%q,subject=%q}[1h])"
            $labels.job $labels.instance $labels.check (or $labels.service_id "") (or $labels.subject "") | query -}}
            {{ . | first | label "title" }}
            {{- else -}}
            {{ $labels.check }}{{ with $labels.service_id }} {{ . }}{{ end }}{{ with $labels.subject }} {{ . }}{{ end }}
            {{- end }}
          remedy: Check for a loose cable, a service that keeps restarting, or a threshold that is too strict.

      - alert: StackproofEvidenceStale
        expr: |
          max without (service_name) (
            time() - stackproof_finding_checked_timestamp_seconds
            > on (job, instance, check) group_left () 3 * stackproof_check_period_seconds + 300
          )
          unless on (job, instance, check, service_id, subject) stackproof_finding_suppressed == 1
          unless on (job, instance, check, service_id, subject) (
            stackproof_finding_maintenance
            unless on (job, instance, check, service_id, subject) ALERTS{alertname="StackproofEvidenceStale", alertstate="firing"}
          )
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofEvidenceStale", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        for: 10m
        labels:
          severity: *warning
        annotations:
          description: This check has stopped running, so its last result may be stale.
          summary: *summary
          remedy: Check the machine's clock, then restart stackproof.

      - alert: StackproofReloadFailed
        expr: |
          stackproof_config_last_reload_successful == 0
          or max without (alertname, alertstate, alertgroup, severity) (ALERTS{alertname="StackproofReloadFailed", alertstate="firing"})
          and on (job, instance) (up == 0 or stackproof:exporter_away)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: stackproof rejected its new configuration
          description: The previous configuration is still active. A restart with the new one would fail.
          remedy: Run `stackproof config check`, and fix the reported errors.

      # The maintenance of everything may include stopping the exporter, so its end is retained.
      - record: stackproof:maintenance_end_timestamp_seconds
        expr: |
          stackproof_maintenance_end_timestamp_seconds
          or stackproof:maintenance_end_timestamp_seconds > time()

      - alert: StackproofExporterDown
        expr: |
          stackproof:exporter_up == 0
          unless on (job, instance) stackproof:maintenance_end_timestamp_seconds > time()
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: stackproof on {{ $labels.instance }} is down
          description: No checks are running on this instance. Its alerts keep their state until it is up again.
          remedy: Check that the machine is up, then start `stackproof serve` again.

      # Route this to a dead man's switch, which alerts when the notifications stop.
      - alert: StackproofHeartbeat
        expr: max without (version) (stackproof_build_info)
        labels:
          severity: none
        annotations:
          summary: stackproof on {{ $labels.instance }} is running
