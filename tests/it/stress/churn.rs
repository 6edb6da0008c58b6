//! Services, proofs, hosts and rules are added and removed under new names, without resource growth.
//!
//! Some data has a retention period by design: a resolved alert 15 minutes; an alert's notification
//! state and the rules' history an hour; a removed channel's record a day; a closed ticket, and the
//! last report of a removed host or job, 30 days. An hour of real time would show only that data
//! accumulating. So the program's clock advances four minutes in each round, and each twelfth of
//! the run starts with a jump of one month. Usage is measured at the end of each month, when the
//! most data is retained.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use super::*;

const MONTH_COUNT: usize = 12;
/// The minimum duration of a round, which adds one generation and removes another.
const MIN_ROUND_DURATION: Duration = Duration::from_secs(1);
/// The number of rounds for which a generation is configured.
const GENERATION_ROUND_COUNT: u64 = 3;

/// Each measured resource, with the growth that is tolerated in addition to 5%.
const RESOURCES: [(&str, u64); 4] =
    [("memory KiB", 2048), ("threads", 2), ("open files", 2), ("store KiB", 1024)];

struct ChurnFixture {
    env: TestEnv,
    clock: FakeClock,
    sonarr: fakes::FakeService,
    mock_server: MockHttpServer,
    webhook: MockHttpServer,
    closed_address: std::net::SocketAddr,
}

/// Returns the prefix of all names in `generation`.
fn format_generation_prefix(generation: u64) -> String {
    format!("gen{generation:06}")
}

fn list_active_prefixes(round: u64) -> impl Iterator<Item = String> {
    ((round + 1).saturating_sub(GENERATION_ROUND_COUNT)..=round).map(format_generation_prefix)
}

