//! Each installation method: the crate, the Debian package, the image and the Compose examples.

use std::{fs, path::Path, process::Command};

use crate::support::*;

const PROJECT_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");

/// Starts a host with one container to discover. The binary is stripped, because debug information
/// is slow to package.
fn start_host_with_container() -> DockerTestHost {
    let host = DockerTestHost::new();
    host.run_shell(&format!(
        "strip -o stackproof {PROGRAM_PATH}
         mkdir -p data/torrents data/media; chown -R 1000:1000 data
         docker run -d --name blog -p 8000:80 -u 1000:1000 -v $PWD/data:/data box"
    ));
    host.append_journal(2.0, &[(1, "kernel", 3, "I/O error, dev sda, sector 8 op 0x0:(READ)")]);
    host
}

/// Waits for `serve` on the default port to be ready, and returns its report.
fn wait_for_report() -> Report {
    let send_get =
        |path| build_http_client().get(format!("http://127.0.0.1:10462{path}")).call().ok();
    wait_until("readiness", || {
        send_get("/-/ready").is_some_and(|response| response.status() == 200)
    });
    let read_body = |path| send_get(path).unwrap().body_mut().read_to_string().unwrap();
    assert!(read_body("/api/v1/rules").contains("StackproofHeartbeat"));
    Report::parse(&read_body("/api/v1/report")).unwrap()
}

