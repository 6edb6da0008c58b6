//! Verifies that a directory is on its expected mount.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::{
    checks::{RunContext, common::results::resource_exhausted_result},
    config::DirectoryPath,
    model::{CheckResult, Diagnosis, StateReason},
    system::{
        host,
        mounts::{self, Mount, MountLookupError, MountedPath},
    },
    util::{format_root_cause, shell_quote},
};

/// Identifies a mount across reboots. Device names and numbers are excluded because they change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountIdentity {
    mount_point: String,
    filesystem_type: String,
    /// The mounted path within the filesystem. In a container the mount point is always mounted, so
    /// only this field identifies the source.
    root: String,
}

impl MountIdentity {
    /// Whether `mount` is mounted below this mount's mount point.
    fn is_ancestor_of(&self, mount: &Mount) -> bool {
        mount
            .mount_point
            .ancestors()
            .skip(1)
            .any(|ancestor| ancestor == Path::new(&self.mount_point))
    }
}

impl From<&Mount> for MountIdentity {
    fn from(mount: &Mount) -> Self {
        // The subvolume changes with each rollback, and the NFS version with an upgrade.
        let root = if mount.filesystem_type == "btrfs" { Path::new("/") } else { &mount.root };
        let filesystem_type =
            if mount.filesystem_type == "nfs4" { "nfs" } else { &mount.filesystem_type };
        Self {
            mount_point: mount.mount_point.display().to_string(),
            filesystem_type: filesystem_type.into(),
            root: root.display().to_string(),
        }
    }
}

/// The mount that a directory must be on.
pub enum ExpectedMount<'a> {
    /// The mount point in the configuration.
    Declared(&'a DirectoryPath),
    /// The directory was discovered as a mount point, so any other mount is the underlying
    /// filesystem.
    MountPoint,
    /// The last observed mount, if any. Any mount that `/etc/fstab` lists above the directory must
    /// be present too.
    Previous(Option<&'a MountIdentity>),
    /// The directory is the source of a container's bind mount, and must be on any mount that
    /// `/etc/fstab` lists above it.
    BindSource,
}

/// The reason why a directory cannot be used.
#[derive(Debug)]
pub enum MountError {
    NotFound,
    /// The directory is on `actual`, but `expected_by` (such as `/etc/fstab`) specifies `expected`.
    Unmounted {
        actual: Mount,
        expected: String,
        expected_by: &'static str,
    },
    /// The directory is on `actual`, but was last observed on `previous`.
    Moved {
        actual: Mount,
        previous: MountIdentity,
    },
    /// Opening the directory failed for another reason, such as a stale NFS handle.
    Inaccessible(io::Error),
    PermissionDenied,
    /// The mount table could not be read, or stackproof ran out of a system resource.
    LookupFailed(io::Error),
}

/// A directory with a mount error, and the declared `volume` whose state stores its mount.
#[derive(Clone, Copy)]
pub struct StoragePath<'a> {
    pub directory: &'a DirectoryPath,
    pub volume: &'a DirectoryPath,
}

