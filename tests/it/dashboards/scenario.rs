//! A Prometheus that scrapes every documented metric.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{as_text, find_panel, get_display_text, iter_array, list_documented_metrics};
use crate::support::{fakes::*, logs::*, *};

pub const EXTERNAL_URL: &str = "http://stackproof.example";
const HEARTBEAT_TOKEN: &str = "jobs-own-token";

/// Series that require root, Docker or a filesystem with a fixed number of inodes. `STATE` and
/// `IS_SUPPRESSED` are placeholders. `team` is an operator-defined label, which `_info` lacks.
const FIXTURE_METRICS: &str = r#"stackproof_finding_state{check="vpn.forwarded_port",category="vpn",service_id="gluetun",service_name="Gluetun",state="pass"} 1
stackproof_finding_checked_timestamp_seconds{check="vpn.forwarded_port",category="vpn",service_id="gluetun",service_name="Gluetun"} 1798761600
stackproof_vpn_forwarded_port{check="vpn.forwarded_port",category="vpn",service_id="gluetun",service_name="Gluetun"} 40001
stackproof_finding_state{check="vpn.egress",category="vpn",service_id="deluge",service_name="Deluge",subject="bypass",state="unverified"} 1
stackproof_finding_level{check="vpn.egress",category="vpn",service_id="deluge",service_name="Deluge",subject="bypass"} 0
stackproof_finding_state{check="services.health",category="services",service_id="freshrss",service_name="FreshRSS",subject="container",team="web",state="STATE"} 1
stackproof_finding_suppressed{check="services.health",category="services",service_id="freshrss",service_name="FreshRSS",subject="container",team="web"} IS_SUPPRESSED
stackproof_finding_onset_timestamp_seconds{check="services.health",category="services",service_id="freshrss",service_name="FreshRSS",subject="container",team="web"} 1798761600
stackproof_finding_info{check="services.health",category="services",service_id="freshrss",service_name="FreshRSS",subject="container",id="1",title="FreshRSS",problem="FreshRSS exited (code 137)",preceded_by="FreshRSS was updated 3 min earlier"} 1
stackproof_container_restarts_total{check="services.crash_loop",category="services",service_id="freshrss",service_name="FreshRSS"} 3
stackproof_proof_loss_ratio{check="proofs.icmp",category="proofs",subject="router"} 0.2
stackproof_array_faulty_members{host="nas",array="ZFS tank"} 1
stackproof_array_errors{host="nas",array="ZFS tank"} 1
stackproof_array_rebuild_ratio{host="nas",array="ZFS tank"} 1
stackproof_array_scrub_timestamp_seconds{host="nas",array="ZFS tank"} 1798761600
stackproof_reliability_disk_wear_out_timestamp_seconds{host="nas",disk="SSD"} 1798761600
stackproof_reliability_pending_security_updates{host="nas"} 1
stackproof_ups_charge_ratio{host="nas",ups="rack"} 1
stackproof_ups_runtime_seconds{host="nas",ups="rack"} 1
stackproof_host_failed_units{host="nas"} 1
stackproof_host_clock_synchronized{host="nas"} 1
stackproof_backup_snapshot_timestamp_seconds{subject="nightly",source="nas:/srv"} 1798761600
stackproof_backup_snapshot_size_bytes{subject="nightly",source="nas:/srv"} 1
stackproof_backup_restore_timestamp_seconds{subject="nightly"} 1798761600
stackproof_backup_uncovered_volumes 1
stackproof_storage_inodes{check="storage.free_space",category="storage",subject="/mnt/disk"} 1000
stackproof_storage_free_inodes{check="storage.free_space",category="storage",subject="/mnt/disk"} 400
"#;

/// A broken stack and a host that crashes. No rules are loaded. Prometheus has these instances:
///
/// - `one` and `two` are the server, and `one-fixture` and `two-fixture` are `FIXTURE_METRICS`.
/// - `dead` refuses connections.
/// - `shared` and `partly-down` each have several targets that differ only in the label `site`.
pub struct Scenario {
    prometheus: ExternalProcess,
    pub server: ServerProcess,
    /// The Unix time by which every target had been scraped three times.
    query_time: i64,
    _tls_server: ExternalProcess,
    _env: TestEnv,
}

