//! Mounted Btrfs filesystems, from sysfs and the scrub records of btrfs-progs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{ArrayHealth, ArrayKind, ArrayReport, find_ratio, parse_unix_time, sum_counts};
use crate::system::{
    PerPathExecutor,
    collect::{read_host_file, run_collector},
    host_root,
    mounts::{self, Mount},
};

const SYSFS_DIRECTORY: &str = "/sys/fs/btrfs";

pub async fn read_filesystems(executor: &PerPathExecutor) -> Vec<ArrayReport> {
    let mut filesystems = executor.run(Path::new(SYSFS_DIRECTORY), read_sysfs).await;
    for filesystem in filesystems.iter_mut().filter(|filesystem| filesystem.rebuild_ratio.is_some())
    {
        let status = run_collector("btrfs", &["replace", "status", "-1", &filesystem.name]).await;
        filesystem.rebuild_ratio =
            status.ok().as_deref().and_then(find_ratio).or(filesystem.rebuild_ratio);
    }
    filesystems
}

fn read_sysfs() -> Vec<ArrayReport> {
    let mut table = mounts::read_host_mount_table().unwrap_or_default();
    table.retain(|mount| mount.filesystem_type == "btrfs");
    table.sort_by_key(|mount| mount.mount_point.as_os_str().len());
    let read_mounted = |directory: PathBuf| {
        let is_member = |mount: &&Mount| {
            let device = host_root::canonicalize(Path::new(&mount.source));
            device.file_name().is_some_and(|name| directory.join("devices").join(name).is_symlink())
        };
        Some(read_filesystem(&directory, &table.iter().find(is_member)?.mount_point))
    };
    list_directory(Path::new(SYSFS_DIRECTORY)).into_iter().filter_map(read_mounted).collect()
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Reads the filesystem whose sysfs `directory` is named after its UUID.
fn read_filesystem(directory: &Path, mount_point: &Path) -> ArrayReport {
    let read_text = |file: PathBuf| fs::read_to_string(file).unwrap_or_default();
    let get_name =
        |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // `devinfo` exists from Linux 5.6, and its `error_stats` from 5.14.
    let devices = list_directory(&directory.join("devinfo"));
    let is_single_device = devices.len().max(list_directory(&directory.join("devices")).len()) == 1;
    let missing_devices =
        devices.iter().filter(|device| read_text(device.join("missing")).trim() == "1");
    let error_stats: String =
        devices.iter().map(|device| read_text(device.join("error_stats"))).collect();
    let is_known = is_single_device || !devices.is_empty();

    let scrub_status =
        read_host_file(format!("/var/lib/btrfs/scrub.status.{}", get_name(directory)))
            .unwrap_or_default();
    let list_scrub_values = |key: &'static str| {
        let records = scrub_status.lines().filter(|line| !line.contains("|canceled:1"));
        records.flat_map(|line| line.split('|')).filter_map(move |field| field.strip_prefix(key))
    };
    ArrayReport {
        rebuild_ratio: read_text(directory.join("exclusive_operation"))
            .contains("replace")
            .then_some(0.0),
        error_count: sum_counts(
            error_stats.split_whitespace().filter_map(|word| word.parse().ok()),
        ),
        damaged_count: sum_counts(
            list_scrub_values("uncorrectable_errors:").filter_map(|count| count.parse().ok()),
        ),
        expects_scrub: !is_single_device,
        scrubbed_at: list_scrub_values("t_start:").filter_map(parse_unix_time).max(),
        is_single_device,
        read_error: (!is_known)
            .then(|| "a kernel before Linux 5.6 does not show missing devices".into()),
        ..ArrayReport::new(
            ArrayKind::Btrfs,
            mount_point.to_string_lossy(),
            is_known.then_some(ArrayHealth::Healthy),
        )
        .with_faulty_members(
            missing_devices.map(|device| format!("device {}", get_name(device))).collect(),
        )
    }
}
