//! A real systemd, in a container on an overlay of this machine's root filesystem.

use std::{fs, process::Command};

use super::{ChildGuard, DockerTestHost, wait_for_value, wait_until};

/// Creates `root`, an overlay of this machine's root filesystem that writes to the test directory,
/// with the test's Docker socket.
const OVERLAY_ROOT_SCRIPT: &str = r#"
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
mount -t tmpfs dev root/dev
cp -a /dev/null /dev/zero /dev/random /dev/urandom root/dev
mount -t tmpfs run root/run
touch root/run/docker.sock
mount --bind /run/docker.sock root/run/docker.sock
mount -t sysfs -o ro sys root/sys
mkdir -p "root$PWD/data"
mount --bind data "root$PWD/data"
cd root
rm -rf .dockerenv usr/sbin/policy-rc.d etc/fstab var/log/journal
rm -rf etc/systemd/system/* usr/lib/systemd/system/* usr/lib/systemd/system-generators
cp -r ../journal var/log
for name in sysinit basic multi-user; do echo '[Unit]' >usr/lib/systemd/system/$name.target; done
"#;

/// Starts systemd in `root`. It has only the stackproof unit and one cgroup, and cannot set sysctls.
const BOOT_SCRIPT: &str = r#"
echo $$ >"$(cat cgroup)/cgroup.procs"
exec unshare --cgroup --ipc --uts --mount --pid --kill-child sh -ec '
  cd root
  mount -t proc proc proc
  mount --bind -o ro proc/sys proc/sys
  mount -t cgroup2 cgroup sys/fs/cgroup
  pivot_root . mnt
  umount -l /mnt
  exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/lib/systemd/system \
    setpriv --bounding-set -sys_boot,-sys_time,-sys_module /lib/systemd/systemd --unit multi-user.target'
"#;

/// A container that runs a real systemd in the network namespace of a Docker test host.
pub struct SystemdContainer<'a> {
    host: &'a DockerTestHost,
    boot_process: ChildGuard,
    systemd_pid: String,
}

impl<'a> SystemdContainer<'a> {
    pub fn boot(host: &'a DockerTestHost) -> Self {
        host.run_shell(OVERLAY_ROOT_SCRIPT);
        host.run_shell(
            "mktemp -d -p \"$(findmnt -nf -o TARGET -t cgroup2)\" stackproof-XXXXXX >cgroup",
        );
        let mut command = Command::new("sh");
        let boot_process = ChildGuard(
            command.args(["-ec", BOOT_SCRIPT]).current_dir(host.get_path("")).spawn().unwrap(),
        );
        // Until systemd is up, the root filesystem may still be this machine's, and the shell may
        // have other child processes.
        wait_until("systemd", || host.get_path("root/run/systemd/private").exists());
        let systemd_pid = wait_for_value("the init process", || {
            let children_path = format!("/proc/{0}/task/{0}/children", boot_process.0.id());
            Some(fs::read_to_string(children_path).ok()?.split_whitespace().next()?.to_owned())
        });
        let container = Self { host, boot_process, systemd_pid };
        // A real machine has no container marker file, and its systemd sets shared mount propagation.
        container.run_script(
            "systemctl is-system-running --wait; rm /run/systemd/container; mount --make-rshared /",
        );
        container
    }

    pub fn run_script(&self, script: &str) -> String {
        self.host.write_file("root/script", self.host.expand_paths(script));
        self.host.run_shell(&format!(
            "nsenter -a -t {} env -i HOME=/root PATH=/usr/sbin:/usr/bin sh -e /script",
            self.systemd_pid
        ))
    }

    pub fn get_unit_property(&self, property: &str) -> String {
        self.run_script(&format!("systemctl show -P {property} stackproof")).trim().into()
    }
}

impl Drop for SystemdContainer<'_> {
    fn drop(&mut self) {
        self.boot_process.0.kill().ok();
        let cleanup_script = "for _ in $(seq 50); do find \"$(cat cgroup)\" -type d -delete && break; sleep 0.1; done";
        Command::new("sh")
            .args(["-c", cleanup_script])
            .current_dir(self.host.get_path(""))
            .output()
            .ok();
    }
}