#[test]
fn crate_package_contains_every_included_file() {
    let mut cargo = Command::new(env!("CARGO"));
    let arguments = ["package", "--list", "--allow-dirty", "--locked"];
    let output = CommandOutput::capture(cargo.args(arguments).current_dir(PROJECT_DIRECTORY));
    assert_eq!(output.exit_code, 0, "{}", output.stderr);
    let canonicalize = |file| Path::new(PROJECT_DIRECTORY).join(file).canonicalize().ok();
    let files: Vec<_> = output.stdout.lines().filter_map(canonicalize).collect();
    assert!(files.contains(&canonicalize("src/main.rs").unwrap()));

    let include_pattern = regex::Regex::new(r#"include_(?:str|bytes)!\(\s*"([^"]+)""#).unwrap();
    for source in
        files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
    {
        for captures in include_pattern.captures_iter(&fs::read_to_string(source).unwrap()) {
            let file = source.with_file_name(&captures[1]).canonicalize().unwrap();
            assert!(files.contains(&file), "add {} to `include` in Cargo.toml", file.display());
        }
    }
}

#[test]
#[ignore = "needs root, Docker, dpkg and systemd"]
fn debian_package_installs_runs_checks_upgrades_and_purges() {
    let host = start_host_with_container();
    let container = SystemdContainer::boot(&host);
    host.run_shell(&format!(
        "DPKG_DEB_COMPRESSOR_LEVEL=1 {PROJECT_DIRECTORY}/packaging/deb stackproof root"
    ));
    let install_command = "dpkg -i /stackproof_*.deb";
    container.run_script(install_command);
    wait_for_report().find_by_key("services.health", "blog", "").assert_state("pass", "");
    assert_eq!(container.run_script("systemd-analyze verify --man=no stackproof.service 2>&1"), "");
    container.run_script("systemd-analyze security --threshold=45 stackproof.service");
    let process_status = container
        .run_script(&format!("cat /proc/{}/status", container.get_unit_property("MainPID")));
    assert!(
        process_status.contains("NoNewPrivs:\t1") && process_status.contains("Seccomp:\t2"),
        "{process_status}"
    );

    let config = "
api_token: '${TOKEN}'
storage: [{path: @/data, user: '1000:1000', warn_below: 0, links: [{from: @/data/torrents, to: @/data/media}]}]
proofs: [{id: self, icmp: {host: 127.0.0.1, count: 1}}]";
    container.run_script("stackproof init; rm /etc/stackproof/config.yml");
    host.write_file("root/etc/stackproof/config.yml", host.expand_paths(config));
    container.run_script("echo TOKEN=0123456789abcdef0123456789abcdef >>/etc/default/stackproof");
    let previous_pid = container.get_unit_property("MainPID");
    container.run_script(install_command);
    assert_ne!(container.get_unit_property("MainPID"), previous_pid);
    wait_for_report();
    container.run_script("systemctl reload stackproof");
    // The service runs these checks, because it holds the store lock.
    let report = Report::parse(&container.run_script("stackproof doctor --json || true")).unwrap();
    let data_path = host.expand_paths("@/data");
    report.find_by_key("storage.root", "", &data_path).assert_state("pass", "read it back");
    report.find_by_key("storage.permissions", "", &data_path).assert_state("pass", "1000");
    report.find_by_check("storage.hardlink").assert_state("pass", "link");
    report.find_by_key("storage.permissions", "blog", "/data").assert_state("pass", "as 1000:1000");
    report.find_by_key("network.reachable", "blog", "").assert_state("pass", "127.0.0.1:8000");
    report.find_by_check("environment.docker").assert_state("pass", "Docker version");
    report.find_by_check("proofs.icmp").assert_state("pass", "");
    assert_eq!(report.find_events_finding()["details"]["records"], 1);

    // The unit has its own mount namespace, to which the machine's unmounts must propagate.
    let report =
        container.run_script("umount @/data; stackproof doctor --json --only storage.root || true");
    Report::parse(&report)
        .unwrap()
        .find_by_key("storage.root", "", &data_path)
        .assert_state("fail", "was last seen on");

    container.run_script("dpkg -r stackproof");
    assert_eq!(container.get_unit_property("ActiveState"), "inactive");
    container.run_script(install_command);
    wait_for_report();
    container.run_script(&format!("systemctl disable --now stackproof; {install_command}"));
    assert_eq!(container.get_unit_property("ActiveState"), "inactive");
    assert_eq!(container.run_script("find /etc/systemd/system -name 'stackproof*'"), "");

    container.run_script("systemctl enable --now stackproof; dpkg -P stackproof");
    assert_eq!(
        host.run_shell("cd upper; find etc usr var ! -type c -path '*stackproof*'"),
        "etc/stackproof\netc/stackproof/config.yml\n"
    );
}

#[test]
#[ignore = "needs root, Docker, Compose and journalctl"]
fn real_compose_image_becomes_healthy_and_discovers_containers() {
    let host = start_host_with_container();
    host.write_file("named.yml", "proofs: [{id: named, tcp: {address: 'localhost:10462'}}]");
    host.build_stackproof_image();
    host.run_shell("docker run -d --name bridged --health-interval 200ms -v $PWD/named.yml:/etc/stackproof/config.yml stackproof");
    host.wait_for_container_field("bridged", ".State.Health.Status", "healthy");
    host.run_shell("docker exec bridged stackproof doctor --only proofs; docker rm -f bridged");
    let alive_arguments = ["run", "--rm", "stackproof", "alive"];
    CommandOutput::capture(Command::new("docker").args(alive_arguments))
        .assert_failure(1, "no `serve` holds");

    host.run_shell(&format!(
        "mount --bind journal /var/log/journal
         docker compose -f {PROJECT_DIRECTORY}/examples/compose/alone.yml up -d --no-build"
    ));
    let report = wait_for_report();
    report.find_by_key("services.health", "blog", "").assert_state("pass", "");
    report.find_by_key("network.reachable", "blog", "").assert_state("pass", "127.0.0.1:8000");
    report.find_by_key("storage.permissions", "blog", "/data").assert_state("pass", "as 1000:1000");
    report.find_by_check("environment.docker").assert_state("pass", "Docker version");
    report.find_by_key("storage.free_space", "", "/");
}

#[test]
#[ignore = "needs Compose, promtool and amtool"]
fn real_compose_full_example_has_valid_config_files() {
    let env = TestEnv::new("");
    let compose_command =
        format!("docker compose -f {PROJECT_DIRECTORY}/examples/compose/compose.yml config");
    CommandOutput::capture(Command::new("sh").args(["-c", &compose_command]))
        .assert_failure(1, "choose a password");
    let project: serde_json::Value = serde_json::from_str(
        &env.run_shell(&format!("GRAFANA_PASSWORD=x {compose_command} --format json")),
    )
    .unwrap();

    // Copy each bind mount to its container path, because the files refer to each other by path.
    for service in ["prometheus", "alertmanager", "grafana"] {
        let volumes = project["services"][service]["volumes"].as_array().unwrap();
        for volume in volumes.iter().filter(|volume| volume["type"] == "bind") {
            let source = volume["source"].as_str().unwrap();
            let target = volume["target"].as_str().unwrap();
            env.run_shell(&format!("mkdir -p $(dirname .{target}); cp -r {source} .{target}"));
        }
    }
    let get_config_path = |service: &str| {
        let option = project["services"][service]["command"][0].as_str().unwrap();
        option.replace("--config.file=", ".")
    };
    let output = env.run_shell(&format!("promtool check config {}", get_config_path("prometheus")));
    assert!(output.contains("1 rule files found"), "{output}");
    env.run_shell(&format!("amtool check-config {}", get_config_path("alertmanager")));
    let grafana_environment = &project["services"]["grafana"]["environment"];
    let dashboard_path =
        grafana_environment["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].as_str().unwrap();
    env.run_shell(&format!(
        "ls .{dashboard_path} etc/grafana/provisioning/datasources/prometheus.yml"
    ));
    env.run_expect_success(&format!(
        "config check --config {PROJECT_DIRECTORY}/examples/compose/stackproof/config.yml"
    ));
}

#[test]
#[ignore = "needs actionlint"]
fn real_actionlint_accepts_release_workflow() {
    TestEnv::new("")
        .run_shell(&format!("actionlint {PROJECT_DIRECTORY}/.github/workflows/release.yml >&2"));
}

#[test]
fn release_tag_must_match_crate_version() {
    let check_tag = |tag: &str| {
        CommandOutput::capture(
            Command::new(format!("{PROJECT_DIRECTORY}/packaging/release")).args(["check-tag", tag]),
        )
    };
    assert_eq!(check_tag(concat!("v", env!("CARGO_PKG_VERSION"))).exit_code, 0);
    check_tag("v0.0.1").assert_failure(1, "Cargo.toml has version");
}

#[test]
#[ignore = "needs Compose"]
fn real_compose_and_xml_parser_accept_templates_with_documented_mounts() {
    let env = TestEnv::new("");
    for name in ["nas/synology", "nas/truenas", "compose/alone", "compose/socket-proxy"] {
        let project = env.run_shell(&format!(
            "docker compose -f {PROJECT_DIRECTORY}/examples/{name}.yml config"
        ));
        for expected in ["target: /host", "target: /var/lib/stackproof", "network_mode: host"] {
            assert!(project.contains(expected), "{name} lacks {expected}");
        }
    }
    let script = "import sys, xml.etree.ElementTree as tree; print(*(entry.get('Target') for entry in tree.parse(sys.argv[1]).iter('Config')))";
    assert_eq!(
        env.run_shell(&format!(
            "python3 -c \"{script}\" {PROJECT_DIRECTORY}/examples/nas/unraid.xml"
        )),
        "/etc/stackproof /var/lib/stackproof /var/run/docker.sock /host STACKPROOF_LISTEN_ADDRESS\n"
    );
}
