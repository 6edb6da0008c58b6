//! SnapRAID arrays, from their configuration files and `snapraid status`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Mutex,
};

use jiff::Timestamp;

use super::{ArrayHealth, ArrayKind, ArrayReport, parse_unix_time};
use crate::{
    system::{
        PerPathExecutor,
        collect::{CollectError, read_host_file, read_modified_time, run_collector},
        host_root, mounts,
    },
    util::lock,
};

const CONFIG_FILES: [&str; 2] = ["/etc/snapraid.conf", "/usr/local/etc/snapraid.conf"];
/// Where OpenMediaVault keeps one file for each array.
const CONFIG_DIRECTORY: &str = "/etc/snapraid";

/// The last status of each array, by configuration file. `snapraid status` reads a whole content
/// file, which may be on a sleeping disk, so it runs again only after that file has changed.
static STATUS_CACHE: Mutex<BTreeMap<String, ArrayReport>> = Mutex::new(BTreeMap::new());

/// What the files of one array show.
struct ArrayFiles {
    config_file: String,
    /// When the newest content file was written.
    written_at: Option<Timestamp>,
    missing_members: Vec<String>,
}

pub async fn read_arrays(executor: &PerPathExecutor) -> Vec<ArrayReport> {
    let mut arrays = Vec::new();
    for files in executor.run(Path::new(CONFIG_DIRECTORY), list_arrays).await {
        arrays.push(match files.written_at {
            Some(_) => read_status(&files).await.with_faulty_members(files.missing_members),
            None => ArrayReport::from_error(
                ArrayKind::Snapraid,
                files.config_file,
                "it has no content file, which a sync writes".into(),
            ),
        });
    }
    arrays
}

fn list_arrays() -> Vec<ArrayFiles> {
    let entries = host_root::resolve(CONFIG_DIRECTORY).read_dir().into_iter().flatten().flatten();
    let config_files = entries
        .map(|entry| Path::new(CONFIG_DIRECTORY).join(entry.file_name()))
        .filter(|file| file.extension().is_some_and(|extension| extension == "conf"))
        .chain(CONFIG_FILES.map(PathBuf::from));
    let config_files: BTreeSet<_> =
        config_files.map(|file| host_root::canonicalize(&file)).collect();
    config_files.iter().filter_map(|file| inspect_files(file)).collect()
}

/// An unmounted disk leaves an empty directory on the system's own filesystem.
fn is_mounted(directory: &str) -> bool {
    let Ok(path) = mounts::inspect_host_directory(Path::new(directory)) else { return false };
    let is_on_system =
        path.mount.mount_point == Path::new("/") || path.mount.filesystem_type == "tmpfs";
    let is_empty = || {
        host_root::resolve(directory).read_dir().is_ok_and(|mut entries| entries.next().is_none())
    };
    mounts::find_missing_mount(&path).is_none()
        && !(is_on_system && path.path != path.mount.mount_point && is_empty())
}

/// Returns `None` for an example configuration, which has neither a content file nor a data disk.
fn inspect_files(config_file: &Path) -> Option<ArrayFiles> {
    fn split_word(text: &str) -> Option<(&str, &str)> {
        text.trim().split_once([' ', '\t']).map(|(word, rest)| (word, rest.trim()))
    }
    let mut written_at = None;
    let mut missing_members = Vec::new();
    let mut has_data_disk = false;
    for (key, value) in read_host_file(config_file).ok()?.lines().filter_map(split_word) {
        match key {
            "content" => written_at = written_at.max(read_modified_time(value)),
            "data" | "disk" => {
                let Some((name, directory)) = split_word(value) else { continue };
                if is_mounted(directory) {
                    has_data_disk = true;
                } else {
                    missing_members.push(format!("{name} at {directory}"));
                }
            }
            _ if key.ends_with("parity") && !key.starts_with('#') => {
                // Parity can be split over several files, of which the first always exists.
                let first_file = value.split(',').next().unwrap_or(value);
                missing_members.extend(
                    read_modified_time(first_file)
                        .is_none()
                        .then(|| format!("{key} at {first_file}")),
                );
            }
            _ => {}
        }
    }
    (written_at.is_some() || has_data_disk).then(|| ArrayFiles {
        config_file: config_file.display().to_string(),
        written_at,
        missing_members,
    })
}

async fn read_status(ArrayFiles { config_file, written_at, .. }: &ArrayFiles) -> ArrayReport {
    let cached = lock(&STATUS_CACHE).get(config_file).cloned();
    if let Some(array) = cached.filter(|array| array.synced_at == *written_at) {
        return array;
    }
    // Taking the lock would make a sync that starts meanwhile fail, and probing devices can wake them.
    let arguments = [
        "--test-skip-lock",
        "--test-skip-device",
        "--test-skip-self",
        "--conf",
        config_file,
        "--log",
        ">&1",
        "status",
    ];
    match run_collector("snapraid", &arguments).await {
        Ok(output) => {
            let array =
                ArrayReport { synced_at: *written_at, ..parse_status(config_file, &output) };
            lock(&STATUS_CACHE).insert(config_file.clone(), array.clone());
            array
        }
        Err(CollectError::Failed(error) | CollectError::NotApplicable(error)) => {
            ArrayReport::from_error(ArrayKind::Snapraid, config_file, error)
        }
    }
}

/// Parses the log lines in `output`, such as `summary:has_bad:3:10:12`.
pub fn parse_status(config_file: &str, output: &str) -> ArrayReport {
    let get_count = |tag: &str| {
        output
            .lines()
            .find_map(|line| line.strip_prefix(tag)?.split(':').next()?.parse::<u64>().ok())
    };
    let list_block_times = |suffix: &'static str| {
        let lines = output
            .lines()
            .filter_map(move |line| line.strip_prefix("info_time:")?.strip_suffix(suffix));
        lines.filter_map(|line| parse_unix_time(line.split(':').next()?))
    };
    let damaged_count = get_count("summary:has_bad:");
    ArrayReport {
        damaged_count,
        expects_scrub: true,
        // The first sync read every block, so an array that was never scrubbed counts from then.
        scrubbed_at: list_block_times(":scrubbed").max().or_else(|| list_block_times(":new").min()),
        is_sync_incomplete: get_count("summary:has_unsynced:").is_some_and(|count| count > 0),
        read_error: damaged_count.is_none().then(|| "`snapraid status` printed no summary".into()),
        ..ArrayReport::new(
            ArrayKind::Snapraid,
            config_file,
            damaged_count.map(|_| ArrayHealth::Healthy),
        )
    }
}
