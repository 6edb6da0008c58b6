//! A per-test Docker host: the real daemon, in private mount and network namespaces.
//!
//! A test can therefore stop the daemon, sees no other test's containers, and has no external network.

use std::process::Command;

use nix::sys::signal::Signal;

use super::{
    ChildGuard, PROJECT_ROOT, TestEnv, enter_network_namespace, env_with_mount_namespace,
    wait_until,
};

const SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/docker-host.sh");

pub struct DockerTestHost {
    daemon: Option<ChildGuard>,
    pub test_env: TestEnv,
}

impl std::ops::Deref for DockerTestHost {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.test_env
    }
}

impl DockerTestHost {
    pub fn new() -> Self {
        let env = env_with_mount_namespace("");
        enter_network_namespace(&env);
        env.run_shell(&format!("{SCRIPT_PATH} prepare"));
        let mut host = Self { daemon: None, test_env: env };
        host.write_docker_config("");
        host.start_daemon();
        host.run_shell(&format!("{SCRIPT_PATH} images"));
        host
    }

    /// Writes `config` with Docker enabled. Unless it has `storage`, only the temporary directory is
    /// monitored, so that this machine's filesystems do not affect the test.
    pub fn write_docker_config(&self, config: &str) {
        let storage =
            if config.contains("storage:") { "" } else { "storage: [{path: @/, warn_below: 0}]\n" };
        self.write_config(&format!("docker: auto\n{storage}{config}"));
    }

    pub fn start_daemon(&mut self) {
        self.daemon = Some(ChildGuard(
            Command::new(SCRIPT_PATH).arg("daemon").current_dir(self.get_path("")).spawn().unwrap(),
        ));
        wait_until("the daemon", || {
            self.run_shell("docker version >/dev/null 2>&1 && echo up || true") == "up\n"
        });
    }

    /// Stops the daemon with SIGTERM, as a reboot would, which stops its containers.
    pub fn stop_daemon(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.send_signal(Signal::SIGTERM);
            daemon.0.wait().unwrap();
        }
    }

    /// Builds the image `name` from `box` plus this machine's `programs`.
    pub fn build_image(&self, name: &str, programs: &str) {
        self.run_shell(&format!("{SCRIPT_PATH} image {name} {programs}"));
    }

    /// Builds the image `stackproof` from the program under test, which is stripped because debug
    /// information is slow to package. Makes mounts propagate to containers, as systemd does.
    pub fn build_stackproof_image(&self) {
        self.run_shell(&format!("strip -o stackproof {}; {PROJECT_ROOT}/packaging/image stackproof; mount --make-rshared /", self.program.display()));
    }

    /// Writes `NAME/compose.yml`, and brings the project up.
    pub fn compose_up(&self, name: &str, compose: &str) {
        self.write_file(&format!("{name}/compose.yml"), self.expand_paths(compose));
        self.run_shell(&format!("cd {name}; docker compose up -d --quiet-pull"));
    }

    /// Waits until `docker inspect` reports `expected` for `field` of `container`.
    pub fn wait_for_container_field(&self, container: &str, field: &str, expected: &str) {
        wait_until(&format!("{field} of {container} to be {expected}"), || {
            self.run_shell(&format!("docker inspect -f '{{{{{field}}}}}' {container}")).trim()
                == expected
        });
    }
}

impl Drop for DockerTestHost {
    fn drop(&mut self) {
        Command::new("sh").args(["-c", "docker ps -aq | xargs -r docker rm -f"]).output().ok();
        self.stop_daemon();
    }
}
