//! `environment.ups`, with real Network UPS Tools and its dummy driver.

use std::process::{Command, Stdio};

use super::create_host_env;
use crate::support::*;

#[test]
#[ignore = "needs root and Network UPS Tools"]
fn real_nut_reports_each_power_and_battery_state() {
    let env = create_host_env();
    enter_network_namespace(&env);
    env.run_check("environment.ups").assert_state("skipped/not_installed", "no UPS");
    let set_status = |status: &str| {
        env.write_file(
            "nut/new",
            format!("ups.status: {status}\nbattery.charge: 80\nbattery.runtime: 600\n"),
        );
        env.run_shell("mv nut/new nut/state.seq");
    };
    set_status("OL");
    env.write_file(
        "nut/ups.conf",
        "pollinterval = 1\n[rack]\ndriver = dummy-ups\nport = state.seq\n",
    );
    env.write_file("nut/upsd.conf", "LISTEN 127.0.0.1 3493\n");
    env.write_file("nut/upsd.users", "");
    let launcher = env.expand_paths(&format!(
        "env NUT_CONFPATH=@/nut NUT_STATEPATH=@/nut NUT_ALTPIDPATH=@/nut {TOOLS_DIRECTORY}/../lib/nut"
    ));
    let mut driver_command = Command::new("sh");
    driver_command
        .args(["-c", &format!("exec {launcher}/dummy-ups -D -u root -a rack")])
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let driver = ChildGuard(driver_command.spawn().unwrap());
    wait_until("the driver", || env.get_path("nut/dummy-ups-rack").exists());
    let upsd = ExternalProcess::start(
        &env,
        "127.0.0.1:3493".parse().unwrap(),
        &format!("{launcher}/upsd -D -u root"),
    );
    let wait_for_state = |state: &str, text: &str| {
        wait_for_value(text, || {
            Some(env.run_check("environment.ups"))
                .filter(|finding| finding["observed"].to_string().contains(text))
        })
        .assert_state(state, text);
    };
    for (status, state, text) in [
        ("OL", "pass", "rack has mains power"),
        ("OB DISCHRG", "warn", "is on battery, at 80%, for about 10 min"),
        ("OB LB", "fail", "which is low"),
        ("OL RB", "warn", "needs a new battery"),
    ] {
        set_status(status);
        wait_for_state(state, text);
    }
    drop(driver);
    wait_for_state("warn", "has stale data");
    drop(upsd);
    wait_for_state("warn", "no NUT server lists it");
    env.write_file("/etc/nut/upsmon.conf", "MONITOR rack@localhost 1 user password primary\n");
    wait_for_state("unverified/unavailable", "cannot be reached");
}