impl Scenario {
    pub fn new() -> Self {
        let sonarr = start_fake_manager("Sonarr");
        let indexer_manager = start_fake_prowlarr();
        let webhook = MockHttpServer::with_status(200);
        let website = MockHttpServer::with_status(200);
        let hanging_website = MockHttpServer::with_status(200);
        let tls_address = reserve_closed_port();
        let closed_address = reserve_closed_port();
        let blocked = json!({"status": "completed", "trackedDownloadState": "importBlocked"});
        sonarr.set_state(
            "queue",
            json!([build_queue_entry("A", json!({})), build_queue_entry("B", blocked)]),
        );
        let limits =
            json!({"baseSettings.queryLimit": 25, "vipExpiration": format_date_in_days(3)});
        indexer_manager.set_state("indexer", json!([build_indexer(1, "Good", limits)]));
        let env = TestEnv::new(&format!(
            "interval: 1s
storage: [{{path: @/data, warn_below: 1000PB}}]
services:
  sonarr: {{{}, max_age: 365d}}
  prowlarr: {{{}}}
  bazarr: {{url: 'http://{closed_address}', api_key: {TEST_SECRET}}}
  newznab: {{{}}}
  jellyfin: {{{}}}
  seerr: {{{}}}
proofs:
  - {{id: blog, http: {{url: '{}'}}}}
  - {{id: hanging, timeout: 2s, http: {{url: '{}'}}}}
  - {{id: acknowledged, http: {{url: 'http://{closed_address}'}}}}
  - {{id: planned, http: {{url: 'http://{closed_address}'}}}}
  - {{id: certificate, tls: {{address: '{tls_address}', tls: {{ca_file: ca.crt, server_name: localhost}}}}}}
  - {{id: backup, file: {{path: @/backup.sql}}}}
  - {{id: load, command: [/bin/echo, 'OK | time=1s']}}
  - {{id: job, heartbeat: {{token: {HEARTBEAT_TOKEN}, every: 1d}}}}
reliability: {{local: false, hosts: {{den-pc: {{token: dens-own-token}}, office: {{token: offices-token}}}}}}
alerting: {{interval: 1s, external_url: '{EXTERNAL_URL}', channels: [{{webhook: {{url: '{}'}}}}]}}",
            sonarr.format_service_entry(),
            indexer_manager.format_service_entry(),
            start_fake_newznab().format_service_entry(),
            start_fake_jellyfin("10.11.5").format_service_entry(),
            start_fake_seerr().format_service_entry(),
            website.url(),
            hanging_website.url(),
            webhook.url(),
        ));
        chmod(&env.get_path("config.yml"), 0o600);
        env.run_shell("mkdir data; echo rows >backup.sql");
        CertificateAuthority::new(&env).issue_certificate(&env, "site", "localhost", [-1, 90]);
        let command = "openssl s_server -accept ADDRESS -cert site.crt -key site.key -www";
        let tls_server = ExternalProcess::start(&env, tls_address, command);
        import_free_space_history(&env);
        env.run_expect_success(
            "suppress add --check reliability.reporting --subject office --reason Away",
        );
        env.run_expect_success(
            "suppress add --check network.reachable --service sonarr --reason Known",
        );
        env.run_expect_success("suppress add --event-id 2 --source Acme --reason Known");

        let server = env.start_server();
        let authorization = format!("Bearer {HEARTBEAT_TOKEN}");
        let headers = [("authorization", authorization.as_str())];
        assert_eq!(server.get_status("POST", "/api/v1/heartbeats/job/start", &headers), 200);
        let response = server.send_request("POST", "/api/v1/heartbeats/job", &headers, "");
        assert!(response.status().is_success());
        send_host_reports(&env, &server);
        server.wait_for_finding("hanging", "pass", 0);
        hanging_website.set_handler(|_| None);
        server.wait_for_finding("acknowledged", "fail", 2);
        env.run_expect_success("ack --check proofs.http --subject acknowledged");
        env.run_expect_success("maintenance start --service planned --for 1h");
        for name in list_documented_metrics() {
            let line_start = format!("\n{name}");
            wait_until(&name, || {
                FIXTURE_METRICS.contains(&name) || server.get_body("/metrics").contains(&line_start)
            });
        }

        let (prometheus, query_time) = start_prometheus(&env, &server);
        Self { prometheus, server, query_time, _tls_server: tls_server, _env: env }
    }

    /// Runs the query of `target` as Grafana would with `instances` selected, and returns its series.
    pub fn query_target(&self, target: &Value, instances: &str) -> Vec<Value> {
        let query = (as_text(&target["expr"]).replace("$job", "home"))
            .replace("$instance", instances)
            .replace("$__range", "1h")
            .replace("$__interval", "1m")
            .replace("$__rate_interval", "1m");
        let encoded: String = url::form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let endpoint = match target["instant"] == true {
            true => format!("query?time={}", self.query_time),
            false => format!(
                "query_range?start={}&end={}&step=60",
                self.query_time - 600,
                self.query_time
            ),
        };
        let response =
            self.prometheus.get_json(&format!("/api/v1/{endpoint}&query={encoded}")).unwrap();
        assert_eq!(response["status"], "success", "{query}: {response}");
        iter_array(&response["data"]["result"]).cloned().collect()
    }

