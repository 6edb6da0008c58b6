//! `environment.units`, `environment.clock` and `reliability.updates` on Debian.

use super::{create_host_env, install_fake_program};
use crate::support::*;

#[test]
#[ignore = "needs root, Docker and systemd"]
fn real_systemd_timer_whose_job_fails_is_reported_unless_ignored() {
    let host = DockerTestHost::new();
    host.run_shell("mkdir data journal");
    let container = SystemdContainer::boot(&host);
    host.run_shell(&format!("strip -o root/usr/bin/stackproof {PROGRAM_PATH}"));
    let check_units = |script: &str| {
        let output = container.run_script(&format!(
            "{script}\nstackproof doctor --json --only environment.units || true"
        ));
        Report::parse(&output).unwrap().find_by_check("environment.units")
    };
    check_units("").assert_state("pass", "No unit has failed");
    check_units("systemd-run -q --unit dump --on-active 1ms --timer-property AccuracySec=1ms -p DefaultDependencies=no --timer-property DefaultDependencies=no false
                 timeout 30 sh -c 'until systemctl -q is-failed dump; do sleep 0.1; done'")
        .assert_state("warn", "systemctl status -- dump.service");
    check_units("mkdir -p /etc/stackproof; echo 'reliability: {ignore: [dump]}' >/etc/stackproof/config.yml").assert_state("pass", "");
}

#[test]
#[ignore = "needs root"]
fn clock_follows_timedatectl_and_systemd_errors_are_unverified() {
    let mut env = create_host_env();
    env.run_shell("mount -t tmpfs run /run");
    env.run_check("environment.clock")
        .assert_state("skipped/not_installed", "does not run systemd");
    env.run_shell("mkdir -p /run/systemd/system");
    env.run_check("environment.units").assert_state("unverified/unavailable", "`systemctl` failed");
    for (script, state, text) in [
        ("echo yes", "pass", "is synchronised"),
        ("echo no", "warn", "set-ntp true"),
        ("echo 'Failed to connect to bus' >&2; exit 1", "unverified/unavailable", "connect to bus"),
    ] {
        install_fake_program(&mut env, "timedatectl", script);
        env.run_check("environment.clock").assert_state(state, text);
    }
}

#[test]
#[ignore = "needs root, APT and libfaketime"]
fn real_apt_security_update_and_reboot_warn_after_a_week() {
    let mut env = create_host_env();
    env.run_shell("for directory in /run /var/lib/apt /var/lib/dpkg /var/cache/apt /etc/apt; do mount -t tmpfs empty $directory; done");
    env.run_check("reliability.updates")
        .assert_state("skipped/not_installed", "no APT package lists");
    let package = "Package: library\nArchitecture: all\nVersion:";
    env.write_file("/var/lib/dpkg/status", format!("{package} 1\nStatus: install ok installed\n"));
    env.write_file(
        "/etc/apt/sources.list",
        "deb [trusted=yes] http://mirror.example/debian stable-security/\n",
    );
    let list_prefix = "/var/lib/apt/lists/mirror.example_debian_stable-security";
    env.write_file(
        &format!("{list_prefix}_Packages"),
        format!("{package} 2\nFilename: library.deb\nSize: 1\n"),
    );
    env.write_file(
        &format!("{list_prefix}_Release"),
        "Label: Debian-Security\nSuite: stable-security\n",
    );
    env.run_check("reliability.updates").assert_state("pass", "1 security update pending");

    let clock = FakeClock::install(&mut env);
    clock.shift_by(jiff::SignedDuration::from_hours(8 * 24));
    env.run_check("reliability.updates").assert_state("warn", "7 days: library");
    env.run_shell(
        "sed -i 's/Version: 1/Version: 2/' /var/lib/dpkg/status; rm -f /var/cache/apt/*.bin; touch /run/reboot-required",
    );
    env.run_check("reliability.updates").assert_state("warn", "A reboot has been pending");
    env.write_file("/etc/apt/sources.list", "nonsense\n");
    env.run_check("reliability.updates").assert_state("unverified/unavailable", "`apt-get` failed");
}
