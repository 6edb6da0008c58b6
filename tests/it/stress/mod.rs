//! Endurance tests: configuration churn, SIGKILL, clock jumps, abusive clients and oversized input.
//!
//! `churn` and `kills` have a long mode, which is best run against a release build:
//!
//! ```sh
//! export STACKPROOF_PROGRAM=$PWD/target/release/stackproof
//! CHURN_SECONDS=3600 tests/run stress::churn --nocapture
//! KILLS=500 tests/run stress::kills --nocapture
//! ```

mod churn;
mod clients;
mod clock;
mod docker;
mod kills;
mod limits;

use std::fs;

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::{logs::*, *};

const API_TOKEN: &str = "operators-token";
const SUPPRESSIONS_PATH: &str = "/api/v1/suppressions";
const ACKNOWLEDGEMENTS_PATH: &str = "/api/v1/acknowledgements";
const TELEMETRY_PATH: &str = "/api/v1/telemetry";

/// Writes `config` with an `api_token` from the file `token`, and a `storage` section that excludes this machine's disks.
fn write_base_config(env: &TestEnv, config: &str) {
    if !env.get_path("token").exists() {
        chmod(&env.write_file("token", API_TOKEN), 0o600);
    }
    env.write_config(&format!(
        "api_token: '${{file:@/token}}'\nstorage: [{{path: @/, warn_below: 0, write_probes: false}}]\n{config}"
    ));
    chmod(&env.get_path("config.yml"), 0o600);
}

/// Makes `env` run the program under `prlimit` with the options `limits`.
fn set_rlimits(env: &mut TestEnv, limits: &str) {
    let script = format!("#!/bin/sh\nexec prlimit {limits} {:?} \"$@\"\n", env.program);
    env.write_file("capped.txt", script);
    // A file that this process wrote may still be open in another test's child process, so that
    // executing it fails with ETXTBSY. `install` writes the copy from a separate process.
    env.run_shell("install capped.txt capped");
    env.program = env.get_path("capped");
}

/// Builds a `reliability` section for the hosts `names`, each with `NAME-token` and `settings`.
fn build_hosts_config(names: impl IntoIterator<Item = String>, settings: &str) -> String {
    let format_entry = |name| format!("    {name}: {{token: {name}-token, {settings}}}\n");
    let entries: String = names.into_iter().map(format_entry).collect();
    format!("reliability:\n  local: false\n  hosts:\n{entries}")
}

/// Builds a telemetry report of `host` with one volume, and `event` dated at `collected_at`.
fn build_host_report(host: &str, collected_at: Timestamp, event: WindowsEvent) -> String {
    let mut report = build_telemetry(
        collected_at,
        &[WindowsEvent { timestamp: collected_at, ..event }.to_group(1)],
    );
    report["agent_id"] = host.into();
    report["snapshot"]["disk"] =
        json!({"volumes": [{"mount": "C:", "total_bytes": 500e9, "free_bytes": 200e9}]});
    report.to_string()
}

fn build_nested_text(open: &str, inner: &str, close: &str, depth: usize) -> String {
    format!("{}{inner}{}", open.repeat(depth), close.repeat(depth))
}

/// Builds a query that exceeds the time limit and no other limit.
fn build_expensive_query() -> String {
    let sines = build_nested_text("sin(", "vector(time())", ")", 100);
    format!("max_over_time(({})[2d:1s])", [sines.as_str(); 8].join("*"))
}

/// Returns the response body, or `None` if no complete response arrived. Panics on a non-2xx status.
#[track_caller]
fn try_call_api(address: &str, route: (&str, &str), token: &str, body: &str) -> Option<Value> {
    let request = ureq::http::Request::builder()
        .method(route.0)
        .uri(format!("http://{address}{}", route.1))
        .header("authorization", format!("Bearer {token}"));
    let mut response = build_http_client().run(request.body(body).unwrap()).ok()?;
    let text = response.body_mut().read_to_string().ok()?;
    assert!(response.status().is_success(), "{route:?}: {text}");
    Some(serde_json::from_str(&text).unwrap_or_default())
}

/// Makes `token_file` readable by everyone and repairs that. Returns the repair's id, if it was fixed.
fn try_repair_token_mode(address: &str, token_file: &Path) -> Option<String> {
    chmod(token_file, 0o644);
    try_call_api(
        address,
        ("POST", "/api/v1/checks"),
        API_TOKEN,
        r#"{"check": "config.permissions"}"#,
    )?;
    let report = Report(try_call_api(address, ("GET", "/api/v1/report"), "", "")?);
    let finding = report
        .findings()
        .find(|finding| finding["check"] == "config.permissions" && finding.state() == "warn")?;
    let request = json!({"finding_id": finding["id"]}).to_string();
    let entries = try_call_api(address, ("POST", "/api/v1/repairs"), API_TOKEN, &request)?;
    (entries[0]["outcome"] == "fixed").then(|| entries[0]["id"].as_str().unwrap().into())
}

impl ServerProcess {
    #[track_caller]
    fn call_api(&self, method: &str, path: &str, token: &str, body: &str) -> Value {
        try_call_api(&self.address, (method, path), token, body)
            .unwrap_or_else(|| panic!("no response from {path}\n{}", self.read_log()))
    }

    /// Reads the field `name` of `/proc/PID/status`. Sizes are in KiB.
    fn read_proc_status(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        let rest = status.split_once(&format!("\n{name}:")).unwrap().1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    fn count_open_fds(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.process.0.id())).unwrap().count() as u64
    }
}
