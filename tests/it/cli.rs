//! The command line: report output, selection, usage errors and configuration loading.

use std::path::{Path, PathBuf};

use crate::support::*;

const EXAMPLE_CONFIG: &str = include_str!("../../examples/config.yml");
/// The end of the output of `config check` for `EXAMPLE_CONFIG`.
const EXAMPLE_SUMMARY: &str = "is valid: 2 storage paths, 2 services, 3 proofs, 0 plugins.\n";

/// Returns an environment whose program has the extra checks of `tests/fault_injection`.
fn env_with_fault_injection(config: &str) -> TestEnv {
    let mut env = TestEnv::new(config);
    env.program = Path::new(PROGRAM_PATH).with_file_name("examples").join("fault_injection");
    env
}

/// Returns an environment that reads `api_token` from a file with `mode`, and that file's path.
fn env_with_token_file(mode: u32) -> (TestEnv, PathBuf) {
    let env = TestEnv::new("api_token: ${file:token}");
    let token_path = env.write_file("token", "the-token");
    chmod(&token_path, mode);
    (env, token_path)
}

#[test]
fn text_report_lists_problems_first_with_symptoms_under_cause() {
    let open_address = MockHttpServer::with_status(200).address;
    let closed_address = reserve_closed_port();
    let env = TestEnv::new(&format!(
        "services:
  qbittorrent: {{url: 'http://{closed_address}', container: qbittorrent}}
  old: {{name: \"Old \\e[31mbox\", url: 'http://nas.invalid', stopped: true}}
proofs:
- {{id: login, service: qbittorrent, http: {{url: 'http://{closed_address}/login'}}, remedy: Restart it.}}
- {{id: blog, name: The blog, http: {{url: 'http://{open_address}/'}}}}"
    ));
    let output = env.run_command("doctor --only network.reachable --only proofs");
    assert_eq!((output.exit_code, &*output.stderr), (2, ""));
    // Timestamps, ports and durations vary between runs.
    let variable_text =
        regex::Regex::new(r"\d{4}-.* UTC \(.*\)|\b\d{5}\b|(under )?[\d.]+ m?s\b").unwrap();
    let report = output.stdout.replace(&env.expand_paths("@/"), "/");
    let report = variable_text.replace_all(&report, "…");
    insta::assert_snapshot!("text_report", report);
}

#[test]
#[ignore = "needs script, from util-linux"]
fn doctor_on_terminal_shows_colour_and_progress() {
    let mut env = TestEnv::new(&format!(
        "proofs: [{{id: slow, timeout: 1s, http: {{url: '{}'}}}}]",
        MockHttpServer::new(|_| None).url()
    ));
    env.program = "script".into();
    env.env_vars = vec![("TERM", "xterm".into())];
    let stdout =
        env.run_command(&format!("-qec '{PROGRAM_PATH} doctor --only proofs' /dev/null")).stdout;
    assert!(
        stdout.contains("waiting for slow") && stdout.contains("\x1b[36m? UNVERIFIED"),
        "{stdout:?}"
    );
}

#[test]
fn doctor_with_filter_runs_only_selected_checks() {
    let mock_server = MockHttpServer::with_status(200);
    let format_proof = |id, service| {
        format!("- {{id: {id}, service: {service}, http: {{url: '{}/{id}'}}}}\n", mock_server.url())
    };
    let env = TestEnv::new(&format!(
        "proofs:\n{}{}{}",
        format_proof("a", "x"),
        format_proof("b", "x"),
        format_proof("c", "y")
    ));
    for (arguments, finding_count, total_request_count) in [
        ("--only environment.platform", 1, 0),
        ("--subject b", 1, 1),
        ("--service x", 2, 3),
        ("--only proofs", 3, 6),
    ] {
        assert_eq!(
            (env.run_doctor(arguments).findings().count(), mock_server.get_requests().len()),
            (finding_count, total_request_count),
            "{arguments}"
        );
    }
    assert_eq!(env.run_doctor("--subject absent").0["overall"], "unknown");
}

#[test]
fn invalid_argument_exits_64_with_specific_error() {
    let env = TestEnv::new("services: {sonarr: {url: 'http://localhost:1'}}");
    for (arguments, expected_error) in [
        ("doctor --only storge", "did you mean `storage`?"),
        ("doctor --service sonar", "did you mean `sonarr`?"),
        ("doctor --jsn", "--json"),
        ("doctor --config @/absent.yml", "absent.yml: No such file"),
        ("serve --web.listen-address 10462", "not a valid listen address"),
        ("forget", "--check"),
    ] {
        env.run_command(arguments).assert_failure(64, expected_error);
    }
}

#[test]
fn unknown_config_key_exits_64_with_line_and_suggestion() {
    let env = TestEnv::new("\nstorag: []");
    for command in ["doctor", "serve", "config check"] {
        env.run_command(command)
            .assert_failure(64, "config.yml:4: unknown key `storag`; did you mean `storage`?");
    }
}

#[test]
fn doctor_with_panicking_check_reports_errored_and_runs_others() {
    let env = env_with_fault_injection("api_token: MARKED\ninterval: 50ms");
    let report = env.run_doctor("--only faulty.panics,environment.platform");
    report
        .find_by_subject("task")
        .assert_state("errored", "injected panic with token Some(\"[redacted]\")");
    report.find_by_subject("executor").assert_state("errored", "injected panic");
    report.find_by_check("environment.platform").assert_state("pass", "kernel");
    assert_eq!(report.0["overall"], "unknown");
}

#[test]
fn serve_with_panicking_check_keeps_running_and_logs_no_secret() {
    let env = env_with_fault_injection("api_token: MARKED\ninterval: 50ms");
    let server = env.start_server();
    wait_until("more than 10 panics", || {
        server.read_log().matches("panicked location=").count() > 10
    });
    server.wait_for_finding("executor", "errored", 0);
    assert!(!server.read_log().contains("MARKED"));
    server.stop();
}

#[test]
fn disruptive_check_runs_only_with_flag_and_confirmation() {
    let env = env_with_fault_injection("");
    let server = env.start_server();
    server
        .wait_for_finding("faulty.disturbs", "unverified/opt_in", 0)
        .assert_state("unverified/opt_in", "--disruptive");
    let disruption = "simulates a one-second outage";
    env.run_check("faulty.disturbs").assert_state("unverified/opt_in", disruption);
    env.run_command("doctor --disruptive").assert_failure(64, disruption);
    env.run_doctor("--only faulty.disturbs --disruptive --yes")
        .find_by_check("faulty.disturbs")
        .assert_state("pass", "The disruptive check ran");
}

#[test]
fn secret_file_warns_while_world_readable() {
    let (env, token_path) = env_with_token_file(0o644);
    assert_eq!(
        env.run_check("config.permissions").assert_state("warn", "chmod o= ")["subject"],
        token_path.to_str().unwrap()
    );
    chmod(&token_path, 0o640);
    env.run_check("config.permissions").assert_state("pass", "640");
}

#[test]
fn secret_file_removed_while_serving_is_unverified() {
    let (env, _) = env_with_token_file(0o640);
    let _server = env.start_server();
    env.run_shell("rm token");
    env.run_check("config.permissions").assert_state("unverified/unavailable", "No such file");
}

#[test]
fn world_readable_config_with_inline_secret_warns() {
    let env = TestEnv::new("services: {sonarr: {api_key: typed-here}}");
    chmod(&env.get_path("config.yml"), 0o604);
    env.run_check("config.permissions").assert_state("warn", "config.yml has mode 604");
}

#[test]
fn paths_without_flags_default_to_xdg_directories() {
    let env = TestEnv::new("");
    let run_with_default_paths = |arguments| {
        let mut command = env.build_command(arguments);
        CommandOutput::capture(
            command
                .env_remove("STACKPROOF_CONFIG")
                .env_remove("STACKPROOF_STATE_DIR")
                .env("HOME", env.get_path("home")),
        )
        .stdout
    };
    let store_path = env.expand_paths("@/home/.local/state/stackproof");
    let expected_footer = format!("Store {store_path}, no configuration file");
    assert!(run_with_default_paths("doctor --only config").contains(&expected_footer));
    env.write_file("home/.config/stackproof/config.yml", EXAMPLE_CONFIG);
    assert!(run_with_default_paths("config check").ends_with(EXAMPLE_SUMMARY));
}

#[test]
fn config_with_bom_crlf_or_utf16_loads() {
    let env = TestEnv::new("");
    let text = EXAMPLE_CONFIG.replace('\n', "\r\n").replace("auto", "Auto");
    let encode_utf16 = |to_bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect::<Vec<_>>()
    };
    for content in [
        format!("\u{feff}\n\n{text}").into_bytes(),
        encode_utf16(u16::to_le_bytes),
        encode_utf16(u16::to_be_bytes),
    ] {
        env.write_file("config.yml", content);
        assert!(env.run_expect_success("config check").ends_with(EXAMPLE_SUMMARY));
    }
}

#[test]
fn config_in_latin1_is_rejected() {
    let env = TestEnv::new("");
    env.write_file("config.yml", b"services: {a: {name: Caf\xe9}}");
    env.run_command("config check").assert_failure(64, "save it as UTF-8");
}

#[test]
fn config_above_size_limit_is_rejected() {
    let env = TestEnv::new("");
    env.run_command("config check --config /dev/zero").assert_failure(64, "larger than");
}

#[test]
#[ignore = "needs python3-jsonschema and python3-yaml"]
fn schema_accepts_example_and_rejects_misspelled_key() {
    let env = TestEnv::new("");
    env.write_file("schema.json", env.run_expect_success("config schema"));
    let get_schema_errors = |config: &str| {
        env.write_file("input.yml", config);
        env.run_shell("/usr/bin/python3 -c 'import json, jsonschema, yaml
schema = json.load(open(\"schema.json\"))
jsonschema.Draft7Validator.check_schema(schema)
for error in jsonschema.Draft7Validator(schema).iter_errors(yaml.safe_load(open(\"input.yml\"))): print(error.message)'")
    };
    assert_eq!(get_schema_errors(&format!("x-anchors: 1\n{EXAMPLE_CONFIG}")), "");
    let misspelled_config = EXAMPLE_CONFIG.replace("write_probes", "write_probe");
    assert!(get_schema_errors(&misspelled_config).contains("write_probe"));
}

#[test]
fn every_check_is_listed_and_documented() {
    let checks: serde_json::Value =
        serde_json::from_str(&TestEnv::new("").run_expect_success("checks --json")).unwrap();
    assert_eq!(checks.as_array().unwrap().len(), stackproof::checks::ALL_CHECKS.len());
    for check in checks.as_array().unwrap() {
        let row = format!("| `{}` |", check["check"].as_str().unwrap());
        assert!(include_str!("../../docs/checks.md").contains(&row), "{row}");
    }
}

#[test]
fn service_name_is_declared_name_or_kind_name_or_id() {
    let url = format!("url: 'http://{}'", reserve_closed_port());
    let env = TestEnv::new(&format!(
        "services:
  qbittorrent: {{{url}}}
  tv: {{kind: Sonarr, {url}}}
  blog: {{{url}}}
  b: {{name: My Blog, {url}}}"
    ));
    let report = env.run_doctor("--only network.reachable");
    let get_name = |id| report.find_by_key("network.reachable", id, "")["service"]["name"].clone();
    assert_eq!(
        ["qbittorrent", "tv", "blog", "b"].map(get_name),
        ["qBittorrent", "Sonarr", "blog", "My Blog"]
    );
}

#[test]
fn doctor_service_accepts_id_of_proof_without_service() {
    let env =
        TestEnv::new("proofs: [{id: a, command: ['true']}, {id: b, command: [sh, -c, 'exit 7']}]");
    let report = env.run_doctor("--service b");
    assert_eq!(report.findings().count(), 1);
    report.find_by_subject("b").assert_state("errored", "|| exit 2");
}

#[test]
fn duplicate_key_is_reported_at_its_second_line() {
    let env = TestEnv::new("");
    env.write_file("config.yml", "docker: off\nproofs: []\nservices: {}\nproofs: []\n");
    env.run_command("config check").assert_failure(64, "config.yml:4: duplicate entry");
}

#[test]
fn state_export_replaces_only_an_earlier_export() {
    let env = TestEnv::new("");
    env.run_expect_success("state export @/export.json");
    env.run_expect_success("state export @/export.json");
    env.write_file("notes.txt", "text");
    env.run_command("state export @/notes.txt").assert_failure(1, "not a state export");
    assert_eq!(env.run_shell("cat notes.txt"), "text");
}
