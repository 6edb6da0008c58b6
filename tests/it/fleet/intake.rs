//! Authentication, validation and limits of the ingestion routes.

use std::io::Write;

use super::*;

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn build_crash_report() -> Value {
    build_telemetry(hours_ago(0.1), &[build_crash_event(1.0).to_group(2)])
}

/// Serializes a valid report with `field` replaced by `value`.
fn build_modified_report(field: &str, value: Value) -> Vec<u8> {
    let mut report = build_crash_report();
    report[field] = value;
    report.to_string().into_bytes()
}

#[test]
fn invalid_request_is_rejected_with_reason_and_changes_nothing() {
    let env = create_fleet_env("", "");
    let server = env.start_server();
    let valid_report = build_crash_report().to_string().into_bytes();
    let log = format_events_xml(&[build_crash_event(1.0)]).into_bytes();
    let gzipped_spaces = compress_gzip(&vec![b' '; 1 << 20]);
    let volumes = json!({"disk": {"volumes": vec![json!({"mount": "C:"}); 257]}});
    for (path, token, body, expected_status, expected_error) in [
        (TELEMETRY_PATH, "guess", valid_report.clone(), 401, "own token"),
        (TELEMETRY_PATH, "operators-token", valid_report.clone(), 401, "own token"),
        (TELEMETRY_PATH, "offices-token", valid_report.clone(), 403, "only as office"),
        (EVENTS_PATH, "offices-token", log.clone(), 403, "only as office"),
        ("/api/v1/suppressions", HOST_TOKEN, valid_report.clone(), 401, "api_token"),
        (TELEMETRY_PATH, HOST_TOKEN, valid_report[..90].to_vec(), 400, "not JSON"),
        (
            TELEMETRY_PATH,
            HOST_TOKEN,
            build_modified_report("collected_at", json!("2027-01-02T10:00:00")),
            400,
            "zone",
        ),
        (TELEMETRY_PATH, HOST_TOKEN, build_modified_report("snapshot", json!([])), 400, "snapshot"),
        (TELEMETRY_PATH, HOST_TOKEN, build_modified_report("snapshot", volumes), 400, "over 256"),
        (
            TELEMETRY_PATH,
            HOST_TOKEN,
            [gzipped_spaces.clone(), compress_gzip(&valid_report)].concat(),
            413,
            "over 1.0 MiB",
        ),
        (
            EVENTS_PATH,
            HOST_TOKEN,
            [compress_gzip(b"["), gzipped_spaces.repeat(5)].concat(),
            413,
            "over 4.0 MiB",
        ),
        (
            EVENTS_PATH,
            HOST_TOKEN,
            [compress_gzip(&log), gzipped_spaces.repeat(256)].concat(),
            413,
            "over 256.0 MiB",
        ),
        (EVENTS_PATH, HOST_TOKEN, compress_gzip(&log)[..150].to_vec(), 400, "cannot be read"),
        (EVENTS_PATH, HOST_TOKEN, valid_report.clone(), 400, "/api/v1/telemetry"),
        (EVENTS_PATH, HOST_TOKEN, Vec::new(), 400, "empty"),
        (
            EVENTS_PATH,
            HOST_TOKEN,
            format_events_xml(&[build_crash_event(-900.0)]).into(),
            400,
            "in the future",
        ),
        (&format!("{EVENTS_PATH}?collected_at=noon"), HOST_TOKEN, log.clone(), 400, "zone"),
    ] {
        let (status, response) = server.post_with_token(path, token, body);
        assert!(
            status == expected_status
                && response["error"].as_str().unwrap().contains(expected_error),
            "{expected_error}: {status} {response}"
        );
    }
    let mut stream = std::net::TcpStream::connect(&server.address).unwrap();
    write!(stream, "POST {EVENTS_PATH} HTTP/1.1\r\nAuthorization: Bearer {HOST_TOKEN}\r\nContent-Length: 40000000\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(stream).unwrap().starts_with("HTTP/1.1 413"));
    run_host_check(&env, "reporting").assert_state("unverified/no_history", "");
}

#[test]
fn gzipped_utf16_report_with_qualified_host_name_is_accepted() {
    let env = create_fleet_env("", "");
    let server = env.start_server();
    // Windows PowerShell writes UTF-16LE with a byte order mark.
    let text_with_bom = format!(
        "\u{feff}{:#}\r\n",
        String::from_utf8(build_modified_report("agent_id", json!("DEN-PC.lan"))).unwrap()
    );
    assert!(server.post_as_host(
        TELEMETRY_PATH,
        compress_gzip(&text_with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
    ));
}

#[test]
fn rate_limit_applies_per_host() {
    let env = create_fleet_env("", "");
    let server = env.start_server();
    let valid_report = build_crash_report().to_string();
    let mut statuses =
        (0..1000).map(|_| server.post_with_token(TELEMETRY_PATH, HOST_TOKEN, &valid_report).0);
    assert_eq!(statuses.find(|&status| status != 200), Some(429));
    assert_eq!(
        server
            .post_with_token(
                TELEMETRY_PATH,
                "offices-token",
                build_modified_report("agent_id", json!("office"))
            )
            .0,
        200
    );
}

#[test]
fn generated_token_sends_reports_that_survive_kill_and_import() {
    let env = TestEnv::new("");
    assert_eq!(env.start_server().post_with_token(TELEMETRY_PATH, HOST_TOKEN, "{}").0, 403);
    let instructions = env.run_expect_success("token den-pc --server http://nas:10463/");
    let config: Vec<_> = instructions.lines().skip(2).take(3).map(|line| &line[4..]).collect();
    let token = config[2].split('"').nth(3).unwrap();
    assert!(token.len() >= 32 && !env.run_expect_success("token den-pc").contains(token));
    assert!(
        instructions
            .contains(&format!(r#"-Server "http://nas:10463" -Name "den-pc" -Token "{token}""#))
    );
    env.write_config(&config.join("\n").replace("  hosts:", "  local: false\n  hosts:"));

    env.write_file(
        "web.yml",
        format!("basic_auth_users: {{me: '{}'}}", bcrypt::hash("pw", 4).unwrap()),
    );
    let address = reserve_closed_port().to_string();
    let mut server = ServerProcess::start(
        &env,
        &format!("--web.config.file @/web.yml --reports.listen-address {address}"),
    );
    let build_body = |hours| {
        build_telemetry(hours_ago(hours), &[build_crash_event(1.0).to_group(2)]).to_string()
    };
    assert_eq!(server.post_with_token(TELEMETRY_PATH, token, build_body(0.2)).0, 200);
    server.address = address;
    for path in ["/", "/metrics", "/api/v1/report", "/-/healthy"] {
        assert_eq!(server.get_status("GET", path, &[]), 404);
    }
    assert_eq!(server.post_with_token(TELEMETRY_PATH, token, build_body(0.1)).0, 200);
    drop(server);
    assert_eq!(env.run_check("reliability.events").assert_state("fail", "twice")["level"], 2);

    let export = env.run_expect_success("state export");
    assert!(!export.contains(token));
    env.write_file("export.json", export);
    env.run_shell("rm -r state");
    env.run_expect_success("state import @/export.json");
    env.run_check("reliability.events").assert_state("fail", "twice");
}

#[test]
fn host_token_equal_to_api_token_is_rejected() {
    let env = TestEnv::new("api_token: same\nreliability: {hosts: {pc: {token: same}}}");
    env.run_command("config check").assert_failure(64, "the token must be unique");
}

#[test]
#[ignore = "needs root"]
fn report_returns_503_when_store_is_full() {
    let env = env_with_mount_namespace(&format!(
        "reliability: {{local: false, hosts: {{den-pc: {{token: {HOST_TOKEN}}}}}}}"
    ));
    env.run_shell("mkdir state; mount -t tmpfs -o size=4m none state");
    let server = env.start_server();
    server.send_telemetry(&build_telemetry(hours_ago(0.2), &[]));
    server.wait_for_host_finding("events", "pass", 0, "");
    env.run_shell("cat /dev/zero >state/filler || true");
    let report = build_telemetry(hours_ago(0.1), &[build_crash_event(1.0).to_group(2)]);
    let (status, response) = server.post_with_token(TELEMETRY_PATH, HOST_TOKEN, report.to_string());
    assert_eq!(status, 503, "{response}");
    env.run_check("reliability.events").assert_state("pass", "");
    env.run_shell("rm state/filler");
    assert!(server.send_telemetry(&report));
    server.wait_for_host_finding("events", "fail", 0, "twice");
}

#[test]
fn page_truncates_large_fleet_and_has_host_pages() {
    let hosts: String =
        (0..100).map(|index| format!("    pc{index}: {{token: token-of-pc{index}}}\n")).collect();
    let env = TestEnv::new(&format!("reliability:\n  local: false\n  hosts:\n{hosts}"));
    let server = env.start_server();
    assert!(server.get_body("/").contains("200 less urgent findings"));
    let host_page = server.get_body("/?host=pc29");
    assert_eq!(host_page.matches("id=\"finding-").count(), 11);
    assert!(host_page.contains("Backups of pc29<"));
}
