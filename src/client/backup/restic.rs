//! The commands and formats of restic 0.14 and later.

use std::{
    borrow::Cow,
    cmp::Reverse,
    ffi::OsString,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    BackupProgram, BackupResult, ListingParser, Repository, RepositoryConfig, Snapshot,
    SnapshotFile,
};

/// An exclusive lock excludes all others, so further ones are left over from killed backups.
const MAX_INSPECTED_LOCK_COUNT: usize = 5;

pub struct Restic;

#[derive(Deserialize)]
struct SnapshotEntry {
    id: String,
    time: Timestamp,
    #[serde(default)]
    hostname: String,
    paths: Vec<String>,
}

#[derive(Deserialize)]
struct LockEntry {
    #[serde(default)]
    exclusive: bool,
}

/// A line of `restic ls --json`. The first describes the snapshot, and has none of these fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeEntry<'a> {
    #[serde(borrow)]
    r#type: Cow<'a, str>,
    path: PathBuf,
    size: u64,
    #[serde(borrow)]
    mtime: Cow<'a, str>,
}

#[async_trait]
impl BackupProgram for Restic {
    fn name(&self) -> &'static str {
        "restic"
    }

    fn build_environment(
        &self,
        config: &RepositoryConfig,
        cache_directory: &str,
    ) -> Vec<(&'static str, String)> {
        let password =
            config.password.as_ref().map(|password| ("RESTIC_PASSWORD", password.expose().into()));
        [
            ("RESTIC_REPOSITORY", config.repository.expose().into()),
            ("RESTIC_CACHE_DIR", cache_directory.into()),
        ]
        .into_iter()
        .chain(password)
        .collect()
    }

    fn list_global_arguments(&self, config: &RepositoryConfig) -> &'static [&'static str] {
        match config.repository.get_local_path() {
            Some(_) => &["--no-lock", "--quiet", "--no-cache"],
            None => &["--no-lock", "--quiet"],
        }
    }

    async fn is_locked(&self, repository: &Repository) -> BackupResult<bool> {
        let lock_ids = repository.capture(&["list", "locks"]).await?;
        for id in lock_ids.lines().take(MAX_INSPECTED_LOCK_COUNT) {
            // A running backup replaces its lock every few minutes.
            if let Ok(lock) = repository.capture(&["cat", "lock", "--", id]).await
                && serde_json::from_str::<LockEntry>(&lock)?.exclusive
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn list_snapshots(&self, repository: &Repository) -> BackupResult<Vec<Snapshot>> {
        let entries: Option<Vec<SnapshotEntry>> =
            serde_json::from_str(&repository.capture(&["snapshots", "--json"]).await?)?;
        let to_snapshot = |entry: SnapshotEntry| Snapshot {
            id: entry.id,
            taken_at: entry.time,
            host: entry.hostname,
            sources: entry.paths,
        };
        Ok(entries.into_iter().flatten().map(to_snapshot).collect())
    }

    fn build_listing(&self, snapshot: &Snapshot) -> (Vec<String>, ListingParser) {
        let roots = SnapshotRoots::new(&snapshot.sources);
        let parse_line = move |line: &[u8], index| {
            let node: NodeEntry = serde_json::from_slice(line)?;
            Ok((node.r#type == "file").then(|| SnapshotFile {
                index,
                has_exact_path: !node.path.to_string_lossy().contains(char::REPLACEMENT_CHARACTER),
                original_path: roots.find_original_path(&node.path),
                stored_path: node.path,
                size_bytes: node.size,
                modified_at: node.mtime.parse().unwrap_or_default(),
            }))
        };
        (["ls", "--json", "--", &snapshot.id].map(String::from).into(), Box::new(parse_line))
    }

    fn build_restore(&self, snapshot: &Snapshot, files: &[SnapshotFile]) -> (Vec<OsString>, usize) {
        let paths = files.iter().take(1).map(|file| file.stored_path.clone().into());
        (["dump", "--", &snapshot.id].map(OsString::from).into_iter().chain(paths).collect(), 1)
    }
}

/// Maps the paths in a snapshot to the original ones. restic records each source as an absolute
/// path, but stores its files under the path as it was typed, which may be any suffix of that.
struct SnapshotRoots {
    /// Pairs of a possible stored path and its source, most likely first.
    candidates: Vec<(PathBuf, PathBuf)>,
}

impl SnapshotRoots {
    fn new(sources: &[String]) -> Self {
        let mut candidates = Vec::new();
        for source in sources.iter().map(Path::new) {
            for working_directory in source.ancestors() {
                let suffix = source.strip_prefix(working_directory).unwrap_or(source);
                candidates.push((Path::new("/").join(suffix), source.to_owned()));
            }
        }
        candidates.sort_by_key(|(stored, source)| {
            (stored != source, Reverse(stored.components().count()))
        });
        Self { candidates }
    }

    fn find_original_path(&self, stored_path: &Path) -> PathBuf {
        let map_path = |(stored, source): &(PathBuf, PathBuf)| {
            Some(source.join(stored_path.strip_prefix(stored).ok()?))
        };
        self.candidates
            .iter()
            .find_map(map_path)
            .map_or_else(|| stored_path.into(), |path| path.components().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_original_path_undoes_relative_sources() {
        for (sources, stored_path, expected) in [
            (&["/srv/app", "/app"][..], "/app/db", "/app/db"),
            (&["/srv/app", "/etc"], "/app/db", "/srv/app/db"),
            (&["/srv/app"], "/config/db", "/srv/app/config/db"),
            (&["/srv/app/dump.sql"], "/dump.sql", "/srv/app/dump.sql"),
            (&["/"], "/etc/fstab", "/etc/fstab"),
        ] {
            let roots =
                SnapshotRoots::new(&Vec::from_iter(sources.iter().map(|&source| source.into())));
            assert_eq!(roots.find_original_path(Path::new(stored_path)).to_str(), Some(expected));
        }
    }
}