    /// Returns the series of the first panel with `title`.
    pub fn query_panel(&self, title: &str, instances: &str) -> Vec<Value> {
        self.query_target(&find_panel(title)["targets"][0], instances)
    }

    /// Returns the text of each tile of a stat panel.
    pub fn get_tile_texts(&self, panel: &Value, instances: &str) -> Vec<String> {
        let series = self.query_target(&panel["targets"][0], instances);
        let map_value = |value: &str| get_display_text(panel, value);
        match series.is_empty() {
            true => vec![map_value("result")],
            false => series.iter().map(|sample| map_value(as_text(&sample["value"][1]))).collect(),
        }
    }
}

/// Sends two reports from `den-pc`, which confirms its crash.
fn send_host_reports(env: &TestEnv, server: &ServerProcess) {
    let events = [
        build_crash_event(1.0),
        build_error_event("Acme", 1, 1.0, &["a"]),
        build_error_event("Acme", 2, 1.0, &["b"]),
    ];
    let groups = events.each_ref().map(|event| event.to_group(2));
    let volume = json!({"mount": "C:", "total_bytes": 500e9, "free_bytes": 200e9});
    let disk = json!({"model": "SSD", "health_status": "Healthy", "wear": 3, "temperature_c": 31});
    for _ in 0..2 {
        let mut report = build_telemetry(Timestamp::now(), &groups);
        report["snapshot"]["disk"] = json!({"volumes": [volume]});
        report["snapshot"]["disk_smart"] = json!({"disks": [disk]});
        let token = [("authorization", "Bearer dens-own-token")];
        let response = server.send_request("POST", "/api/v1/telemetry", &token, report.to_string());
        assert_eq!(response.status(), 200);
        env.run_doctor("");
    }
}

/// Serves `FIXTURE_METRICS` with its placeholders replaced, and returns the address.
fn start_fixture_exporter(state: &str, is_suppressed: bool) -> String {
    let suppressed_value = if is_suppressed { "1" } else { "0" };
    let body = FIXTURE_METRICS.replace("STATE", state).replace("IS_SUPPRESSED", suppressed_value);
    let headers = "Content-Type: text/plain; version=0.0.4\r\n";
    MockHttpServer::new(move |_| build_response(200, headers, &body)).address.to_string()
}

/// Returns Prometheus, and the Unix time by which it had scraped every target three times.
fn start_prometheus(env: &TestEnv, server: &ServerProcess) -> (ExternalProcess, i64) {
    let failing_fixture = start_fixture_exporter("fail", false);
    let suppressed_fixture = start_fixture_exporter("warn", true);
    let closed_address = reserve_closed_port().to_string();
    let build_target = |(instance, site, address): (&str, &str, &String)| {
        let labels = json!({"instance": instance, "site": site});
        json!({"targets": [address], "labels": labels})
    };
    let targets = [
        ("one", "", &server.address),
        ("two", "", &server.address),
        ("one-fixture", "", &failing_fixture),
        ("two-fixture", "", &failing_fixture),
        ("dead", "", &closed_address),
        ("shared", "a", &server.address),
        ("shared", "b", &server.address),
        ("shared", "c", &failing_fixture),
        ("shared", "d", &suppressed_fixture),
        ("partly-down", "a", &server.address),
        ("partly-down", "b", &closed_address),
    ]
    .map(build_target);
    let job = json!({"job_name": "home", "scrape_interval": "1s", "static_configs": targets});
    env.write_file("prometheus.yml", json!({"scrape_configs": [job]}).to_string());
    let flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb";
    let command = format!("prometheus {flags} --web.listen-address=ADDRESS");
    let prometheus = ExternalProcess::start(env, reserve_closed_port(), &command);
    let query_time = wait_for_value("three scrapes of each target", || {
        let response = prometheus.get_json("/api/v1/query?query=count_over_time(up[1h])%3E2")?;
        let target_count = iter_array(&response["data"]["result"]).count();
        (target_count == targets.len()).then(|| Timestamp::now().as_second())
    });
    (prometheus, query_time)
}

/// Stores the five daily free space samples that a forecast requires.
fn import_free_space_history(env: &TestEnv) {
    env.run_check("storage.exhaustion");
    let mut export: Value = serde_json::from_str(&env.run_expect_success("state export")).unwrap();
    let build_sample = |days_ago: u32| json!({"sampled_at": hours_ago(f64::from(days_ago) * 24.0), "free_bytes": u64::from(days_ago) << 40});
    let mut findings = export["findings"].as_array_mut().unwrap().iter_mut();
    let forecast =
        findings.find(|finding| finding.to_string().contains("storage.exhaustion")).unwrap();
    forecast["check_state"] = (0..5).rev().map(build_sample).collect();
    env.write_file("history.json", export.to_string());
    env.run_expect_success("state import @/history.json");
}
