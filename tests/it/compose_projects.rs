//! A real Compose project, healthy and with each kind of fault.

use crate::support::*;

const COMPOSE_FILE: &str = r#"
services:
  sonarr:
    image: linuxserver/sonarr
    container_name: sonarr
    command: httpd -f -h /www -p 8989
    restart: unless-stopped
    environment: {PUID: 1000, PGID: 1000, DB_PASSWORD: "${DB_PASSWORD}"}
    ports: ["8989:8989"]
    volumes: ["./config:/config", "@/data:/data"]
    healthcheck: {test: "! cat /sick", interval: 200ms, retries: 1}
  gluetun:
    image: qmcgaw/gluetun
    command: sleep 9999
    labels: [stackproof.vpn=false]
    ports: ["8080:8080"]
  qbittorrent:
    image: linuxserver/qbittorrent
    command: httpd -f -h /www -p 8080
    network_mode: service:gluetun
    labels: [stackproof.vpn=false]
    environment: {PUID: 1000, PGID: 1000}
    volumes: ["@/data/downloads:/downloads"]
  blog:
    image: box
    ports: ["127.0.0.1:8000:80"]
    secrets: [key]
  migrate:
    image: box
    command: "true"
  debug:
    image: box
    profiles: [debug]
secrets:
  key: {file: ./key.txt}
"#;

