//! `init`, `bundle`, completions and help.

use std::fs;

use serde_json::json;

use crate::support::{fakes::*, *};

#[test]
#[ignore = "needs root and Docker"]
fn init_reports_services_and_writes_valid_config_template() {
    let host = DockerTestHost::new();
    host.run_shell(&format!(
        "docker run -d --name sonarr -l stackproof.kind=sonarr -e SONARR__AUTH__APIKEY={TEST_SECRET} box
         docker run -d --name jellyfin -l stackproof.kind=jellyfin -p 8096:8096 box
         rm config.yml"
    ));

    let stdout = host.run_expect_success("init");
    assert!(
        stdout.starts_with("Found Jellyfin, Sonarr.") && stdout.lines().count() < 16,
        "{stdout}"
    );
    assert!(
        stdout.contains("Jellyfin needs its `api_key`") && !stdout.contains("Sonarr needs"),
        "{stdout}"
    );

    let template = fs::read_to_string(host.get_path("config.yml")).unwrap();
    assert!(
        !template.contains(TEST_SECRET)
            && !stdout.contains(TEST_SECRET)
            && template.contains("\n  - {path: \"/\", mount: \"/\", write_probes: false}")
    );
    host.run_expect_success("config check");
    let is_prose = |line: &&str| line.starts_with("# ") && line.ends_with('.');
    let lines = template
        .lines()
        .filter(|line| !is_prose(line))
        .map(|line| line.strip_prefix("# ").unwrap_or(line));
    host.write_file("config.yml", Vec::from_iter(lines).join("\n"));
    let secrets = [("JELLYFIN_API_KEY", TEST_SECRET), ("STACKPROOF_API_TOKEN", TEST_SECRET)];
    let check_output = CommandOutput::capture(host.build_command("config check").envs(secrets));
    assert!(check_output.stdout.contains("1 service"), "{}", check_output.stderr);
}

