//! The release builds that tests/install makes, each installed outside the checkout.

use std::fs;

use serde_json::Value;

use crate::support::*;

const FAILING_PROOF: &str = "interval: 1s\nproofs: [{id: try, tcp: {address: '127.0.0.1:1'}}]";
const FIRING_NOTIFICATION: &str = "firing FindingFailing try";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn get_artifact_path(name: &str) -> String {
    format!("{}/{name}", std::env::var("STACKPROOF_ARTIFACTS").expect("run tests/install"))
}

fn format_alerting_config(receiver: &WebhookReceiver) -> String {
    format!(
        "docker: off\nreliability: {{local: false}}\n{FAILING_PROOF}\n{}",
        receiver.format_config("")
    )
}

fn assert_delivers_alert(env: &TestEnv) {
    let receiver = WebhookReceiver::new();
    env.write_config(&format_alerting_config(&receiver));
    let server = env.start_server();
    receiver.wait_for_notification(FIRING_NOTIFICATION);
    server.stop();
}

#[test]
#[ignore = "needs tests/install"]
fn cargo_installs_deliver_alert() {
    for source in ["crate", "git"] {
        let mut env = TestEnv::new("");
        env.program = env.write_file(
            "stackproof",
            fs::read(get_artifact_path(&format!("{source}/bin/stackproof"))).unwrap(),
        );
        chmod(&env.program, 0o755);
        assert_delivers_alert(&env);
    }
}

#[test]
#[ignore = "needs tests/install"]
fn images_deliver_alert() {
    let host = DockerTestHost::new();
    for (archive, image) in [
        ("image.tar".to_owned(), "stackproof-from-source".to_owned()),
        (
            format!("release/stackproof-{VERSION}-image-amd64.tar.gz"),
            format!("stackproof:{VERSION}-amd64"),
        ),
    ] {
        let receiver = WebhookReceiver::new();
        host.write_file("etc/config.yml", format_alerting_config(&receiver));
        host.run_shell(&format!(
            "docker load -i {}; docker run -d --name stackproof --network host -v $PWD/etc:/etc/stackproof {image}",
            get_artifact_path(&archive)
        ));
        receiver.wait_for_notification(FIRING_NOTIFICATION);
        host.run_shell("docker rm -f stackproof");
    }
}

#[test]
#[ignore = "needs tests/install"]
fn debian_upgrade_from_previous_release_keeps_onsets_suppressions_and_tickets() {
    let host = DockerTestHost::new();
    host.append_journal(2.0, &[(1, "systemd", 6, "Started")]);
    let container = SystemdContainer::boot(&host);
    let receiver = WebhookReceiver::new();
    host.write_file("root/etc/stackproof/config.yml", format_alerting_config(&receiver));
    host.run_shell(&format!(
        "cp {} root/old.deb; cp {} root/new.deb",
        get_artifact_path("previous/target/stackproof_0.1.0_amd64.deb"),
        get_artifact_path(&format!("release/stackproof_{VERSION}_amd64.deb"))
    ));
    let run_json = |command: &str| -> Value {
        serde_json::from_str(&container.run_script(&format!("stackproof {command} --json || true")))
            .unwrap()
    };
    let read_state = || {
        wait_until("serve", || fetch_text("http://127.0.0.1:10462/-/healthy").is_some());
        [
            Report(run_json("doctor --only proofs")).find_by_subject("try")["onset"].clone(),
            run_json("suppress list")[0]["id"].clone(),
            run_json("tickets")[0]["opened_at"].clone(),
        ]
    };

    container.run_script("dpkg -i /old.deb");
    receiver.wait_for_notification(FIRING_NOTIFICATION);
    container.run_script("stackproof suppress add --check storage --reason Known");
    let old_state = read_state();
    assert!(old_state.iter().all(Value::is_string), "{old_state:?}");

    container.run_script("dpkg -i /new.deb");
    assert_eq!(container.run_script("stackproof --version"), format!("stackproof {VERSION}\n"));
    assert_eq!(read_state(), old_state);
    container.run_script("sed -i 's/^proofs: \\[/&{id: new, tcp: {address: \"127.0.0.1:2\"}}, /' /etc/stackproof/config.yml");
    receiver.wait_for_notification("firing FindingFailing new");
    assert!(receiver.list_notifications().iter().all(|summary| summary.starts_with("firing")));
}

#[test]
#[ignore = "needs tests/install"]
fn archives_match_checksums_and_need_only_glibc_2_17() {
    let env = TestEnv::new("");
    let directory = get_artifact_path("release");
    env.run_shell(&format!("cd {directory}; sha256sum --check SHA256SUMS"));
    for architecture in ["amd64", "arm64"] {
        let control = env.run_shell(&format!(
            "dpkg-deb --field {directory}/stackproof_{VERSION}_{architecture}.deb Depends"
        ));
        assert!(control.starts_with("libc6 (>= 2.17)"), "{control}");
        env.run_shell(&format!("tar -xf {directory}/stackproof-{VERSION}-linux-{architecture}.tar.gz; ls stackproof-{VERSION}-linux-{architecture}/stackproof"));
    }
}

#[test]
#[ignore = "needs tests/install"]
fn arm64_image_files_run_doctor_serve_and_migration_under_qemu() {
    let mut env = TestEnv::new(FAILING_PROOF);
    env.run_shell(&format!(
        "dpkg-deb -x {} package; {PROJECT_ROOT}/packaging/root package/usr/bin/stackproof root",
        get_artifact_path(&format!("release/stackproof_{VERSION}_arm64.deb"))
    ));
    let emulator = env.expand_paths("qemu-aarch64 -L @/root @/root/usr/bin");
    env.run_shell(&format!("{emulator}/journalctl --version; {emulator}/smartctl --version"));
    let native_program = env.program.clone();
    env.program =
        env.write_file("emulated", format!("#!/bin/sh\nexec {emulator}/stackproof \"$@\""));
    chmod(&env.program, 0o755);

    let report = env.run_doctor("");
    report.find_by_check("environment.platform").assert_state("pass", "aarch64");
    report.find_by_subject("try").assert_state("fail", "refused");
    assert_delivers_alert(&env);

    let export_migrated_store = |env: &TestEnv| -> Value {
        env.run_shell(&format!(
            "rm -r state; tar -xf {PROJECT_ROOT}/tests/fixtures/format-1/clean.tar.gz"
        ));
        serde_json::from_str(&env.run_expect_success("state export")).unwrap()
    };
    let emulated_export = export_migrated_store(&env);
    env.program = native_program;
    let native_export = export_migrated_store(&env);
    assert!(emulated_export["findings"].as_array().is_some_and(|findings| !findings.is_empty()));
    for field in ["findings", "suppressions"] {
        assert_eq!(emulated_export[field], native_export[field]);
    }
}