/// Resolves the mount of `directory`, and returns an error unless it matches `expected`.
pub fn resolve_mount(
    directory: &Path,
    expected: ExpectedMount,
) -> Result<MountedPath, Box<MountError>> {
    // Discovered paths are the host's, and declared paths are this process's.
    let inspect_directory = match expected {
        ExpectedMount::MountPoint | ExpectedMount::BindSource => mounts::inspect_host_directory,
        ExpectedMount::Declared(_) | ExpectedMount::Previous(_) => mounts::inspect_directory,
    };
    let mounted_path = inspect_directory(directory).map_err(|lookup_error| match lookup_error {
        MountLookupError::Directory(error) if !host::is_resource_exhausted(&error) => {
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => MountError::NotFound,
                ErrorKind::PermissionDenied => MountError::PermissionDenied,
                _ => MountError::Inaccessible(error),
            }
        }
        MountLookupError::Directory(error) | MountLookupError::MountTable(error) => {
            MountError::LookupFailed(error)
        }
    })?;
    let build_unmounted_error = |expected: &Path, expected_by| MountError::Unmounted {
        actual: mounted_path.mount.clone(),
        expected: expected.display().to_string(),
        expected_by,
    };
    let mount_error = match expected {
        ExpectedMount::Declared(declared) => {
            let mount_point = declared.canonicalize().unwrap_or_else(|_| declared.to_path_buf());
            (mount_point != mounted_path.mount.mount_point)
                .then(|| build_unmounted_error(declared, "the configuration"))
        }
        ExpectedMount::MountPoint => (directory != mounted_path.mount.mount_point)
            .then(|| build_unmounted_error(directory, "the last discovery")),
        ExpectedMount::Previous(Some(previous))
            if *previous != MountIdentity::from(&mounted_path.mount) =>
        {
            Some(MountError::Moved {
                actual: mounted_path.mount.clone(),
                previous: previous.clone(),
            })
        }
        ExpectedMount::Previous(_) | ExpectedMount::BindSource => {
            mounts::find_missing_mount(&mounted_path)
                .map(|mount_point| build_unmounted_error(&mount_point, "/etc/fstab"))
        }
    };
    mount_error.map_or(Ok(mounted_path), |error| Err(error.into()))
}

impl<'a> From<&'a DirectoryPath> for StoragePath<'a> {
    fn from(directory: &'a DirectoryPath) -> Self {
        Self { directory, volume: directory }
    }
}

impl MountError {
    /// Returns the result for the check that is responsible for reporting this error.
    pub fn into_result(self, storage_path: StoragePath, context: &RunContext) -> CheckResult {
        match &self {
            Self::LookupFailed(error) if host::is_resource_exhausted(error) => {
                resource_exhausted_result(&format_root_cause(error))
            }
            Self::PermissionDenied | Self::LookupFailed(_) => {
                self.into_unverified_result(storage_path, context)
            }
            Self::Moved { actual, previous } if previous.is_ancestor_of(actual) => {
                CheckResult::warn(self.into_diagnosis(storage_path, context))
            }
            _ => CheckResult::fail(self.into_diagnosis(storage_path, context)),
        }
    }

    /// Returns the `unverified` result for a check that only depends on the directory.
    pub fn into_unverified_result(
        self,
        storage_path: StoragePath,
        context: &RunContext,
    ) -> CheckResult {
        let reason = if matches!(self, Self::PermissionDenied) {
            StateReason::Permission
        } else {
            StateReason::Unavailable
        };
        CheckResult::unverified(reason, self.into_diagnosis(storage_path, context))
    }

