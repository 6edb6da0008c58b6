//! stackproof in its container, with the documented mounts.

use std::process::Command;

use crate::support::*;

const SOCKET_OPTION: &str = "-v /var/run/docker.sock:/var/run/docker.sock";

/// Starts a host with a disk, a journal, a host-network server and a Compose project that is
/// reached through an absolute symbolic link.
fn start_healthy_host() -> DockerTestHost {
    let host = DockerTestHost::new();
    host.build_stackproof_image();
    host.append_journal(
        2.0,
        &[(
            1,
            "kernel",
            3,
            "ACPI Error: AE_NOT_FOUND, While resolving a named reference package element",
        )],
    );
    host.run_shell(
        "mount --bind journal /var/log/journal
         mount -t tmpfs none /var/lib/apt/lists
         truncate -s 64M disk.img; mkfs.ext4 -q disk.img; mkdir disk; mount disk.img disk
         mkdir disk/home disk/data; chown 1000 disk/data; ln -s $PWD/disk/home home
         echo API_TOKEN=0123456789 >home/.env; chmod 600 home/.env
         docker run -d --name player --network host -l stackproof.port=8096 box httpd -f -p 8096 -h /www",
    );
    host.compose_up(
        "home",
        "services: {blog: {image: box, user: '1000', ports: ['127.0.0.1:8000:80'], volumes: [@/disk/data:/data]}}",
    );
    host
}

/// Starts the image with `options`, and waits until it responds.
fn start_container(host: &DockerTestHost, options: &str) {
    // Compose is not installed system-wide here, so the host's Docker client is told where it is.
    host.run_shell(&format!(
        "docker run -d --name stackproof --network host -v /:/host:ro -e DOCKER_CONFIG {options} stackproof"
    ));
    wait_until("serve", || fetch_text("http://127.0.0.1:10462/-/healthy").is_some());
}

fn run_doctor(arguments: &str) -> Report {
    let script = format!("docker exec stackproof stackproof doctor --json {arguments}");
    let output = CommandOutput::capture(Command::new("sh").args(["-c", &script]));
    Report::parse(&output.stdout).unwrap_or_else(|| panic!("{}", output.stderr))
}

/// Asserts that `report` has no problem, other than the free space of this machine's own disks.
#[track_caller]
fn assert_healthy(report: &Report) {
    let mut problems = report.list_problems();
    problems.retain(|problem| {
        !problem.starts_with("warn storage.free_space")
            && !problem.starts_with("fail storage.free_space")
    });
    assert_eq!(problems, [""; 0], "{report}");
}

#[test]
#[ignore = "needs root, Docker, Compose and journalctl"]
fn real_compose_host_is_healthy_from_container_and_its_faults_are_found() {
    let host = start_healthy_host();
    start_container(&host, SOCKET_OPTION);
    let [disk, env_file] = ["@/disk", "@/home/.env"].map(|path| host.expand_paths(path));
    let report = run_doctor("");
    assert_healthy(&report);
    report.find_by_check("environment.compose").assert_state("pass", "Compose");
    report.find_by_check("config.drift").assert_state("pass", "No drift");
    report.find_by_key("config.permissions", "", &env_file).assert_state("pass", "Mode 600");
    report.find_by_key("storage.free_space", "", &disk).assert_state("pass", "free of");
    report
        .find_by_key("network.port_conflict", "player", "")
        .assert_state("skipped/out_of_sight", "processes");
    report.find_by_check("reliability.disk_health").assert_state("skipped/unsupported", "--device");
    assert_eq!(report.find_events_finding()["details"]["records"], 1);

    host.run_shell(
        "sed -i s/8000:/8001:/ home/compose.yml; chmod 644 home/.env
         mount -t tmpfs late disk/data",
    );
    let report = run_doctor("");
    report.find_by_check("config.drift").assert_state("warn", "blog (ports)");
    report
        .find_by_key("config.permissions", "", &env_file)
        .assert_state("warn", &format!("chmod o= {env_file}"));
    report.find_by_key("storage.root", "blog", "/data").assert_state("fail", "no longer matches");

    host.run_shell("umount -l disk");
    run_doctor("--only storage.free_space")
        .find_by_subject(&disk)
        .assert_state("warn", &format!("sudo mount {disk}"));
    host.run_shell("docker stop player home-blog-1");
    run_doctor("--only services")
        .find_by_check("services.stack")
        .assert_state("skipped/stopped", "whole stack");
}

#[test]
#[ignore = "needs root, Docker, Compose, journalctl and HAProxy"]
fn real_compose_host_is_healthy_behind_read_only_socket_proxy() {
    let host = start_healthy_host();
    // What docker-socket-proxy allows with CONTAINERS, IMAGES, INFO and NETWORKS set.
    host.write_file(
        "haproxy.cfg",
        r"defaults
  mode http
  option http-server-close
listen docker
  bind 127.0.0.1:2375
  http-request deny unless METH_GET
  http-request deny unless { path_reg ^(/v[0-9.]+)?/(_ping|containers|events|images|info|networks|version) }
  server daemon /var/run/docker.sock
",
    );
    let _proxy =
        ExternalProcess::start(&host, "127.0.0.1:2375".parse().unwrap(), "haproxy -f haproxy.cfg");
    start_container(&host, "-e DOCKER_HOST=tcp://127.0.0.1:2375 --tmpfs /host/run");
    let report = run_doctor("");
    assert_healthy(&report);
    report.find_by_check("config.drift").assert_state("pass", "No drift");
    report
        .find_by_key("storage.root", "blog", "/data")
        .assert_state("skipped/permission", "EXEC=1");

    host.run_shell("docker kill home-blog-1");
    run_doctor("--service blog")
        .find_by_key("services.health", "blog", "")
        .assert_state("fail", "was killed");
}

#[test]
#[ignore = "needs root and Docker"]
fn container_without_host_mount_is_unverified_and_names_the_mount() {
    let host = DockerTestHost::new();
    host.build_stackproof_image();
    let report = host
        .run_shell(&format!("docker run --rm {SOCKET_OPTION} stackproof doctor --json || true"));
    let report = Report::parse(&report).unwrap();
    report
        .find_by_check("environment.docker")
        .assert_state("unverified/out_of_sight", "/:/host:ro");
    report
        .find_by_key("storage.free_space", "", "/")
        .assert_state("unverified/out_of_sight", "/:/host:ro");
}
