# Run these with `promtool test rules` or `stackproof rules test`.

rule_files: [../stackproof.yml]
evaluation_interval: 1m

tests:
  - name: a root cause fires one alert immediately, with its symptoms
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: 0 2 2 1 0
      - series: 'stackproof_finding_onset_timestamp_seconds{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: _ 1798882860x2 stale
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr", id="1", title="Connection to Sonarr", remedy="Start it"}'
        values: _ 1x2 stale
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="proofs.http", category="proofs", service_id="sonarr", service_name="Sonarr", subject="ping"}'
        values: 0x4
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.http", category="proofs", service_id="sonarr", service_name="Sonarr", subject="ping", id="2", title="Sonarr: ping", remedy="x", cause="1"}'
        values: _ 1x1 stale
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.http", category="proofs", service_id="sonarr", service_name="Sonarr", subject="api", id="3", title="Sonarr: api", remedy="x", cause="1"}'
        values: _ 1x1 stale
    alert_rule_test:
      - {eval_time: 0m, alertname: StackproofFindingFailing, exp_alerts: []}
      - eval_time: 1m
        alertname: StackproofFindingFailing
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: network.reachable, category: network, service_id: sonarr, severity: critical}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "Connection to Sonarr"
              service: "Sonarr"
              remedy: "Start it"
              onset: "2027-01-02 09:41:00 +0000 UTC"
              symptoms: "Sonarr: api; Sonarr: ping"
      - {eval_time: 1m, alertname: StackproofFindingDegraded, exp_alerts: []}
      - {eval_time: 3m, alertname: StackproofFindingFailing, exp_alerts: []}
      - eval_time: 3m
        alertname: StackproofFindingDegraded
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: network.reachable, category: network, service_id: sonarr, severity: warning}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "Connection to Sonarr"
              service: "Sonarr"
              remedy: "Start it"
              onset: "2027-01-02 09:41:00 +0000 UTC"
              symptoms: ""
      - {eval_time: 4m, alertname: StackproofFindingDegraded, exp_alerts: []}

  - name: renaming a service changes only the annotations
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: 2 2 stale
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr", id="1", title="Connection to Sonarr", remedy="Start it"}'
        values: 1 1 stale
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="TV"}'
        values: _ _ 2 2
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="TV", id="1", title="Connection to TV", remedy="Start it"}'
        values: _ _ 1 1
    alert_rule_test:
      - eval_time: 2m
        alertname: StackproofFindingFailing
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: network.reachable, category: network, service_id: sonarr, severity: critical}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "Connection to TV"
              service: "TV"
              remedy: "Start it"
              onset: ""
              symptoms: ""

  - name: an hour without the exporter resolves nothing
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1 1 0x57 1x2
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1 1 stale _x57 1x2
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: 2 2 stale _x57 2 0
      - series: 'stackproof_finding_onset_timestamp_seconds{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: 1798882860x1 stale _x57 1798882860 stale
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr", id="1", title="Connection to Sonarr", remedy="Start it"}'
        values: 1 1 stale _x57 1 stale
    alert_rule_test:
      - eval_time: 2m
        alertname: StackproofFindingFailing
        exp_alerts:
          - &held
            exp_labels: {job: nas, instance: "nas:10462", check: network.reachable, category: network, service_id: sonarr, severity: critical}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "Connection to Sonarr"
              service: "Sonarr"
              remedy: "Start it"
              onset: "2027-01-02 09:41:00 +0000 UTC"
              symptoms: ""
      - eval_time: 59m
        alertname: StackproofFindingFailing
        exp_alerts:
          - *held
      - eval_time: 60m
        alertname: StackproofFindingFailing
        exp_alerts:
          - *held
      - {eval_time: 61m, alertname: StackproofFindingFailing, exp_alerts: []}
      - {eval_time: 4m, alertname: StackproofExporterDown, exp_alerts: []}
      - eval_time: 59m
        alertname: StackproofExporterDown
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", severity: critical}
            exp_annotations:
              summary: "stackproof on nas:10462 is down"
              description: "No checks are running on this instance. Its alerts keep their state until it is up again."
              remedy: "Check that the machine is up, then start `stackproof serve` again."
      - {eval_time: 60m, alertname: StackproofExporterDown, exp_alerts: []}
      - eval_time: 1m
        alertname: StackproofHeartbeat
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", severity: none}
            exp_annotations:
              summary: "stackproof on nas:10462 is running"
      - {eval_time: 2m, alertname: StackproofHeartbeat, exp_alerts: []}

  - name: the alerts of a removed target resolve, and other jobs are ignored
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1 1 stale
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1 1 stale
      - series: 'up{job="node", instance="nas:9100"}'
        values: 0x20
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="network.reachable", category="network", service_id="sonarr", service_name="Sonarr"}'
        values: 2 2 stale
    alert_rule_test:
      - eval_time: 8m
        alertname: StackproofFindingFailing
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: network.reachable, category: network, service_id: sonarr, severity: critical}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "network.reachable sonarr"
              service: ""
              remedy: ""
              onset: ""
              symptoms: ""
      - {eval_time: 13m, alertname: StackproofFindingFailing, exp_alerts: []}
      - {eval_time: 13m, alertname: StackproofExporterDown, exp_alerts: []}

  - name: an unverified finding alerts unless it is suppressed or another alert covers it
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="lost"}'
        values: 1x20
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="never"}'
        values: 0x20
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed"}'
        values: 1x20
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="failing"}'
        values: 1x20
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="symptom"}'
        values: 1x20
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="lost", id="1", title="Lost", remedy="Look"}'
        values: 1x20
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="never", id="2", title="Never", remedy="Allow it"}'
        values: 1x20
      - series: 'stackproof_finding_suppressed{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed"}'
        values: 1x20
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="failing"}'
        values: 2x20
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="symptom", id="3", title="Symptom", remedy="x", cause="9"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: StackproofFindingUnverified, exp_alerts: []}
      - eval_time: 15m
        alertname: StackproofFindingUnverified
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.tcp, category: proofs, subject: lost, severity: warning}
            exp_annotations:
              link: ""
              description: "stackproof verified this finding before, and can no longer verify it."
              summary: "Lost"
              service: ""
              remedy: "Look"
              symptoms: ""
      - eval_time: 15m
        alertname: StackproofFindingNeverVerified
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.tcp, category: proofs, subject: never, severity: warning}
            exp_annotations:
              link: ""
              description: "stackproof has not been able to verify this finding."
              summary: "Never"
              service: ""
              remedy: "Allow it"
              symptoms: ""

  - name: an errored check alerts unless it is suppressed
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_finding_state{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="bug", state="errored"}'
        values: 1x9
      - series: 'stackproof_finding_state{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed", state="errored"}'
        values: 1x9
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="bug", id="1", title="Bug", remedy="Report it"}'
        values: 1x9
      - series: 'stackproof_finding_suppressed{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 4m, alertname: StackproofCheckErrored, exp_alerts: []}
      - eval_time: 5m
        alertname: StackproofCheckErrored
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.tcp, category: proofs, subject: bug, severity: warning}
            exp_annotations:
              link: ""
              description: "The check itself has an error, so the state of its target is unknown."
              summary: "Bug"
              service: ""
              remedy: "Report it"

  - name: flapping alerts, except for symptoms and suppressed findings
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_finding_onsets_total{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="loose"}'
        values: 1 1 2 2 3 3 4 4 5 5 6x70
      - series: 'stackproof_finding_onsets_total{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="symptom"}'
        values: 1 1 2 2 3 3 4 4 5 5 6x70
      - series: 'stackproof_finding_onsets_total{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed"}'
        values: 1 1 2 2 3 3 4 4 5 5 6x70
      - series: 'stackproof_finding_suppressed{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="loose"}'
        values: 0x80
      - series: 'stackproof_finding_suppressed{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="symptom"}'
        values: 0x80
      - series: 'stackproof_finding_suppressed{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="suppressed"}'
        values: 1x80
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="loose", id="1", title="Loose", remedy="x"}'
        values: 1x9 stale
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="symptom", id="2", title="Symptom", remedy="x", cause="1"}'
        values: 1x9 stale
    alert_rule_test:
      - {eval_time: 6m, alertname: StackproofFindingFlapping, exp_alerts: []}
      - eval_time: 20m
        alertname: StackproofFindingFlapping
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.tcp, category: proofs, subject: loose, severity: warning}
            exp_annotations:
              description: "This problem has started and resolved five or more times within an hour."
              summary: "Loose"
              remedy: "Check for a loose cable, a service that keeps restarting, or a threshold that is too strict."
      - {eval_time: 68m, alertname: StackproofFindingFlapping, exp_alerts: []}

  - name: a result becomes stale according to its check's period
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_check_period_seconds{job="nas", instance="nas:10462", check="proofs.tcp"}'
        values: 40x30
      - series: 'stackproof_check_period_seconds{job="nas", instance="nas:10462", check="storage.hardlink"}'
        values: 21720x30
      - series: 'stackproof_finding_checked_timestamp_seconds{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="stuck"}'
        values: 0x30
      - series: 'stackproof_finding_checked_timestamp_seconds{job="nas", instance="nas:10462", check="proofs.tcp", category="proofs", subject="fresh"}'
        values: 0+60x30
      - series: 'stackproof_finding_checked_timestamp_seconds{job="nas", instance="nas:10462", check="storage.hardlink", category="storage"}'
        values: 0x30
    alert_rule_test:
      - {eval_time: 17m, alertname: StackproofEvidenceStale, exp_alerts: []}
      - eval_time: 25m
        alertname: StackproofEvidenceStale
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.tcp, category: proofs, subject: stuck, severity: warning}
            exp_annotations:
              description: "This check has stopped running, so its last result may be stale."
              summary: "proofs.tcp stuck"
              remedy: "Check the machine's clock, then restart stackproof."

  - name: a failed reload and a failing channel each fire only their own alert
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x70
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x70
      - series: 'stackproof_config_last_reload_successful{job="nas", instance="nas:10462"}'
        values: 1 0x9
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="alerting.channel", category="alerting", subject="ntfy"}'
        values: 2x9
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="alerting.channel", category="alerting", subject="ntfy", id="1", title="Alerts to ntfy", remedy="Test it"}'
        values: 1x9
    alert_rule_test:
      - {eval_time: 5m, alertname: StackproofReloadFailed, exp_alerts: []}
      - eval_time: 6m
        alertname: StackproofReloadFailed
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", severity: warning}
            exp_annotations:
              summary: "stackproof rejected its new configuration"
              description: "The previous configuration is still active. A restart with the new one would fail."
              remedy: "Run `stackproof config check`, and fix the reported errors."
      - eval_time: 1m
        alertname: StackproofChannelFailing
        exp_alerts:
          - exp_labels: {job: nas, instance: "nas:10462", check: alerting.channel, category: alerting, subject: ntfy, severity: critical}
            exp_annotations:
              link: ""
              preceded_by: ""
              summary: "Alerts to ntfy"
              service: ""
              remedy: "Test it"
              onset: ""
              symptoms: ""
      - {eval_time: 1m, alertname: StackproofFindingFailing, exp_alerts: []}

  - name: a hang that becomes a failure is one alert
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x30
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x30
      - series: 'stackproof_finding_unresponsive{job="nas", instance="nas:10462", check="proofs.http", category="proofs", subject="blog"}'
        values: _ 1x20 stale
      - series: 'stackproof_finding_lost_sight{job="nas", instance="nas:10462", check="proofs.http", category="proofs", subject="blog"}'
        values: _ 1x18 stale
      - series: 'stackproof_finding_level{job="nas", instance="nas:10462", check="proofs.http", category="proofs", subject="blog"}'
        values: 0x19 2 2 0
      - series: 'stackproof_finding_info{job="nas", instance="nas:10462", check="proofs.http", category="proofs", subject="blog", id="1", title="blog", remedy="Restart it"}'
        values: _ 1x20 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: StackproofServiceUnresponsive
        exp_alerts: &unresponsive
          - exp_labels: {job: nas, instance: "nas:10462", check: proofs.http, category: proofs, subject: blog, severity: critical}
            exp_annotations: {summary: blog, service: "", remedy: Restart it, onset: "", symptoms: "", link: "", preceded_by: ""}
      - {eval_time: 19m, alertname: StackproofFindingUnverified, exp_alerts: []}
      - {eval_time: 21m, alertname: StackproofServiceUnresponsive, exp_alerts: *unresponsive}
      - {eval_time: 21m, alertname: StackproofFindingFailing, exp_alerts: []}
      - {eval_time: 22m, alertname: StackproofServiceUnresponsive, exp_alerts: []}

  - name: maintenance delays a new alert, keeps a firing one, and covers a stopped exporter
    interval: 1m
    input_series:
      - series: 'up{job="nas", instance="nas:10462"}'
        values: 1x29 0x30
      - series: 'stackproof_build_info{job="nas", instance="nas:10462", version="1"}'
        values: 1x29 stale
      - series: 'stackproof_maintenance_end_timestamp_seconds{job="nas", instance="nas:10462"}'
        values: 0x24 2700x4 stale
      - series: 'stackproof_finding_state{job="nas", instance="nas:10462", check="proofs.command", subject="early", state="errored"}'
        values: 1x29 stale
      - series: 'stackproof_finding_state{job="nas", instance="nas:10462", check="proofs.command", subject="late", state="errored"}'
        values: 0x9 1x19 stale
      - series: 'stackproof_finding_maintenance{job="nas", instance="nas:10462", check="proofs.command", subject="early"}'
        values: _x8 1x10 stale
      - series: 'stackproof_finding_maintenance{job="nas", instance="nas:10462", check="proofs.command", subject="late"}'
        values: _x8 1x10 stale
    promql_expr_test:
      - eval_time: 18m
        expr: count by (subject) (ALERTS{alertname="StackproofCheckErrored"})
        exp_samples: [{labels: '{subject="early"}', value: 1}]
      - eval_time: 25m
        expr: count(ALERTS{alertname="StackproofCheckErrored", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 2}]
      - {eval_time: 44m, expr: 'count(ALERTS{alertname="StackproofExporterDown"})', exp_samples: []}
      - eval_time: 49m
        expr: count(ALERTS{alertname="StackproofExporterDown", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
