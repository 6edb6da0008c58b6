//! Access to the host's files and programs from a container that has the host's root filesystem
//! mounted at `/host`. Anywhere else, each function leaves its argument unchanged.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::process::CommandExt,
    path::{Component, Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use super::{host, mounts};

/// The first argument that makes this program execute a program of the host.
pub const EXEC_ARGUMENT: &str = "--internal-host-exec";
const MOUNT_POINT: &str = "/host";
/// The usual directories, followed by those of Snap and NixOS.
const HOST_SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/snap/bin:/run/current-system/sw/bin";
/// The kernel's limit for one path lookup.
const MAX_SYMLINK_COUNT: usize = 40;

static HOST_MOUNT: LazyLock<Option<mounts::Mount>> = LazyLock::new(|| {
    host::detect_container_runtime()?;
    let table = mounts::read_mount_table().ok()?;
    let mount = table.into_iter().rfind(|mount| mount.mount_point == Path::new(MOUNT_POINT))?;
    mount.mount_point.join("proc/self").exists().then_some(mount)
});

/// Whether this process runs in a container with the host's root filesystem at `/host`.
pub fn is_mounted() -> bool {
    HOST_MOUNT.is_some()
}

/// Whether the host's later mounts and unmounts propagate to `/host`.
pub fn receives_host_mounts() -> bool {
    HOST_MOUNT.as_ref().is_some_and(|mount| mount.receives_propagation)
}

/// Returns the path at which this process can open `host_path`. Does blocking I/O.
pub fn resolve(host_path: impl AsRef<Path>) -> PathBuf {
    let host_path = host_path.as_ref();
    if is_mounted() { resolve_in_root(Path::new(MOUNT_POINT), host_path) } else { host_path.into() }
}

/// The inverse of `resolve`. Returns `None` if `local_path` is one of the container's own files.
pub fn to_host_path(local_path: &Path) -> Option<PathBuf> {
    if !is_mounted() {
        return Some(local_path.into());
    }
    Some(Path::new("/").join(local_path.strip_prefix(MOUNT_POINT).ok()?).components().collect())
}

/// Returns `host_path` without symbolic links, or unchanged if it does not exist.
pub fn canonicalize(host_path: &Path) -> PathBuf {
    let canonical_path = resolve(host_path).canonicalize().ok();
    canonical_path.and_then(|path| to_host_path(&path)).unwrap_or_else(|| host_path.into())
}

/// Returns the path at which a command from `build_command` can open `local_path`, an absolute
/// path of this process.
pub fn expose_to_host_programs(local_path: &Path) -> PathBuf {
    match is_mounted().then(|| fs::read_link(Path::new(MOUNT_POINT).join("proc/self"))) {
        Some(Ok(host_pid)) => Path::new("/proc")
            .join(host_pid)
            .join("root")
            .join(local_path.strip_prefix("/").unwrap_or(local_path)),
        _ => local_path.into(),
    }
}

/// Returns a command that runs the host's `program` on the host's files. The error is `NotFound`.
pub fn build_command(program: &str) -> io::Result<Command> {
    if !is_mounted() {
        return Ok(Command::new(program));
    }
    let program_path = env::split_paths(HOST_SEARCH_PATH)
        .map(|directory| directory.join(program))
        .find(|path| resolve(path).is_file())
        .ok_or(io::ErrorKind::NotFound)?;
    // A `chroot` between `fork` and `exec` would need `unsafe`, so a second process does it.
    let mut command = Command::new("/proc/self/exe");
    command.arg(EXEC_ARGUMENT).arg(expose_to_host_programs(&env::temp_dir())).arg(program_path);
    Ok(command)
}

/// Replaces this process with the program that `build_command` put in `arguments`. Returns only on
/// an error.
pub fn exec_on_host(mut arguments: impl Iterator<Item = OsString>) -> io::Error {
    let (Some(temp_directory), Some(program)) = (arguments.next(), arguments.next()) else {
        return io::ErrorKind::InvalidInput.into();
    };
    if let Err(error) = std::os::unix::fs::chroot(MOUNT_POINT) {
        return error;
    }
    Command::new(program)
        .args(arguments)
        .current_dir("/")
        .envs([("PATH", HOST_SEARCH_PATH), ("HOME", "/root")])
        // `/host` is read-only.
        .env("TMPDIR", temp_directory)
        .exec()
}

/// Resolves `path` as a process would whose root directory is `root`. An absolute symbolic link
/// would otherwise lead out of `root`.
fn resolve_in_root(root: &Path, path: &Path) -> PathBuf {
    let list_reversed = |path: &Path| -> Vec<OsString> {
        let components = path.components().filter(|component| *component != Component::CurDir);
        components.rev().map(|component| component.as_os_str().into()).collect()
    };
    let mut resolved = root.to_owned();
    let mut remaining = list_reversed(path);
    let mut symlink_count = 0;
    while let Some(name) = remaining.pop() {
        if name == OsStr::new("/") || (name == OsStr::new("..") && resolved == root) {
            resolved = root.into();
        } else if name == OsStr::new("..") {
            resolved.pop();
        } else if symlink_count < MAX_SYMLINK_COUNT
            && let Ok(target) = fs::read_link(resolved.join(&name))
        {
            symlink_count += 1;
            remaining.extend(list_reversed(&target));
        } else {
            resolved.push(name);
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolve_in_root_keeps_links_and_parent_components_inside_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("volume1/docker")).unwrap();
        for (target, link) in
            [("/volume1/docker", "stack"), ("../../..", "volume1/up"), ("cycle", "cycle")]
        {
            std::os::unix::fs::symlink(target, root.path().join(link)).unwrap();
        }
        for (path, expected) in [
            ("/stack/compose.yml", "volume1/docker/compose.yml"),
            ("/stack/../other", "volume1/other"),
            ("/volume1/up/etc/fstab", "etc/fstab"),
            ("/../missing/./file", "missing/file"),
            ("/cycle", "cycle"),
        ] {
            assert_eq!(resolve_in_root(root.path(), Path::new(path)), root.path().join(expected));
        }
    }
}
