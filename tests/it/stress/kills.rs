//! SIGKILL at any moment loses no data that was acknowledged or returned to a client.
//!
//! Each run of the program has its own proofs and host, which the next run does not declare.
//! So lost data cannot be recreated before the final assertions.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    process::Stdio,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use super::*;

const PROOFS_PER_RUN: u64 = 6;
const WRITE_KIND_COUNT: usize = 7;
const HISTORY_PATH: &str = "/api/v1/history";

/// The data that the program has acknowledged or returned.
#[derive(Default)]
struct AcknowledgedWrites {
    /// Whether each suppression exists, by id. One whose DELETE got no response is not recorded.
    suppressions: BTreeMap<String, bool>,
    /// Each host's last report.
    reports: BTreeMap<String, String>,
    /// By subject.
    onsets: BTreeMap<String, Value>,
    /// Each ticket's `opened_at`, by key.
    tickets: BTreeMap<String, Value>,
    incident_ids: BTreeSet<String>,
    acknowledged_finding_ids: BTreeSet<String>,
    repair_ids: BTreeSet<String>,
}

impl AcknowledgedWrites {
    fn get_counts(&self) -> [usize; WRITE_KIND_COUNT] {
        [
            self.suppressions.len(),
            self.reports.len(),
            self.onsets.len(),
            self.tickets.len(),
            self.incident_ids.len(),
            self.acknowledged_finding_ids.len(),
            self.repair_ids.len(),
        ]
    }
}

/// A linear congruential generator, so that every test run uses the same numbers.
struct SeededRng(u64);

impl SeededRng {
    fn next_below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) % limit
    }
}

fn write_config_for_runs(
    env: &TestEnv,
    mock_server: &MockHttpServer,
    run_indices: std::ops::Range<u64>,
) {
    let url = mock_server.url();
    let format_proof = |run_index, index| {
        format!("- {{id: life{run_index}-{index}, http: {{url: '{url}/{index}'}}}}\n")
    };
    let proofs: String = run_indices
        .clone()
        .flat_map(|run_index| (0..PROOFS_PER_RUN).map(move |index| format_proof(run_index, index)))
        .collect();
    let hosts = build_hosts_config(run_indices.map(|run_index| format!("pc{run_index}")), "");
    write_base_config(
        env,
        &format!("interval: 50ms\nalerting: {{interval: 50ms}}\nproofs:\n{proofs}{hosts}"),
    );
}

/// The clients of one run. Each step returns `None` if its request gets no response.
struct Clients<'a> {
    address: &'a str,
    token_file: PathBuf,
    run_index: u64,
    acknowledged: &'a Mutex<AcknowledgedWrites>,
}

impl Clients<'_> {
    fn add_suppression(&self, step: u64) -> Option<()> {
        let subject = format!("{}-{step}", self.run_index);
        let suppression = json!({"check": "network", "subject": subject, "reason": "Acknowledged"});
        let response = try_call_api(
            self.address,
            ("POST", SUPPRESSIONS_PATH),
            API_TOKEN,
            &suppression.to_string(),
        )?;
        let id = response["id"].as_str().unwrap();
        let should_exist = step.is_multiple_of(2);
        if !should_exist {
            try_call_api(
                self.address,
                ("DELETE", &format!("{SUPPRESSIONS_PATH}/{id}")),
                API_TOKEN,
                "",
            )?;
        }
        self.acknowledged.lock().unwrap().suppressions.insert(id.into(), should_exist);
        Some(())
    }

    fn send_report(&self, step: u64) -> Option<()> {
        // The rate limit allows a host a burst of 60 requests.
        let host = (step < 60).then(|| format!("pc{}", self.run_index))?;
        let report =
            build_host_report(&host, Timestamp::now(), build_error_event("disk", 7, 0.0, &[]));
        // Two of three reports are large enough to be stored in a separate file.
        let extra_volumes =
            r#"{"mount": "D:", "total_bytes": 2, "free_bytes": 1},"#.repeat(step as usize % 3 * 40);
        let report = report.replace(r#""volumes":["#, &format!(r#""volumes":[{extra_volumes}"#));
        try_call_api(self.address, ("POST", TELEMETRY_PATH), &format!("{host}-token"), &report)?;
        self.acknowledged.lock().unwrap().reports.insert(host, report);
        Some(())
    }

    fn read_onsets(&self, _: u64) -> Option<()> {
        let report = Report(try_call_api(self.address, ("GET", "/api/v1/report"), "", "")?);
        let failing_findings = report
            .findings()
            .filter(|finding| finding["category"] == "proofs" && finding.onset().is_some());
        let onsets = failing_findings
            .map(|finding| (finding["subject"].as_str().unwrap().into(), finding["onset"].clone()));
        self.acknowledged.lock().unwrap().onsets.extend(onsets);
        Some(())
    }

    fn read_tickets(&self, _: u64) -> Option<()> {
        let tickets =
            index_opening_times(&try_call_api(self.address, ("GET", "/api/v1/tickets"), "", "")?);
        let mut acknowledged = self.acknowledged.lock().unwrap();
        for (key, opened_at) in tickets {
            acknowledged.tickets.entry(key).or_insert(opened_at);
        }
        Some(())
    }

    fn read_incidents(&self, _: u64) -> Option<()> {
        let history = try_call_api(self.address, ("GET", HISTORY_PATH), "", "")?;
        self.acknowledged
            .lock()
            .unwrap()
            .incident_ids
            .extend(list_field(&history["incidents"], "id"));
        Some(())
    }

    fn acknowledge_finding(&self, _: u64) -> Option<()> {
        let report = Report(try_call_api(self.address, ("GET", "/api/v1/report"), "", "")?);
        let finding = report.findings().find(|finding| {
            finding["category"] == "proofs"
                && finding["level"] == 2
                && finding["acknowledged_at"].is_null()
        })?;
        let request = json!({"finding_id": finding["id"]}).to_string();
        let findings =
            try_call_api(self.address, ("POST", ACKNOWLEDGEMENTS_PATH), API_TOKEN, &request)?;
        self.acknowledged
            .lock()
            .unwrap()
            .acknowledged_finding_ids
            .extend(list_field(&findings, "finding_id"));
        Some(())
    }

    fn repair_file_mode(&self, step: u64) -> Option<()> {
        // One repair in each run keeps their number below the limit of stored repairs.
        let repair_id =
            (step == 0).then(|| try_repair_token_mode(self.address, &self.token_file))??;
        self.acknowledged.lock().unwrap().repair_ids.insert(repair_id);
        Some(())
    }
}