impl ChurnFixture {
    /// `forget_after` is in real time, because a jump of the clock expires no finding.
    fn write_round_config(&self, round: u64) {
        let Self { env, sonarr, mock_server, webhook, closed_address, .. } = self;
        let format_entries = |format_entry: &dyn Fn(String) -> String| {
            list_active_prefixes(round).map(format_entry).collect::<String>()
        };
        let sonarr_settings = sonarr.format_service_entry();
        let mock_url = mock_server.url();
        let webhook_url = webhook.url();
        let services = format_entries(&|prefix| {
            format!("  {prefix}-tv: {{kind: sonarr, {sonarr_settings}}}\n")
        });
        let proofs = format_entries(&|prefix| {
            format!(
                "- {{id: {prefix}-page, service: {prefix}-tv, http: {{url: '{mock_url}/{prefix}'}}}}
- {{id: {prefix}-port, tcp: {{address: '{closed_address}'}}}}
- {{id: {prefix}-load, interval: 1h, command: [/bin/echo, 'OK|{prefix}=1']}}
- {{id: {prefix}-job, heartbeat: {{token: {prefix}-jobs-token, every: 1h}}}}\n"
            )
        });
        let hosts =
            build_hosts_config(list_active_prefixes(round).map(|prefix| prefix + "-pc"), "");
        let newest_prefix = format_generation_prefix(round);
        env.write_file(
            "rules.yml",
            format!(
                "groups: [{{name: {newest_prefix}, rules: [
  {{record: '{newest_prefix}:load', expr: 'max_over_time(stackproof_proof_performance[30m])'}},
  {{alert: {newest_prefix}_busy, expr: '{newest_prefix}:load > 0', labels: {{severity: critical}}}}]}}]"
            ),
        );
        write_base_config(
            env,
            &format!(
                "interval: 400ms\nforget_after: 2s\nhistory: {{retention: 7d}}\nservices:\n{services}proofs:\n{proofs}{hosts}alerting:
  interval: 500ms
  group_wait: 0s
  rule_files: [rules.yml]
  channels: [{{webhook: {{url: '{webhook_url}'}}}}, {{name: {newest_prefix}-hook, webhook: {{url: '{webhook_url}/new'}}}}]"
            ),
        );
    }

    fn run_round(&self, server: &ServerProcess, round: u64) {
        let newest_prefix = format_generation_prefix(round);
        // Each page fails in its first round, and then recovers.
        let failing_request_prefix = format!("GET /{newest_prefix} ");
        self.mock_server.set_handler(move |request| {
            build_response(
                if request.starts_with(&failing_request_prefix) { 500 } else { 200 },
                "",
                "",
            )
        });
        self.clock.shift_by(SignedDuration::from_mins(4));
        self.write_round_config(round);
        server.call_api("POST", "/-/reload", API_TOKEN, "");

        for prefix in list_active_prefixes(round) {
            let report = build_host_report(
                &format!("{prefix}-pc"),
                self.clock.now(),
                build_crash_event(0.0),
            );
            server.call_api("POST", TELEMETRY_PATH, &format!("{prefix}-pc-token"), &report);
            let outcome = if prefix == newest_prefix { "fail" } else { "0" };
            let path = format!("/api/v1/heartbeats/{prefix}-job/{outcome}");
            server.call_api("POST", &path, &format!("{prefix}-jobs-token"), &prefix);
        }
        // One suppression expires, and one is deleted.
        let add_suppression = |suffix: &str| {
            let subject = format!("{}-{suffix}", format_generation_prefix(round.saturating_sub(1)));
            let suppression =
                json!({"check": "proofs", "subject": subject, "reason": "Known", "for": "10m"});
            server.call_api("POST", SUPPRESSIONS_PATH, API_TOKEN, &suppression.to_string())
        };
        add_suppression("port");
        let delete_path =
            format!("{SUPPRESSIONS_PATH}/{}", add_suppression("load")["id"].as_str().unwrap());
        server.call_api("DELETE", &delete_path, API_TOKEN, "");
        assert!(server.get_body("/metrics").contains(&format!("{newest_prefix}-page")));
        if round.is_multiple_of(5) {
            assert!(server.get_body("/").contains(&newest_prefix));
            assert!(try_repair_token_mode(&server.address, &self.env.get_path("token")).is_some());
            let report = server.get_report();
            let open_findings = report.findings().filter(|finding| {
                finding["check"] == "proofs.tcp"
                    && finding["level"] == 2
                    && finding["suppressed"] == false
            });
            for finding in open_findings.take(1) {
                server.call_api(
                    "POST",
                    ACKNOWLEDGEMENTS_PATH,
                    API_TOKEN,
                    &json!({"finding_id": finding["id"]}).to_string(),
                );
            }
        }
    }

    /// Running checks use threads and file descriptors, so those counts are the minimum of 10 samples.
    fn measure_usage(&self, server: &ServerProcess) -> [u64; 4] {
        let samples = [(); 10].map(|()| {
            sleep(Duration::from_millis(20));
            (server.read_proc_status("Threads"), server.count_open_fds())
        });
        let thread_count = samples.iter().map(|sample| sample.0).min().unwrap();
        let fd_count = samples.iter().map(|sample| sample.1).min().unwrap();
        let store_kib =
            self.env.run_shell("du -sk --apparent-size state | cut -f1").trim().parse().unwrap();
        [server.read_proc_status("VmRSS"), thread_count, fd_count, store_kib]
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn memory_threads_fds_and_store_do_not_grow_under_churn() {
    let mut env = TestEnv::new("");
    let fixture = ChurnFixture {
        clock: FakeClock::install(&mut env),
        env,
        sonarr: fakes::start_fake_manager("Sonarr"),
        mock_server: MockHttpServer::with_status(200),
        webhook: MockHttpServer::with_status(200),
        closed_address: reserve_closed_port(),
    };
    let month_duration =
        Duration::from_secs(get_test_size("CHURN_SECONDS", 24)) / MONTH_COUNT as u32;
    fixture.write_round_config(0);
    let server = fixture.env.start_server();
    let mut round = 0;
    let mut rows = Vec::new();
    let mut first_round_of_month = Vec::new();
    let start_time = Instant::now();
    let mut request_count = 0;
    let mut notification_counts = BTreeMap::<String, u64>::new();

    println!(
        "{:>8}{:>8}{}",
        "seconds",
        "rounds",
        RESOURCES.map(|resource| format!("{:>12}", resource.0)).concat()
    );
    for _ in 0..MONTH_COUNT {
        fixture.clock.shift_by(SignedDuration::from_hours(31 * 24));
        first_round_of_month.push(round);
        // Counted in rounds, so that a slow machine does the same work.
        for _ in 0..month_duration.as_secs().max(2) {
            let round_start_time = Instant::now();
            fixture.run_round(&server, round);
            round += 1;
            sleep(MIN_ROUND_DURATION.saturating_sub(round_start_time.elapsed()));
            request_count +=
                fixture.sonarr.take_request_count().min(fixture.mock_server.take_requests().len());
            for message in fixture.webhook.take_requests() {
                for alert in parse_json_body(&message)["alerts"].as_array().unwrap() {
                    let outcome = alert["annotations"]["resolution"].as_str().unwrap_or("firing");
                    *notification_counts.entry(outcome.into()).or_default() += 1;
                }
            }
        }
        let row = fixture.measure_usage(&server);
        println!(
            "{:>8}{round:>8}{}",
            start_time.elapsed().as_secs(),
            row.map(|value| format!("{value:>12}")).concat()
        );
        rows.push(row);
    }
    let cpu_seconds = server.get_metric_value(&["process_cpu_seconds_total"]).unwrap();
    println!("{cpu_seconds:.0} s of CPU; notifications: {notification_counts:?}");
    assert!(
        request_count > 0
            && notification_counts.contains_key("firing")
            && notification_counts.len() > 1
    );

    // The first three months are the warm-up.
    for (column, (resource, tolerance)) in RESOURCES.into_iter().enumerate() {
        let early_max = rows[3..6].iter().map(|row| row[column]).max().unwrap();
        let late_min = rows[9..].iter().map(|row| row[column]).min().unwrap();
        assert!(
            late_min <= early_max + early_max / 20 + tolerance,
            "{resource} grew from {early_max} to {late_min}"
        );
    }
    // The tolerances would hide a small leak, so also assert that no name removed months ago remains.
    let history = server.get_body("/api/v1/query?query=ALERTS")
        + &server.get_body("/api/v1/query?query=last_over_time(stackproof:finding_info%5B5m%5D)");
    // A suppression that expired through a clock jump stays in the store for 48 hours, in case
    // the jump is reverted.
    let mut export: Value =
        serde_json::from_str(&fixture.env.run_expect_success("state export")).unwrap();
    export["suppressions"] = server.call_api("GET", SUPPRESSIONS_PATH, API_TOKEN, "");
    // So does the history, whose queries already apply the retention.
    let is_history =
        |key: &str| ["event", "incident", "uptime"].iter().any(|table| key.starts_with(table));
    export["records"].as_object_mut().unwrap().retain(|key, _| !is_history(key));
    export["history"] = server.get_json("/api/v1/history?since=400d");
    let retained_text = export.to_string() + &server.get_body("/metrics") + &history;
    let name_regex = regex::Regex::new(r"(gen\d{6})[-_:]\w*").unwrap();
    let oldest_name =
        name_regex.find_iter(&retained_text).map(|matched| matched.as_str()).min().unwrap();
    assert!(
        *oldest_name
            >= *format_generation_prefix(
                first_round_of_month[MONTH_COUNT - 3] - GENERATION_ROUND_COUNT
            ),
        "{oldest_name} is still retained"
    );
    server.stop();
}