#[test]
#[ignore = "needs root and Docker"]
fn init_on_terminal_keeps_only_channel_that_accepts_test_message() {
    let host = DockerTestHost::new();
    host.run_shell("rm config.yml");
    let rejecting = MockHttpServer::with_status(403);
    let accepting = MockHttpServer::new(|_| {
        build_response(200, "", r#"{"id": "1", "event": "message", "topic": "topic"}"#)
    });
    let input = format!("topic\n{}/topic\n{}/topic\n", rejecting.url(), accepting.url());
    let output = host.run_on_terminal("init", &input);
    for expected in ["Invalid URL", "The channel was not saved", "The test message was sent"] {
        assert!(output.stdout.contains(expected), "{}", output.stdout);
    }
    host.run_expect_success("channels test");
    assert_eq!([rejecting.get_requests().len(), accepting.get_requests().len()], [1, 2]);
}

#[test]
fn init_with_existing_file_does_not_overwrite() {
    let env = TestEnv::new("# Mine");
    env.run_command("init").assert_failure(1, "already exists");
    assert!(env.run_shell("cat config.yml").contains("# Mine"));
}

#[test]
fn init_with_dangling_symlink_does_not_create_target() {
    let env = TestEnv::new("");
    env.run_shell("rm config.yml; ln -s elsewhere config.yml");
    env.run_command("init").assert_failure(1, "already exists");
    assert!(!env.get_path("elsewhere").exists());
}

#[test]
fn bundle_contains_report_config_version_and_log_without_secrets() {
    let media_server = start_fake_jellyfin("10.11.5");
    let mock_server = MockHttpServer::with_status(500);
    media_server.set_state("series", json!([["Lost", 8, 0]]));
    let url = mock_server.url().replace("://", "://me:marked_1@") + "/bot:marked_10/x?key=marked_2";
    let mut env = TestEnv::new("");
    let output_path =
        env.write_file("output", "at 93.184.216.34 in /home/marked_7/x: ").display().to_string();
    env.env_vars.push(("FROM_OUTSIDE", "marked_3".into()));
    env.write_file(
        "config.yml",
        format!(
            "# The old password was marked_4
docker: off
reliability: {{local: false, hosts: {{den-pc: {{token: marked_5_of_den}}}}}}
api_token: ${{FROM_OUTSIDE}}
services: {{jellyfin: {{{}}}}}
proofs:
  - {{id: blog, http: {{url: '{url}', headers: {{X-Key: marked_6}}, expect: {{body_matches: marked_11}}}}}}
  - {{id: job, command: [sh, -c, 'cat {output_path}; echo $0; exit 2', marked_8]}}
alerting: {{channels: [ntfy: {{url: '{}/marked_9'}}]}}
",
            media_server.format_service_entry(),
            mock_server.url()
        ),
    );
    let server = env.start_server();
    wait_until("the series", || server.get_body("/").contains("Lost has"));
    env.run_expect_success("bundle @/help.txt");
    let bundle = env.run_shell("cat help.txt");
    for expected_text in [
        env!("CARGO_PKG_VERSION"),
        "id: blog",
        "${FROM_OUTSIDE}",
        "serving on",
        "Lost has 8 episodes",
        "at [address]",
    ] {
        assert!(bundle.contains(expected_text), "{expected_text:?} not found in {bundle}");
    }
    assert!(!bundle.contains("marked_") && !bundle.contains("93.184"), "{bundle}");
    assert_eq!(env.run_shell("stat -c %a help.txt"), "600\n");
    env.run_command("bundle @/help.txt").assert_failure(1, "cannot write");

    env.run_shell("echo 'typo: 1' >>config.yml");
    let bundle = env.run_expect_success("bundle -");
    assert!(bundle.contains("Lost has 8 episodes") && !bundle.contains("marked_"), "{bundle}");
}

#[test]
fn bundle_omits_secrets_echoed_under_previous_config() {
    let proof =
        "proofs: [{id: job, command: [sh, -c, 'printf \"%s %s\" seen $0; exit 2', marked_1]}]";
    let mut env = TestEnv::new(&format!("api_token: ${{ONLY_IN_SERVE}}\n{proof}"));
    env.env_vars.push(("ONLY_IN_SERVE", "marked_2".into()));
    let server = env.start_server();
    wait_until("the proof", || server.read_log().contains("seen marked_1"));
    env.env_vars.retain(|(name, _)| *name != "ONLY_IN_SERVE");
    let assert_redacted_bundle_contains = |expected_text: &str| {
        let bundle = env.run_expect_success("bundle -");
        assert!(bundle.contains(expected_text) && !bundle.contains("marked_"), "{bundle}");
    };
    assert_redacted_bundle_contains("seen [redacted]");
    // `serve` reloads neither invalid YAML nor a configuration with an unresolvable secret.
    for invalid_config in ["proofs: [{", "api_token: ${NOWHERE}"] {
        env.write_config(invalid_config);
        assert_redacted_bundle_contains("[omitted");
    }
    env.write_config("");
    wait_until("the reload", || !server.get_body("/api/v1/report").contains("proofs.command"));
    assert_redacted_bundle_contains("check=\"proofs.command\"");
}

#[test]
fn bundle_with_invalid_config_succeeds_without_secrets() {
    for (invalid_config, expected_text) in [
        ("services: {sonarr: {api_kye: marked_1}}", "api_key"),
        ("api_token: marked_1\n  oops: [marked_2", "config.yml:4"),
        ("proofs: marked_1", "The configuration does not load"),
    ] {
        let env = TestEnv::new(invalid_config);
        env.run_expect_success("bundle @/help.txt");
        let bundle = env.run_shell("cat help.txt");
        assert!(
            bundle.contains(expected_text) && bundle.contains("`serve` is not running"),
            "{bundle}"
        );
        assert!(!bundle.contains("marked_"), "{bundle}");
    }
}

#[test]
fn alive_succeeds_only_while_serve_runs() {
    let env = TestEnv::new("");
    let server = env.start_server();
    env.run_expect_success("alive");
    server.stop();
    assert_eq!(env.run_command("alive").exit_code, 1);
}

#[test]
fn bash_completion_offers_commands_and_options() {
    let env = TestEnv::new("");
    env.write_file("complete", env.run_expect_success("completions bash"));
    let get_completion = |previous_words: &str, prefix: &str| {
        let assignments = format!(
            "COMP_WORDS=({previous_words} {prefix}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))"
        );
        env.run_shell(&format!(
            "bash -c '. ./complete; {assignments}; _stackproof stackproof {prefix} x; echo $COMPREPLY'"
        ))
    };
    assert_eq!(get_completion("stackproof", "doc"), "doctor\n");
    assert_eq!(get_completion("stackproof suppress add", "--rea"), "--reason\n");
}

#[test]
fn zsh_and_fish_completions_contain_commands() {
    let env = TestEnv::new("");
    for shell in ["zsh", "fish"] {
        assert!(
            env.run_expect_success(&format!("completions {shell}")).contains("doctor"),
            "{shell}"
        );
    }
}

#[test]
fn second_serve_fails_as_already_running() {
    let env = TestEnv::new("");
    let _server = env.start_server();
    env.run_command("serve --web.listen-address 127.0.0.1:0")
        .assert_failure(1, "`serve` is already running");
}

#[test]
fn non_ascii_api_token_is_rejected() {
    TestEnv::new("api_token: passéwort")
        .run_command("config check")
        .assert_failure(64, "must be ASCII");
}

#[test]
fn household_id_of_service_proof_is_rejected() {
    let proof = "{id: ping, service: blog, tcp: {address: 'localhost:1'}}";
    let env = TestEnv::new(&format!(
        "services: {{blog: {{}}}}\nproofs: [{proof}]\nhousehold: {{services: [ping]}}"
    ));
    env.run_command("config check").assert_failure(64, "list `blog` instead");
}

#[test]
fn unknown_household_id_warns_with_suggestion() {
    let base_config = "services: {jellyfin: {}}\nproofs: [{id: blog, command: ['true']}]";
    let check_household_ids = |ids: &str| {
        TestEnv::new(&format!("{base_config}\nhousehold: {{services: [{ids}]}}"))
            .run_check("config.household")
    };
    check_household_ids("jellyfin, blog").assert_state("pass", "Each id refers to");
    check_household_ids("jelyfin, blog")
        .assert_state("warn", "`jelyfin`; did you mean `jellyfin`?");
}

#[test]
fn container_dependent_names_without_docker_are_unverified() {
    let daemon = MockHttpServer::with_status(403);
    let env = TestEnv::new(&format!(
        "docker: tcp://{}\nplugins: [plugins]\nhousehold: {{services: [jellyfin]}}",
        daemon.address
    ));
    env.write_file(
        "plugins/acme.yml",
        "name: acme\nimages: acme/sync\nproofs: [{id: page, remedy: Restart it, http: {url: /}}]",
    );
    env.run_check("config.household").assert_state("unverified/permission", "refused the request");
    env.run_check("proofs.plugin").assert_state("unverified/permission", "refused the request");
}
