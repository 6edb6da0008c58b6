//! Stores and exports of format 1.

use std::{collections::BTreeMap, fs, io::Read, process::Stdio, thread, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::{GzDecoder, ZlibDecoder};
use serde_json::Value;

use crate::support::{ChildGuard, TestEnv, env_with_mount_namespace};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

fn read_fixture_export() -> Value {
    serde_json::from_slice(&fs::read(format!("{FIXTURE_DIRECTORY}/export.json")).unwrap()).unwrap()
}

fn create_env_with_store(archive_name: &str) -> TestEnv {
    let env = TestEnv::new("");
    unpack_store(&env, archive_name);
    env
}

fn unpack_store(env: &TestEnv, archive_name: &str) {
    let archive = fs::File::open(format!("{FIXTURE_DIRECTORY}/{archive_name}.tar.gz")).unwrap();
    tar::Archive::new(GzDecoder::new(archive)).unpack(env.get_path("")).unwrap();
}

fn export_state(env: &TestEnv) -> Value {
    serde_json::from_str(&env.run_expect_success("state export")).unwrap()
}

/// Returns each record of `export` by its identity, with compressed fields decoded.
fn index_records(export: &Value) -> BTreeMap<String, Value> {
    let mut records = BTreeMap::new();
    for finding in export["findings"].as_array().unwrap() {
        records.insert(format!("finding {}", finding["key"]), finding.clone());
    }
    for suppression in export["suppressions"].as_array().unwrap() {
        let scope = ["check", "service", "subject", "event_id", "source", "pattern"]
            .map(|field| suppression[field].to_string());
        records.insert(format!("suppression {scope:?}"), suppression.clone());
    }
    for (key, record) in export["records"].as_object().unwrap() {
        let mut record = record.clone();
        if key.starts_with("host/") {
            for field in ["logs", "counted", "seen_events"] {
                if let Some(Value::String(encoded)) = record.get(field) {
                    record[field] = decompress_json(encoded);
                }
            }
        }
        records.insert(key.clone(), record);
    }
    records
}

fn decompress_json(encoded: &str) -> Value {
    if encoded.is_empty() {
        return Value::Null;
    }
    let compressed = BASE64_STANDARD.decode(encoded).unwrap();
    let mut json = String::new();
    ZlibDecoder::new(&compressed[..]).read_to_string(&mut json).unwrap();
    serde_json::from_str(&json).unwrap()
}

/// Returns the format 2 names that the format 1 field or variant `name` may have, itself included.
fn list_possible_names(name: &str) -> impl Iterator<Item = &str> {
    let rows = include_str!("../../fixtures/format-1/renames.txt").lines();
    let new_names = rows.filter_map(move |row| row.strip_prefix(name)?.strip_prefix(' '));
    new_names.flat_map(|names| names.split(' ')).chain([name])
}

/// Asserts that `actual` has every value of `expected`, under its old or its new name. An absent
/// field equals null, and an object may have gained fields.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, value) in fields {
                let actual_value = list_possible_names(name).find_map(|name| actual.get(name));
                assert_contains(
                    actual_value.unwrap_or(&Value::Null),
                    value,
                    &format!("{path}.{name}"),
                );
            }
        }
        (Value::Array(actual_items), Value::Array(items)) if actual_items.len() == items.len() => {
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual_items[index], item, &format!("{path}[{index}]"));
            }
        }
        (Value::String(actual_text), Value::String(text)) => {
            assert!(
                list_possible_names(text).any(|name| name == actual_text),
                "{path}: {actual_text} is not {text}"
            );
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

fn assert_has_fixture_records(env: &TestEnv) {
    let expected = index_records(&read_fixture_export());
    let actual = index_records(&export_state(env));
    assert!(actual.keys().eq(expected.keys()), "{:#?}", actual.keys());
    // Check state is opaque in an export, so only a second import shows that it deserializes.
    let second_env = TestEnv::new("");
    second_env.run_expect_success(&format!(
        "state import {}",
        env.write_file("again.json", export_state(env).to_string()).display()
    ));
    for (key, record) in &expected {
        assert_contains(&actual[key], record, key);
    }
    assert!(!env.run_shell("ls state").contains("corrupt"));
}

#[test]
fn format_1_store_opens_with_every_record() {
    assert_has_fixture_records(&create_env_with_store("clean"));
}

#[test]
fn format_1_store_with_staged_commit_opens_with_every_record() {
    let env = create_env_with_store("staged");
    assert_has_fixture_records(&env);
    // The first open completed the commit, so this one reads the applied records.
    assert_has_fixture_records(&env);
}

#[test]
fn format_1_export_imports_with_every_record() {
    let env = TestEnv::new("");
    env.run_expect_success(&format!("state import {FIXTURE_DIRECTORY}/export.json"));
    assert_has_fixture_records(&env);
}

#[test]
fn check_state_that_does_not_deserialize_is_reported() {
    let mut export = read_fixture_export();
    let findings = export["findings"].as_array_mut().unwrap();
    let stateful_findings =
        findings.iter().enumerate().filter(|(_, finding)| !finding["memory"].is_null());
    let indexes_by_check: BTreeMap<_, _> = stateful_findings
        .map(|(index, finding)| (finding["key"]["check"].as_str().unwrap().to_owned(), index))
        .collect();
    assert!(indexes_by_check.len() > 10, "{indexes_by_check:?}");

    let env = TestEnv::new("");
    for (check, index) in indexes_by_check {
        let mut damaged_export = export.clone();
        damaged_export["findings"][index]["memory"] = serde_json::json!([[["damaged"]]]);
        env.write_file("damaged.json", damaged_export.to_string());
        let output = env.run_command("state import @/damaged.json");
        assert!(
            output.exit_code != 0 && output.stderr.contains(&check),
            "{check}: {}",
            output.stderr
        );
    }
    assert_eq!(export_state(&env)["findings"], serde_json::json!([]));
}

#[test]
fn format_1_store_is_served() {
    let env = create_env_with_store("clean");
    let server = env.start_server();
    server.wait_for_finding("config.state", "pass", 0);
    server.stop();
}

#[test]
fn format_1_store_is_rewritten_as_format_2() {
    let env = create_env_with_store("clean");
    let first_export = export_state(&env);
    assert!(env.run_shell("cat state/store/format.json").contains(r#""format":2"#));
    assert_eq!(export_state(&env), first_export);
}

#[test]
fn migration_killed_at_any_time_loses_no_record() {
    let kill_count = crate::support::get_test_size("KILLS", 16);
    for kill_index in 0..kill_count {
        let env = create_env_with_store("staged");
        let mut command = env.build_command("suppress list");
        let process = ChildGuard(command.stdout(Stdio::null()).spawn().unwrap());
        thread::sleep(Duration::from_micros(400_000 * kill_index / kill_count));
        drop(process);
        assert_has_fixture_records(&env);
    }
}

#[test]
#[ignore = "needs root"]
fn migration_on_read_only_disk_reads_every_record_and_changes_nothing() {
    let env = env_with_mount_namespace("");
    unpack_store(&env, "clean");
    let hash_store = || env.run_shell("find state/store -type f | sort | xargs sha256sum");
    let expected_hashes = hash_store();
    env.run_shell("mount --bind state state; mount -o remount,bind,ro state");
    assert_has_fixture_records(&env);
    env.run_shell("umount state");
    assert_eq!(hash_store(), expected_hashes);
}
