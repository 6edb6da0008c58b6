//! The checks of a Linux host: arrays, power, units, clock and updates.

mod arrays;
mod system;
mod ups;

use crate::support::*;

/// Returns an environment that monitors the local host, with private mounts and a private `/etc`.
fn create_host_env() -> TestEnv {
    let env = env_with_mount_namespace("reliability: {local: true}");
    env.run_shell(
        "mkdir upper work; mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work etc /etc",
    );
    env
}

/// Puts a shell script named `program` first in the `PATH` of stackproof.
fn install_fake_program(env: &mut TestEnv, program: &str, script: &str) {
    chmod(&env.write_file(&format!("bin/{program}"), format!("#!/bin/sh\n{script}")), 0o755);
    env.env_vars.push(("PATH", "@/bin:/usr/bin:/bin".into()));
}
