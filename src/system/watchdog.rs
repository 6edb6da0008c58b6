//! A helper process that kills running commands and removes scratch directories when stackproof dies.
//!
//! Destructors do not run on SIGKILL, and a parent-death signal would need `unsafe`. The helper
//! reads one JSON `Message` per line from a pipe, whose end of file is the parent's death.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, BufRead, Write},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::util::{format_root_cause, lock};

/// The first argument that makes this program run as the watchdog.
pub const WATCHDOG_ARGUMENT: &str = "--internal-command-watchdog";
const MAX_DESCENDANT_COUNT: usize = 4096;

static WATCHDOG: Mutex<Option<Child>> = Mutex::new(None);

/// What the watchdog cleans up. Processes sort first, so that none writes to a removed directory.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Resource {
    ProcessGroup(i32),
    Directory(PathBuf),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Register(Resource),
    Unregister(Resource),
}

/// A directory with mode 0700, which is removed when it is dropped or when this process dies.
pub struct ScratchDirectory(TempDir);

impl ScratchDirectory {
    /// Creates a directory in `parent`.
    pub fn create(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        let directory = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        notify_watchdog(&Message::Register(Resource::Directory(directory.path().into())));
        Ok(Self(directory))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        fs::remove_dir_all(self.path()).ok();
        notify_watchdog(&Message::Unregister(Resource::Directory(self.path().into())));
    }
}

/// Kills a command's processes when it is dropped, or when this process dies.
pub struct ProcessGroupGuard(Pid);

impl ProcessGroupGuard {
    /// Guards the process group of `leader`.
    pub fn new(leader: Pid) -> Self {
        notify_watchdog(&Message::Register(Resource::ProcessGroup(leader.as_raw_pid())));
        Self(leader)
    }
}

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        kill_process_tree(self.0);
        notify_watchdog(&Message::Unregister(Resource::ProcessGroup(self.0.as_raw_pid())));
    }
}

/// Sends `message` to the watchdog, which is started on first use and again if it has died.
fn notify_watchdog(message: &Message) {
    let mut watchdog = lock(&WATCHDOG);
    watchdog.take_if(|child| !matches!(child.try_wait(), Ok(None)));
    if watchdog.is_none() {
        *watchdog = spawn_watchdog()
            .inspect_err(|error| {
                tracing::warn!(
                    error = format_root_cause(error),
                    "could not start the command watchdog"
                )
            })
            .ok();
    }
    if let Some(pipe) = watchdog.as_mut().and_then(|child| child.stdin.as_mut())
        && let Ok(line) = serde_json::to_string(message)
    {
        pipe.write_all(format!("{line}\n").as_bytes()).ok();
    }
}

fn spawn_watchdog() -> io::Result<Child> {
    Command::new("/proc/self/exe")
        .arg(WATCHDOG_ARGUMENT)
        .env_clear()
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // A signal to the parent's process group must not reach it.
        .process_group(0)
        .spawn()
}

/// The watchdog's main function.
pub fn run_watchdog() {
    let mut resources = BTreeSet::new();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(Message::Register(resource)) => resources.insert(resource),
            Ok(Message::Unregister(resource)) => resources.remove(&resource),
            Err(_) => continue,
        };
    }
    for resource in resources {
        match resource {
            Resource::ProcessGroup(leader) => {
                Pid::from_raw(leader).into_iter().for_each(kill_process_tree)
            }
            Resource::Directory(path) => drop(fs::remove_dir_all(path)),
        }
    }
}

/// Kills the group of `leader` and of each descendant, because a program such as timeout(1) starts
/// a group of its own.
fn kill_process_tree(leader: Pid) {
    for process in list_descendants(leader) {
        kill_process_group(process, Signal::KILL).ok();
    }
}

/// Returns `root` and those of its descendants that have not been orphaned.
fn list_descendants(root: Pid) -> Vec<Pid> {
    let mut processes = vec![root];
    for index in 0..MAX_DESCENDANT_COUNT {
        let Some(parent) = processes.get(index).map(|pid| pid.as_raw_pid()) else { break };
        let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))
            .unwrap_or_default();
        processes
            .extend(children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
    }
    processes
}