/// Starts `COMPOSE_FILE` as the project `media`, and waits until it is healthy.
fn start_healthy_project() -> DockerTestHost {
    let host = DockerTestHost::new();
    host.run_shell(
        "mkdir -p media/config data/downloads data/tv; chown -R 1000:1000 media/config data
             cd media; umask 077; echo DB_PASSWORD=MARKED-env > .env; echo x > key.txt",
    );
    host.compose_up("media", COMPOSE_FILE);
    host.wait_for_container_field("sonarr", ".State.Health.Status", "healthy");
    host.wait_for_container_field("media-migrate-1", ".State.Status", "exited");
    host
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn healthy_project_without_config_is_discovered_and_passes() {
    let host = start_healthy_project();
    host.run_shell("rm config.yml");
    let mut doctor = host.build_command("doctor --json");
    let report =
        Report::parse(&CommandOutput::capture(doctor.env_remove("STACKPROOF_CONFIG")).stdout)
            .unwrap();
    let problems: Vec<_> = report
        .list_problems()
        .into_iter()
        // These two depend on the machine that runs the test.
        .filter(|problem| {
            !problem.contains("free_space") && !problem.contains("reliability.updates")
        })
        .collect();
    assert_eq!(problems, [""; 0], "{:#}", report.0);

    assert_eq!(
        report.find_by_key("services.health", "qbittorrent", "")["service"]["name"],
        "qBittorrent"
    );
    report.find_by_key("services.health", "sonarr", "").assert_state("pass", "health check passes");
    report.find_by_key("services.health", "migrate", "").assert_state("pass", "Finished");
    report
        .find_by_key("network.reachable", "qbittorrent", "")
        .assert_state("pass", "127.0.0.1:8080");
    report
        .find_by_key("storage.permissions", "sonarr", "/data")
        .assert_state("pass", "as 1000:1000");
    report
        .find_by_key("storage.root", "qbittorrent", "/downloads")
        .assert_state("pass", "read it back");
    report.find_by_key("services.version_skew", "", "").assert_state("pass", "agree on API");
    report.find_by_check("config.drift").assert_state("pass", "5 containers");
    report.find_by_check("config.manifest").assert_state("pass", "1 file");

    assert_eq!(host.run_shell("find data media -name '.stackproof*'"), "");
    assert_eq!(
        host.run_shell(
            "docker exec sonarr ps -o comm | grep -cx 'sleep\\|dd\\|stat\\|find' || true"
        ),
        "0\n"
    );
    assert!(!host.run_shell("docker diff sonarr").contains("stackproof"));
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn each_service_fault_is_one_problem_with_remedy() {
    let host = start_healthy_project();
    let assert_single_problem = |problem: &str| {
        let report = host.run_doctor("");
        assert_eq!(report.list_problems(), [problem], "{:#}", report.0);
        assert!(!report.0.to_string().contains("MARKED"), "{:#}", report.0);
        report
    };

    host.write_file("media/config/config.xml", "<Config><ApiKey>MARKED-key</ApiKey></Config>");
    host.run_shell("docker exec sonarr sh -c 'echo locked MARKED-key MARKED-env > /sick'");
    host.wait_for_container_field("sonarr", ".State.Health.Status", "unhealthy");
    let report = assert_single_problem("fail services.health sonarr");
    report
        .find_by_key("services.health", "sonarr", "")
        .assert_state("fail", "locked [redacted] [redacted]")
        .assert_state("fail", "`docker restart sonarr`");
    host.run_shell("docker exec sonarr rm /sick /config/config.xml");
    host.wait_for_container_field("sonarr", ".State.Health.Status", "healthy");

    host.run_shell("chown 0 data");
    let report = assert_single_problem("fail storage.permissions sonarr /data");
    let cause = report.find_by_key("storage.permissions", "sonarr", "/data");
    cause.assert_state("fail", &host.expand_paths("sudo chown 1000:1000 @/data"));
    report
        .find_by_key("storage.root", "sonarr", "/data")
        .assert_state("unverified/permission", "Permission denied")
        .assert_caused_by(&cause);
    host.run_shell("chown 1000 data; chmod 644 media/.env");
    assert_single_problem(&host.expand_paths("warn config.permissions @/media/.env"));
    host.run_shell("chmod 600 media/.env; chmod 644 media/key.txt");
    assert_single_problem(&host.expand_paths("warn config.permissions @/media/key.txt"));
    host.run_shell("chmod 600 media/key.txt; docker commit media-blog-1 linuxserver/sonarr");

    let report = assert_single_problem("warn services.version_skew sonarr");
    let remedy = report.find_by_key("services.version_skew", "sonarr", "")["remedy"]
        .as_str()
        .unwrap()
        .to_owned();
    host.run_shell(remedy.split('`').nth(1).unwrap());
    host.wait_for_container_field("sonarr", ".State.Health.Status", "healthy");

    host.run_shell("kill -9 $(docker inspect -f '{{.State.Pid}}' media-blog-1)");
    host.wait_for_container_field("media-blog-1", ".State.Status", "exited");
    let report = assert_single_problem("fail services.health blog");
    let cause = report.find_by_key("services.health", "blog", "");
    cause
        .assert_state("fail", "exited unexpectedly, with status 137")
        .assert_state("fail", "`docker start media-blog-1`");
    report
        .find_by_key("network.reachable", "blog", "")
        .assert_state("unverified/unavailable", "exited")
        .assert_caused_by(&cause);

    let _other_listener = MockHttpServer::bind("127.0.0.1:8000".parse().unwrap(), |_| None);
    host.run_shell("! docker start media-blog-1");
    let report = assert_single_problem("fail network.port_conflict blog");
    let cause = report.find_by_key("network.port_conflict", "blog", "");
    cause.assert_state("fail", &format!("(process {})", std::process::id()));
    report
        .find_by_key("services.health", "blog", "")
        .assert_state("fail", "could not be started")
        .assert_caused_by(&cause);
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn compose_file_edits_are_reported_as_drift_or_invalid_manifest() {
    let host = start_healthy_project();
    let check_compose_file = |compose: &str| {
        host.write_file("media/compose.yml", host.expand_paths(compose));
        host.run_doctor("--only config")
    };
    assert_eq!(
        check_compose_file(&format!("# Only a comment\n{COMPOSE_FILE}")).list_problems(),
        [""; 0]
    );

    let edited_stack = COMPOSE_FILE
        .replace("8989:8989", "8990:8989")
        .replace("sleep 9999", "sleep 1h")
        .replace("secrets: [key]", "secrets: [key]\n    mem_limit: 1g")
        .replace("  migrate:", "  backup:");
    let report = check_compose_file(&edited_stack);
    let drift = report.find_by_check("config.drift");
    drift
        .assert_state(
            "warn",
            "Changed in the Compose files: blog, gluetun (command), sonarr (ports)",
        )
        .assert_state("warn", "missing a container: backup")
        .assert_state("warn", "no longer in the Compose files: migrate");
    host.run_shell(drift["remedy"].as_str().unwrap().split('`').nth(1).unwrap());
    host.run_check("config.drift").assert_state("pass", "No drift from the Compose files");

    let stack_with_limit =
        edited_stack.replace("network_mode:", "mem_limit: 1g\n    network_mode:");
    check_compose_file(&stack_with_limit)
        .find_by_check("config.drift")
        .assert_state("warn", "Changed in the Compose files: qbittorrent");
    check_compose_file(&edited_stack.replace("  backup:", "  backup:\n    scale: 2"))
        .find_by_check("config.drift")
        .assert_state("warn", "missing a container: backup");
    assert_eq!(check_compose_file(&edited_stack).list_problems(), [""; 0]);

    host.run_shell("echo DB_PASSWORD=MARKED-new > media/.env");
    assert!(
        !host
            .run_check("config.drift")
            .assert_state("warn", "sonarr (environment)")
            .to_string()
            .contains("MARKED")
    );
    host.run_shell(": > media/.env");
    host.run_check("config.drift").assert_state("unverified/not_configured", ".env");

    let report = check_compose_file(&edited_stack.replace("restart:", "restrat:"));
    let cause = report.find_by_check("config.manifest");
    cause.assert_state("fail", "restrat");
    report
        .find_by_check("config.drift")
        .assert_state("unverified/unavailable", "does not accept")
        .assert_caused_by(&cause);
    host.run_shell("echo 'TOKEN=\"MARKED-unclosed' > media/.env");
    assert!(
        !check_compose_file(&edited_stack)
            .find_by_check("config.manifest")
            .assert_state("fail", "Compose rejects")
            .to_string()
            .contains("MARKED")
    );

    host.run_shell("rm media/compose.yml");
    host.run_check("config.manifest").assert_state("fail", "compose.yml is missing");
    host.run_expect_success("forget --check config.manifest");
    host.run_check("config.manifest").assert_state("unverified/unavailable", "Could not read");
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn world_readable_env_file_warns() {
    let host = DockerTestHost::new();
    host.run_shell("mkdir app; echo API_TOKEN=x > app/app.env; chmod 644 app/app.env");
    host.compose_up("app", "services: {web: {image: box, env_file: [{path: ./app.env}]}}");
    let check_permissions = || host.run_doctor("--only config.permissions").find_by_subject("app");
    check_permissions().assert_state("warn", &host.expand_paths("chmod o= @/app/app.env"));
    host.run_shell("chmod o= app/app.env");
    check_permissions().assert_state("pass", "1 env_file,");
    host.write_file(
        "app/compose.yml",
        "services: {web: {image: box, env_file: '${HOME}/app.env'}}",
    );
    check_permissions().assert_state("unverified/unavailable", "has a variable");
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn included_compose_file_is_checked_with_its_project() {
    let host = DockerTestHost::new();
    let included_file = "services: {web: {image: box, env_file: web.env}}";
    host.write_file("app/parts/web.yml", included_file);
    host.run_shell("cd app/parts; echo API_TOKEN=x > web.env; chmod 644 web.env");
    host.compose_up("app", "include: [parts/web.yml]");
    assert_eq!(host.run_doctor("--only config").list_problems(), ["warn config.permissions app"]);
    host.write_file("app/parts/web.yml", included_file.replace("box,", "box, mem_limit: 1g,"));
    host.run_check("config.drift").assert_state("warn", "Changed in the Compose files: web");
    host.write_file("app/parts/web.yml", "include: [../parts/web.yml]");
    host.run_doctor("--only config")
        .find_by_check("config.manifest")
        .assert_state("fail", "Compose rejects");
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn client_of_restarted_or_recreated_gateway_fails_health() {
    let host = start_healthy_project();
    for command in ["restart gluetun --no-deps", "up -d --force-recreate --no-deps gluetun"] {
        host.run_shell(&format!("cd media; docker compose {command}"));
        let report = host.run_doctor("--only services --only network");
        assert_eq!(report.list_problems(), ["fail services.health qbittorrent"], "{:#}", report.0);
        let cause = report.find_by_key("services.health", "qbittorrent", "");
        cause.assert_state("fail", "has no network");
        host.run_shell(cause["remedy"].as_str().unwrap().split('`').nth(1).unwrap());
        assert_eq!(host.run_doctor("--only services --only network").list_problems(), [""; 0]);
    }
}

#[test]
#[ignore = "needs root, Docker and docker-compose"]
fn drift_is_detected_with_standalone_compose() {
    let mut host = DockerTestHost::new();
    host.test_env.env_vars.push(("DOCKER_CONFIG", "@/none".into()));
    let compose = "version: '3'\nservices: {web: {image: box, environment: {A: '1'}}}";
    host.write_file("old/docker-compose.yml", compose);
    host.run_shell("cd old; docker-compose up -d");
    host.run_check("config.drift").assert_state("pass", "1 container");
    host.write_file("old/docker-compose.yml", compose.replace("'1'}", "'2'}}, new: {image: box"));
    host.run_check("config.drift")
        .assert_state("warn", "Changed in the Compose files: web")
        .assert_state("warn", "missing a container: new");
}

#[test]
#[ignore = "needs root, Docker and both versions of Compose"]
fn drift_after_edit_with_other_compose_version_is_unverified() {
    let host = DockerTestHost::new();
    let compose = "version: '2'\nservices: {web: {image: box}}";
    host.write_file("old/docker-compose.yml", compose);
    host.run_shell("cd old; docker-compose up -d");
    host.run_check("config.drift").assert_state("pass", "1 container");
    host.write_file("old/docker-compose.yml", compose.replace("box", "box, mem_limit: 1g"));
    host.run_check("config.drift")
        .assert_state("unverified/unavailable", "another version of Compose created web");
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn stopped_stack_is_skipped_and_overall_unknown() {
    let host = start_healthy_project();
    host.write_docker_config(
        "proofs: [{id: page, service: blog, http: {url: 'http://127.0.0.1:8000'}}]",
    );
    assert_eq!(host.run_doctor("").0["overall"], "healthy");
    for (command, expected_text) in [("stop", "was stopped"), ("down", "was removed")] {
        host.run_shell(&format!("cd media; docker compose {command}"));
        let report = host.run_doctor("");
        assert_eq!(report.list_problems(), [""; 0]);
        assert_eq!(report.0["overall"], "unknown");
        for check in ["services.health", "services.crash_loop", "network.reachable"] {
            report.find_by_key(check, "sonarr", "").assert_state("skipped/stopped", expected_text);
        }
        report
            .find_by_key("storage.root", "sonarr", "/data")
            .assert_state("skipped/stopped", expected_text);
        report.find_by_subject("page").assert_state("skipped/stopped", expected_text);
        assert!(command == "down" || report.find_by_check("config.manifest").state() == "pass");
    }
    host.write_docker_config("services: {sonarr: {always_on: true}}");
    assert_eq!(host.run_doctor("").list_problems(), ["fail services.health sonarr"]);
    host.run_expect_success("forget --service blog");
    assert!(!host.run_doctor("").0.to_string().contains("\"blog\""));
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn daemon_outage_sends_one_alert_then_reports_unrestarted_services() {
    let mut host = start_healthy_project();
    let webhook = MockHttpServer::with_status(200);
    host.write_docker_config(&format!(
        "interval: 300ms\nalerting: {{interval: 200ms, group_wait: 0s, channels: [{{webhook: {{url: '{}'}}}}]}}",
        webhook.url()
    ));
    let server = host.start_server();
    assert_eq!(host.run_doctor("").list_problems(), [""; 0]);
    host.stop_daemon();
    server.wait_for_finding("environment.daemon", "fail", 2);
    let report = host.run_doctor("");
    assert_eq!(report.list_problems(), ["fail environment.daemon"], "{:#}", report.0);
    report
        .find_by_key("services.health", "sonarr", "")
        .assert_state("unverified/unavailable", "cannot be reached")
        .assert_caused_by(&report.find_by_check("environment.daemon"));
    report
        .find_by_check("services.stack")
        .assert_state("unverified/unavailable", "cannot be reached");
    report.find_by_check("storage.free_space").assert_state("pass", "free of");
    let alerts = parse_json_body(&webhook.wait_for_request(0))["alerts"].clone();
    assert_eq!(alerts.as_array().unwrap().len(), 1);
    assert_eq!(alerts[0]["labels"]["check"], "environment.daemon");
    drop(server);
    assert_eq!(host.run_doctor("").list_problems(), ["fail environment.daemon"]);
    assert_eq!(webhook.get_requests().len(), 1);
    let text = CommandOutput::capture(&mut host.build_command("doctor")).stdout;
    assert!(text.contains("more like these") && text.lines().count() < 70, "{text}");

    host.start_daemon();
    host.wait_for_container_field("sonarr", ".State.Health.Status", "healthy");
    let report = host.run_doctor("--only services.health");
    report.find_by_key("services.health", "sonarr", "").assert_state("pass", "Running");
    report.find_by_key("services.health", "migrate", "").assert_state("pass", "Finished");
    report
        .find_by_key("services.health", "blog", "")
        .assert_state("fail", "did not start again")
        .assert_state("fail", "restart: unless-stopped");
}

#[test]
#[ignore = "needs root, Docker and Compose"]
fn service_ids_are_unique_and_stable_across_replicas_and_projects() {
    let host = DockerTestHost::new();
    let list_service_ids = || {
        host.run_doctor("--only services.health")
            .findings()
            .map(|finding| finding["service"]["id"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    host.compose_up("one", "services: {web: {image: box, scale: 2}, db: {image: box}}");
    host.compose_up("two", "services: {db: {image: box}}");
    assert_eq!(list_service_ids(), ["one-db", "two-db", "web", "web-2"]);
    host.compose_up("three", "services: {web: {image: box}}");
    host.run_shell("cd one; docker compose up -d --force-recreate; docker compose run -d db");
    assert_eq!(list_service_ids(), ["one-db", "three-web", "two-db", "web", "web-2"]);
}