    fn into_diagnosis(
        self,
        StoragePath { directory, volume }: StoragePath,
        context: &RunContext,
    ) -> Diagnosis {
        const WRONG_DISK_MEANING: &str =
            "The directory's files are missing, and new files go to the wrong disk";
        let describe_mount =
            |mount: &Mount| format!("{} ({})", mount.mount_point.display(), mount.filesystem_type);
        let quoted_path = shell_quote(directory);
        let forget_command = format!(
            "`{} forget --subject {}`",
            context.resources.command_prefix,
            shell_quote(volume)
        );
        let (observed, meaning, remedy) = match self {
            Self::NotFound => (
                format!("There is no directory at {directory}"),
                "Reads and writes at this path fail. Most often, the disk is not mounted",
                "Mount the disk, for example with `sudo mount -a`, or correct the path".into(),
            ),
            Self::Unmounted { actual, expected, expected_by } => (
                format!(
                    "{directory} is on {}, but {expected_by} puts it on {expected}",
                    describe_mount(&actual)
                ),
                WRONG_DISK_MEANING,
                format!(
                    "Mount the filesystem with `sudo mount {}`, then restart the containers that use it",
                    shell_quote(expected)
                ),
            ),
            Self::Moved { actual, previous } if previous.is_ancestor_of(&actual) => (
                format!(
                    "{directory} is on a new mount, {}, and was last seen on {}",
                    describe_mount(&actual),
                    previous.mount_point
                ),
                "The new mount hides any files that were in the directory",
                format!("If the new mount is intended, run {forget_command}"),
            ),
            Self::Moved { actual, previous } => (
                format!(
                    "{directory} is on {}, and was last seen on {} ({})",
                    describe_mount(&actual),
                    previous.mount_point,
                    previous.filesystem_type
                ),
                WRONG_DISK_MEANING,
                format!(
                    "Mount the filesystem with `sudo mount {}`, then restart the containers that use it. \
                     If you moved it on purpose, run {forget_command}",
                    shell_quote(previous.mount_point)
                ),
            ),
            Self::Inaccessible(error) => (
                format!("{directory} cannot be opened: {}", format_root_cause(&error)),
                "The underlying disk or network share is unavailable",
                format!(
                    "Check the disk or NAS, then remount it; `findmnt -T {quoted_path}` shows the source"
                ),
            ),
            Self::PermissionDenied => (
                format!("stackproof cannot access {directory}: permission denied"),
                "The directory may be healthy, but cannot be checked",
                "Run stackproof as a user with access to the directory".into(),
            ),
            Self::LookupFailed(error) => (
                format!(
                    "Could not determine which mount {directory} is on: {}",
                    format_root_cause(&error)
                ),
                "A missing disk would go unnoticed",
                "Run stackproof where it can read /proc/self/mountinfo".into(),
            ),
        };
        Diagnosis { observed, meaning: meaning.into(), remedy }
    }
}

#[cfg(test)]
mod tests {
    use super::{MountError::*, *};
    use crate::checks::{
        storage::test_support::{build_directory_path, build_mount},
        test_support::{assert_result, build_run_context},
    };

    #[test]
    fn mount_error_into_result_fails_if_directory_is_unusable() {
        let build_moved_error = |from, to| Moved {
            previous: MountIdentity::from(&build_mount(from)),
            actual: build_mount(to),
        };
        let unmounted_error =
            Unmounted { actual: build_mount("/"), expected: "/data".into(), expected_by: "fstab" };
        let exhausted_error = LookupFailed(nix::errno::Errno::EMFILE.into());
        let directory = build_directory_path("/data");
        for (error, expected_state, expected_text) in [
            (NotFound, "fail", "no directory at /data"),
            (unmounted_error, "fail", "fstab puts it on /data"),
            (build_moved_error("/data", "/"), "fail", "last seen on /data"),
            (build_moved_error("/", "/data"), "warn", "on a new mount"),
            (Inaccessible(io::Error::other("stale handle")), "fail", "stale handle"),
            (PermissionDenied, "unverified/permission", "permission denied"),
            (LookupFailed(io::Error::other("no /proc")), "unverified/unavailable", "no /proc"),
            (exhausted_error, "unverified/unavailable", "could not run"),
        ] {
            let result = error.into_result((&directory).into(), &build_run_context());
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn mount_identity_ignores_nfs_version_and_btrfs_subvolume() {
        let build_identity = |filesystem_type: &str, root: &str| {
            let filesystem_type = filesystem_type.into();
            MountIdentity::from(&Mount {
                filesystem_type,
                root: root.into(),
                ..build_mount("/data")
            })
        };
        for (before, after, expected_is_equal) in [
            (build_identity("nfs", "/"), build_identity("nfs4", "/"), true),
            (build_identity("btrfs", "/@1"), build_identity("btrfs", "/@2"), true),
            (build_identity("ext4", "/tv"), build_identity("ext4", "/mnt/tv"), false),
            (build_identity("ext4", "/"), build_identity("xfs", "/"), false),
        ] {
            assert_eq!(before == after, expected_is_equal, "{before:?} and {after:?}");
        }
    }
}
