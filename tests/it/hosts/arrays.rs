//! `storage.array`

use super::{create_host_env, install_fake_program};
use crate::support::*;

/// Detaches the loop devices of a test.
struct LoopDeviceGuard<'a>(&'a TestEnv);

impl Drop for LoopDeviceGuard<'_> {
    fn drop(&mut self) {
        self.0.run_shell("umount mirror || true; for image in *.img; do losetup -nO name -j $image | xargs -r losetup -d; done");
    }
}

#[test]
#[ignore = "needs root, loop devices and btrfs-progs"]
fn real_btrfs_mirror_reports_corruption_missing_member_and_disappearance() {
    let env = create_host_env();
    env.run_check("storage.array").assert_state("skipped/not_installed", "no array");
    let _guard = LoopDeviceGuard(&env);
    let run_script = |script: &str| {
        env.run_shell(&format!("get_device() {{ losetup -nO name -j $1.img; }}\n{script}"));
        env.run_check("storage.array")
    };
    run_script(
        "mount -t tmpfs status /var/lib; mkdir mirror /var/lib/btrfs; truncate -s 128M a.img b.img
         losetup -f a.img; losetup -f b.img; mkfs.btrfs -q -d raid1 -m raid1 $(get_device a) $(get_device b)
         mount -o device=$(get_device b) $(get_device a) mirror
         yes marker | head -c 4096 >mirror/file; sync -f mirror; btrfs scrub start -B mirror",
    )
    .assert_state("pass", "mirror is healthy");

    let corrupt = |image| {
        format!(
            "offset=$(grep -abom1 marker {image}.img | head -1 | cut -d: -f1)
         printf broken | dd of={image}.img bs=1 seek=$offset conv=notrunc,fsync\n"
        )
    };
    run_script(&format!("{}btrfs scrub start -B mirror", corrupt("b")))
        .assert_state("warn", "up from 0");
    run_script(&format!("{}{}btrfs scrub start -B mirror || true", corrupt("a"), corrupt("b")))
        .assert_state("fail", "unrepaired data error");
    run_script(
        "rm mirror/file; sync -f mirror; btrfs scrub start -B mirror; btrfs device stats -z mirror",
    )
    .assert_state("pass", "healthy");

    run_script("umount mirror; wipefs -aq $(get_device b); btrfs device scan --forget $(get_device b); mount -o degraded $(get_device a) mirror")
        .assert_state("fail", "degraded, without device 2");
    run_script("umount mirror").assert_state("fail", "was failing, and has disappeared");
}

#[test]
#[ignore = "needs root and SnapRAID"]
fn real_snapraid_reports_overdue_sync_missing_parity_and_damaged_data() {
    let env = create_host_env();
    env.write_file("/etc/snapraid.conf", env.expand_paths("# The array\r\nparity @/parity/file\r\ncontent @/parity/content\r\ncontent @/one/content\r\n\r\ndata d1 @/one/\r\n"));
    let run_script = |script: &str| {
        env.run_shell(&format!(
            "run_snapraid() {{ snapraid --test-skip-device --test-skip-self \"$@\"; }}\n{script}"
        ));
        env.run_check("storage.array")
    };
    run_script("mkdir one parity; head -c 600000 /dev/urandom >one/film")
        .assert_state("unverified/unavailable", "no content file");
    run_script("run_snapraid sync").assert_state("pass", "SnapRAID /etc/snapraid.conf is healthy");
    run_script("mv one unmounted; mkdir one").assert_state("fail", "without d1 at");
    run_script("rmdir one; mv unmounted one; touch -d '20 days ago' */content")
        .assert_state("warn", "no sync for 20 days");
    run_script("echo new >one/other; run_snapraid --test-kill-after-sync sync")
        .assert_state("warn", "unfinished sync");
    run_script("run_snapraid sync; mv parity/file parity/moved")
        .assert_state("fail", "without parity");
    run_script(
        "mv parity/moved parity/file; touch -r one/film time; printf x | dd of=one/film conv=notrunc; touch -r time one/film
         run_snapraid -p full scrub || true",
    )
    .assert_state("fail", "-e fix");
    run_script("run_snapraid -e fix; run_snapraid -p bad scrub").assert_state("pass", "healthy");
    run_script("echo garbage | tee */content")
        .assert_state("unverified/unavailable", "cannot be read");
}

#[test]
fn degraded_pool_on_agent_host_alerts_and_its_disappearance_is_no_recovery() {
    let receiver = WebhookReceiver::new();
    let server_env = TestEnv::new(&format!(
        "reliability: {{local: false, hosts: {{nas: {{token: nas-own-token}}}}}}\n{}",
        receiver.format_config("")
    ));
    let server = server_env.start_server();
    let mut agent_env = TestEnv::new("storage: [{path: @/}]");
    let script = agent_env.expand_paths("cat @/status");
    install_fake_program(&mut agent_env, "zpool", &script);
    install_fake_program(&mut agent_env, "apt-get", "");
    agent_env.env_vars.push(("STACKPROOF_TOKEN", "nas-own-token".into()));
    let report_status = |status: &str| {
        agent_env.write_file("status", status);
        for _ in 0..2 {
            agent_env.run_expect_success(&format!(
                "agent --once --name nas --server http://{}",
                server.address
            ));
            server_env.run_check("storage.array");
        }
        server_env.run_check("storage.array")
    };
    report_status(
        "  pool: tank\n state: DEGRADED\nconfig:\n\n\ttank DEGRADED 0 0 0\n\t  sdb UNAVAIL 0 0 0\n",
    )
    .assert_state("fail", "ZFS tank is degraded, without sdb");
    receiver.wait_for_notification("firing FindingFailing nas");
    assert_eq!(
        server.get_metric_value(&["stackproof_array_faulty_members", "host=\"nas\""]),
        Some(1.0)
    );
    report_status("no pools available\n").assert_state("fail", "has disappeared");
    server.wait_for_evaluations();
    assert!(receiver.list_notifications().iter().all(|summary| summary.starts_with("firing")));
}
