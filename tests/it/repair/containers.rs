//! The repairs of containers, manual and automatic.

use super::*;

/// A web server that exits while the file `/control/crash` exists.
const CRASHING_COMMAND: &str =
    "sh -c 'httpd -h /www; until [ -e /control/crash ]; do sleep 0.2; done; exit 3'";

fn read_start_time(host: &DockerTestHost, container: &str) -> String {
    host.run_shell(&format!("docker inspect -f '{{{{.State.StartedAt}}}}' {container}"))
}

#[test]
#[ignore = "needs root and Docker"]
fn start_that_does_not_last_fails_and_stopped_container_needs_naming() {
    let host = DockerTestHost::new();
    host.run_shell(&format!(
        "mkdir control; docker run -d --name app -p 8000:80 -v $PWD/control:/control box {CRASHING_COMMAND}
         docker run -d --name wiki -p 8001:80 box"
    ));
    host.run_doctor("--only services.health");
    host.run_shell("touch control/crash; docker wait app; docker run -d --name blog -p 8002:80 box; docker stop wiki");
    let entries = assert_repairs(&host, "--check services --yes", &["start_container failed"]);
    assert_message(&entries[0], "exited again");
    host.run_command(&format_undo_command(&entries[0])).assert_failure(1, "cannot be undone");
    assert_repairs(&host, "--service wiki --dry-run", &["start_container planned"]);
}

#[test]
#[ignore = "needs root and Docker"]
fn stale_mount_is_restarted_only_once_its_disk_is_mounted() {
    let host = DockerTestHost::new();
    host.write_docker_config("storage: [{path: @/disk, mount: @/disk, warn_below: 0}]");
    host.run_shell(
        "mkdir -p disk/data; docker run -d --name app -p 8000:80 -v $PWD/disk/data:/data box",
    );
    host.run_doctor("--only services.health");
    host.run_shell("docker kill app");
    assert_message(
        &assert_repairs(&host, "--service app --yes", &["start_container declined"])[0],
        "disk of app is not ready",
    );

    host.run_shell(
        "docker start app; mount -t tmpfs disk disk; mkdir disk/data; touch disk/data/film",
    );
    assert_repairs(&host, "--check storage --yes", &["restart_container fixed"]);
    host.run_shell("docker exec app ls /data/film");
}

#[test]
#[ignore = "needs root and Docker"]
fn kill_during_repair_is_reported_with_its_last_step() {
    let host = DockerTestHost::new();
    host.run_shell("docker run -d --name app -p 8000:80 box");
    host.run_doctor("--only services.health");
    host.run_shell("docker kill app");
    let repair = ChildGuard(
        host.build_command("repair --service app --yes --json")
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    host.wait_for_container_field("app", ".State.Status", "running");
    drop(repair);
    let events = read_repair_events(&host);
    assert!(
        events.contains("was interrupted. ") && events.contains(": start the container app"),
        "{events}"
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn automatic_repair_of_crash_loop_is_bounded_and_gives_up_once() {
    let host = DockerTestHost::new();
    let receiver = WebhookReceiver::new();
    host.write_docker_config(&format!("interval: 500ms\nstop_grace: 1s\nrepair: {{automatic: [services.health, services.crash_loop]}}\n{}", receiver.format_config("")));
    host.run_shell(&format!(
        "mkdir control other; docker run -d --name app --restart always -p 8000:80 -v $PWD/control:/control box {CRASHING_COMMAND}
         docker run -d --name maintained -p 8001:80 -v $PWD/other:/control box {CRASHING_COMMAND}
         docker run -d --name stopped -p 8002:80 box; docker run -d --name blog -p 8003:80 box"
    ));
    let server = host.start_server();
    host.run_doctor("--only services.health");
    let untouched_start_times =
        || ["maintained", "stopped"].map(|name| read_start_time(&host, name));
    let start_times = untouched_start_times();
    host.run_expect_success("maintenance start --service maintained --for 1h");
    host.run_shell("docker stop stopped; touch other/crash control/crash");

    let count_messages = |text: &str| {
        receiver.http_server.get_requests().iter().filter(|request| request.contains(text)).count()
    };
    wait_until("the repair to give up", || {
        count_messages("Gave up after 3 attempts: Restart app") > 0
    });
    (0..4).for_each(|_| server.wait_for_evaluations());
    assert_eq!([count_messages("Restart app (failed)"), count_messages("Gave up")], [3, 1]);
    let restarts = host.run_shell("docker events --since 0 --until 0s --filter event=restart --format '{{.Actor.Attributes.name}}'");
    assert_eq!(restarts, "app\n".repeat(3));
    assert_eq!(untouched_start_times(), start_times);
    assert!(
        !receiver
            .list_notifications()
            .iter()
            .any(|summary| summary.starts_with("resolved") && summary.contains("app")),
        "{:?}",
        receiver.list_notifications()
    );
}