fn list_field(objects: &Value, field: &str) -> BTreeSet<String> {
    objects
        .as_array()
        .unwrap()
        .iter()
        .map(|object| object[field].as_str().unwrap().into())
        .collect()
}

fn index_opening_times(tickets: &Value) -> BTreeMap<String, Value> {
    let to_entry =
        |ticket: &Value| (ticket["key"].as_str().unwrap().into(), ticket["opened_at"].clone());
    tickets.as_array().unwrap().iter().map(to_entry).collect()
}

/// Runs the clients, and kills `server` at `delay` after the count at `count_index` of
/// `AcknowledgedWrites::get_counts` has increased.
fn kill_under_load(
    env: &TestEnv,
    server: ServerProcess,
    run_index: u64,
    acknowledged: &Mutex<AcknowledgedWrites>,
    count_index: usize,
    delay: Duration,
) {
    /// Stops the clients even if the test panics.
    struct StopGuard<'a>(&'a AtomicBool);
    impl Drop for StopGuard<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let address = server.address.clone();
    let should_stop = &AtomicBool::new(false);
    let clients =
        &Clients { address: &address, token_file: env.get_path("token"), run_index, acknowledged };
    let get_count = || acknowledged.lock().unwrap().get_counts()[count_index];
    let initial_count = get_count();
    thread::scope(|scope| {
        let _stop_guard = StopGuard(should_stop);
        for run_step in [
            Clients::add_suppression,
            Clients::send_report,
            Clients::read_onsets,
            Clients::read_tickets,
            Clients::read_incidents,
            Clients::acknowledge_finding,
            Clients::repair_file_mode,
        ] {
            scope.spawn(move || {
                for step in (0..).take_while(|_| !should_stop.load(Ordering::Relaxed)) {
                    run_step(clients, step);
                    sleep(Duration::from_millis(10));
                }
            });
        }
        wait_until("an acknowledged write", || get_count() > initial_count);
        sleep(delay);
        drop(server);
    });
}

