//! `stackproof repair`

mod containers;
mod files;
mod services;
mod vpn;

use serde_json::Value;

use crate::support::*;

/// Runs `repair` with `arguments`, and asserts that its rows are `expected`, each as `ACTION OUTCOME`.
#[track_caller]
fn assert_repairs(env: &TestEnv, arguments: &str, expected: &[&str]) -> Vec<Value> {
    let output = env.run_command(&format!("repair --json {arguments}"));
    let entries: Vec<Value> =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr));
    let summarize =
        |entry: &Value| ["action", "outcome"].map(|field| entry[field].as_str().unwrap()).join(" ");
    assert_eq!(Vec::from_iter(entries.iter().map(summarize)), expected, "{}", output.stderr);
    let is_success = expected.iter().all(|row| row.ends_with("fixed") || row.ends_with("planned"));
    assert_eq!(output.exit_code, i32::from(!is_success));
    entries
}

#[track_caller]
fn assert_message(entry: &Value, expected: &str) {
    assert!(entry["message"].as_str().unwrap().contains(expected), "{entry:#}");
}

fn format_undo_command(entry: &Value) -> String {
    format!("repair undo {} --yes", entry["id"].as_str().unwrap())
}

/// Returns the summaries of the repair events in the history, one per line.
fn read_repair_events(env: &TestEnv) -> String {
    let history = env.run_json("history");
    let events =
        history["events"].as_array().unwrap().iter().filter(|event| event["kind"] == "repair");
    events.map(|event| format!("{}\n", event["summary"].as_str().unwrap())).collect()
}
