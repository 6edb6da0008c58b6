//! Service discovery: labels, events, socket proxies, daemon versions, and running in a container.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use serde_json::json;

use crate::support::*;

/// Returns the id and name of each discovered service, sorted.
fn list_services(env: &TestEnv) -> Vec<String> {
    let format_service = |finding: Finding| {
        format!(
            "{} {}",
            finding["service"]["id"].as_str().unwrap(),
            finding["service"]["name"].as_str().unwrap()
        )
    };
    let mut services: Vec<_> =
        env.run_doctor("--only services.health").findings().map(format_service).collect();
    services.sort();
    services
}

#[test]
#[ignore = "needs root and Docker"]
fn discovery_applies_config_over_labels_and_limits_image_labels() {
    let host = DockerTestHost::new();
    let image_labels = "stackproof.id=sonarr stackproof.enable=false stackproof.name=Sly com.docker.compose.config-hash=1 \
                  com.docker.compose.project=p com.docker.compose.service=s com.docker.compose.project.working_dir=/ \
                  com.docker.compose.project.config_files=/etc/shadow";
    host.run_shell(&format!("docker run -d --name aa -l stackproof.id=tv -l stackproof.kind=sonarr -l stackproof.port=80 -p 8001:80 -p 8000:81 box
                      docker run -d --name hidden -l stackproof.enable=false box
                      docker run -d --name plain box; docker run -d --name unwanted box; docker run -d --rm --name brief box
                      docker commit -c 'LABEL {image_labels}' plain sly; docker run -d --name sly sly"));
    host.write_docker_config(
        "services: {blog: {container: plain, name: The blog}, unwanted: {ignore: true}}",
    );
    assert_eq!(list_services(&host), ["blog The blog", "sly Sly", "tv Sonarr"]);
    host.run_check("network.reachable").assert_state("pass", "127.0.0.1:8001");
    assert_eq!(host.run_doctor("--only config.manifest").findings().count(), 0);

    // Nothing marks these containers as long-running, so they are dropped from the report.
    host.run_shell("docker rm -f sly; docker stop plain");
    host.write_docker_config("services: {typo: {container: sonar}}");
    assert_eq!(list_services(&host), ["tv Sonarr", "typo typo", "unwanted unwanted"]);
    host.run_doctor("--service typo")
        .find_by_check("services.health")
        .assert_state("fail", "no container of that name");
}

#[test]
#[ignore = "needs root and Docker"]
fn docker_event_reruns_only_affected_checks() {
    let host = DockerTestHost::new();
    host.write_docker_config("interval: 1h");
    let server = host.start_server();
    server.wait_for_finding("services.discovery", "pass", 0);
    let expected_checked_at =
        server.wait_for_finding("storage.root", "pass", 0)["checked_at"].clone();
    let assert_health_after = |command: &str, state: &str, expected_text: &str| {
        host.run_shell(command);
        let is_match = |finding: &Finding| {
            finding["check"] == "services.health"
                && finding.state() == state
                && finding["observed"].to_string().contains(expected_text)
        };
        wait_until(command, || server.get_report().findings().any(|finding| is_match(&finding)));
    };
    let run_command = "docker run -d --rm --name blog -p 8000:80 box";
    assert_health_after(run_command, "pass", "Running");
    assert_health_after("docker pause blog", "warn", "paused");
    assert_health_after("docker unpause blog", "pass", "Running");
    assert_health_after("docker stop blog", "warn", "removed");
    assert_health_after(run_command, "pass", "Running");
    assert_health_after(
        "kill -9 $(docker inspect -f '{{.State.Pid}}' blog)",
        "fail",
        "exited unexpectedly",
    );
    assert_eq!(
        server.get_report().find_by_check("storage.root")["checked_at"],
        expected_checked_at
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn socket_proxy_without_exec_affects_only_checks_that_need_exec() {
    let host = DockerTestHost::new();
    host.run_shell("mkdir config; docker run -d --name sonarr -e PUID=0 -v $PWD/config:/config linuxserver/sonarr");
    for (denies_exec, state, expected_text) in
        [(true, "skipped/permission", "Allow exec"), (false, "unverified/unavailable", "no output")]
    {
        let proxy = MockHttpServer::new(move |request| match request.split(' ').nth(1).unwrap() {
            path if path.contains("/exec") && denies_exec => {
                build_response(403, "", "<html>Forbidden</html>")
            }
            path if path.ends_with("/start") => {
                Some(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n".into())
            }
            _ => {
                let mut daemon = UnixStream::connect("/run/docker.sock").unwrap();
                let mut response = Vec::new();
                daemon
                    .write_all(request.replacen("\r\n", "\r\nConnection: close\r\n", 1).as_bytes())
                    .unwrap();
                daemon.read_to_end(&mut response).ok().map(|_| response)
            }
        });
        host.write_config(&format!("docker: tcp://{}", proxy.address));
        let report = host.run_doctor("--service sonarr");
        report.find_by_check("storage.root").assert_state(state, expected_text);
        report.find_by_check("services.health").assert_state("pass", "Running");
        report.find_by_check("services.version_skew").assert_state("pass", "runs the current");
    }
}

/// Starts a daemon that supports only API versions `min_version..=max_version`, with one container
/// in Podman's format.
fn start_fake_daemon(min_version: f64, max_version: f64) -> MockHttpServer {
    MockHttpServer::new(move |request| {
        let path = request.split(' ').nth(1).unwrap();
        let (version, path) = match path.strip_prefix("/v1").and_then(|rest| rest.split_once('/')) {
            Some((minor, path)) => (format!("1{minor}").parse().unwrap(), path),
            None => (max_version, &path[1..]),
        };
        let body = match path.split('?').next().unwrap() {
            _ if !(min_version..=max_version).contains(&version) => {
                return build_response(
                    400,
                    "",
                    r#"{"message": "client version is not supported"}"#,
                );
            }
            "version" => {
                json!({"Version": "5.0", "ApiVersion": max_version.to_string(), "MinAPIVersion": min_version.to_string()})
            }
            "containers/json" => {
                json!([{"Id": "ab", "Names": ["/sonarr"], "State": "running"}, {"Id": "cd", "State": "initialized"}])
            }
            "containers/sonarr/json" => json!({
                "Id": "ab", "Name": "sonarr", "Image": "ef", "Config": {"Image": "localhost/sonarr"},
                "State": {"Status": "running", "Running": true, "Health": {"Status": "", "FailingStreak": 0, "Log": null}},
            }),
            "images/json" => json!([]),
            _ => return build_response(404, "", r#"{"message": "no such thing"}"#),
        };
        build_response(200, "Content-Type: application/json\r\n", body.to_string())
    })
}

/// Returns an environment whose `DOCKER_HOST` is `daemon`.
fn env_with_docker_host(daemon: &MockHttpServer) -> TestEnv {
    let mut env = TestEnv::new("docker: auto");
    env.env_vars.push(("DOCKER_HOST", format!("tcp://{}", daemon.address)));
    env
}

#[test]
fn discovery_supports_old_and_new_api_versions_and_podman_format() {
    for daemon in [start_fake_daemon(1.44, 1.52), start_fake_daemon(1.12, 1.41)] {
        let env = env_with_docker_host(&daemon);
        assert_eq!(
            env.run_check("services.health").assert_state("pass", "Running")["service"]["name"],
            "Sonarr"
        );
    }
}

#[test]
fn known_services_are_unverified_when_daemon_returns_403() {
    for daemon in [start_fake_daemon(1.44, 1.52), start_fake_daemon(1.12, 1.41)] {
        let env = env_with_docker_host(&daemon);
        env.run_check("services.health").assert_state("pass", "Running");

        daemon.set_status(403);
        let report =
            env.run_doctor("--only services.health,services.discovery,services.crash_loop");
        for check in ["services.health", "services.discovery", "services.crash_loop"] {
            report
                .find_by_check(check)
                .assert_state("unverified/permission", "refused the request");
        }
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn host_checks_in_container_never_use_container_state() {
    let host = DockerTestHost::new();
    host.run_shell("mkdir config; chown 911 config; docker run -d --name sonarr -p 8989:8989 -v $PWD/config:/config linuxserver/sonarr httpd -f -p 8989");
    let run_in_container = |options: &str| {
        let library_mounts = "-v /lib:/lib:ro -v /lib64:/lib64:ro";
        let output = host.run_shell(&format!(
            "docker run --rm {options} {library_mounts} -v /run/docker.sock:/var/run/docker.sock -v {PROGRAM_PATH}:/stackproof:ro box \
             /stackproof doctor --json --state-dir /state || true"
        ));
        Report::parse(&output).unwrap()
    };
    let report = run_in_container("");
    report.find_by_key("services.health", "sonarr", "").assert_state("pass", "Running");
    report
        .find_by_key("storage.permissions", "sonarr", "/config")
        .assert_state("pass", "as 911:911");
    report
        .find_by_key("storage.free_space", "", "/")
        .assert_state("unverified/out_of_sight", "/:/host");
    for check in
        ["network.reachable", "network.binding", "environment.docker", "environment.compose"]
    {
        report
            .find_by_check(check)
            .assert_state("unverified/out_of_sight", "stackproof cannot access");
    }
    report
        .find_by_check("environment.compose")
        .assert_state("unverified/out_of_sight", "/:/host:ro");
    report
        .find_by_check("environment.platform")
        .assert_state("pass", host.run_shell("docker info -f '{{.OperatingSystem}}'").trim());
    run_in_container("--network host")
        .find_by_check("network.reachable")
        .assert_state("pass", "127.0.0.1:8989");
    host.run_shell(
        "docker run -d --name jellyfin --network host jellyfin/jellyfin httpd -f -p 8096",
    );
    run_in_container("")
        .find_by_key("network.port_conflict", "jellyfin", "")
        .assert_state("skipped/out_of_sight", "stackproof cannot access");
}