#[test]
fn sigkill_loses_no_acknowledged_write() {
    // The proofs fail one after another, so that new onsets and tickets appear throughout a run.
    let mock_server = MockHttpServer::new(|request| {
        sleep(Duration::from_millis(25 * request[5..6].parse::<u64>().unwrap()));
        build_response(500, "", "")
    });
    let env = TestEnv::new("");
    let kill_count = get_test_size("KILLS", 20);
    let mut rng = SeededRng(0x57ac);
    let acknowledged = Mutex::default();
    let mut startup_duration = Duration::from_millis(50);
    for run_index in 0..kill_count {
        write_config_for_runs(&env, &mock_server, run_index..run_index + 1);
        match run_index % (WRITE_KIND_COUNT as u64 + 1) {
            // Kill the program before it listens, while it creates or opens the store.
            0 => {
                let mut serve_command = env.build_command("serve --web.listen-address 127.0.0.1:0");
                let mut starting_process =
                    ChildGuard(serve_command.stderr(Stdio::null()).spawn().unwrap());
                sleep(startup_duration * rng.next_below(100) as u32 / 100);
                assert_eq!(
                    starting_process.0.try_wait().unwrap(),
                    None,
                    "run {run_index} exited during startup"
                );
            }
            phase => {
                let start_time = Instant::now();
                let server = env.start_server();
                startup_duration = start_time.elapsed();
                let delay = Duration::from_micros(rng.next_below(100_000));
                kill_under_load(&env, server, run_index, &acknowledged, phase as usize - 1, delay);
            }
        }
        mock_server.take_requests();
    }
    let acknowledged: AcknowledgedWrites = acknowledged.into_inner().unwrap();
    let [suppressions, hosts, onsets, tickets, incidents, acknowledgements, repairs] =
        acknowledged.get_counts();
    println!(
        "{kill_count} kills: {suppressions} suppressions, {hosts} hosts, {onsets} onsets, {tickets} tickets, {incidents} incidents, {acknowledgements} acknowledgements, {repairs} repairs"
    );

    // `config.state` warns as long as a corrupt store that was moved aside exists.
    env.run_check("config.state").assert_state("pass", "succeeded");
    let suppression_list = env.run_expect_success("suppress list");
    for (id, should_exist) in &acknowledged.suppressions {
        assert_eq!(suppression_list.contains(id), *should_exist, "the suppression {id}");
    }
    let stored = index_opening_times(
        &serde_json::from_str(&env.run_expect_success("tickets --json")).unwrap(),
    );
    for (key, opened_at) in &acknowledged.tickets {
        assert_eq!(stored.get(key), Some(opened_at), "the ticket {key}");
    }

    let history = env.run_expect_success("history --json");
    for id in acknowledged.incident_ids.iter().chain(&acknowledged.repair_ids) {
        assert!(history.contains(id), "the incident or repair {id}");
    }

    // Onsets have a resolution of one second, so a recreated onset must fall in a later second.
    sleep(Duration::from_secs(1));
    write_config_for_runs(&env, &mock_server, 0..kill_count);
    let report = env.run_doctor("--only proofs");
    let get_onset_entry = |finding: Finding| {
        Some((finding["subject"].as_str()?.to_owned(), finding["onset"].clone()))
    };
    let stored: BTreeMap<_, _> = report.findings().filter_map(get_onset_entry).collect();
    for (subject, onset) in &acknowledged.onsets {
        assert_eq!(stored.get(subject), Some(onset), "the onset of {subject}");
    }
    let stored_acknowledgements: BTreeSet<_> = report
        .findings()
        .filter(|finding| finding["acknowledged_at"].is_string())
        .map(|finding| finding["id"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(&acknowledged.acknowledged_finding_ids - &stored_acknowledgements, BTreeSet::new());
    write_base_config(&env, &build_hosts_config(acknowledged.reports.keys().cloned(), ""));
    let server = env.start_server();
    for (host, report) in &acknowledged.reports {
        let response = server.call_api("POST", TELEMETRY_PATH, &format!("{host}-token"), report);
        assert_eq!(response["new"], false, "the last report of {host}");
    }
}

#[test]
fn large_import_is_atomic_under_sigkill() {
    let env = TestEnv::new(&build_hosts_config((0..400).map(|index| format!("pc{index}")), ""));
    env.run_doctor("--only reliability");
    env.run_expect_success("state export @/export.json");
    let count_findings = || {
        let export: Value = serde_json::from_str(&env.run_expect_success("state export")).unwrap();
        export["findings"].as_array().unwrap().len()
    };
    let total_count = count_findings();
    let mut rng = SeededRng(0x1a26e);
    let mut interrupted_count = 0;
    assert!(total_count >= 2800);
    for _ in 0..get_test_size("KILLS", 20) / 4 {
        env.run_shell("rm -r state");
        let mut import_command = env.build_command("state import @/export.json");
        let mut import_process = ChildGuard(import_command.stdout(Stdio::null()).spawn().unwrap());
        let has_database = || env.get_path("state/store/db").exists();
        while !has_database() && import_process.0.try_wait().unwrap().is_none() {
            sleep(Duration::from_millis(1));
        }
        sleep(Duration::from_millis(rng.next_below(40)));
        drop(import_process);
        interrupted_count += usize::from(!env.get_path("state/store/format.json").exists());
        assert!([0, total_count].contains(&count_findings()));
        env.run_check("config.state").assert_state("pass", "succeeded");
    }
    assert!(interrupted_count > 0, "every import finished before it was killed");
}
