//! The commands and formats of Borg 1.2 and 1.4.

use std::{borrow::Cow, ffi::OsString, path::Path, sync::LazyLock};

use async_trait::async_trait;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use regex::Regex;
use serde::Deserialize;

use super::{
    BackupProgram, BackupResult, ListingParser, Repository, RepositoryConfig, Snapshot,
    SnapshotFile,
};
use crate::system::host_root;

pub struct Borg;

#[derive(Deserialize)]
struct ArchiveList {
    archives: Vec<ArchiveEntry>,
}

#[derive(Deserialize)]
struct ArchiveEntry {
    name: String,
    start: String,
    #[serde(default)]
    hostname: String,
}

/// A line of `borg list --json-lines`.
#[derive(Deserialize)]
struct ItemEntry<'a> {
    #[serde(borrow)]
    r#type: Cow<'a, str>,
    path: String,
    size: u64,
    #[serde(borrow)]
    mtime: Cow<'a, str>,
}

#[async_trait]
impl BackupProgram for Borg {
    fn name(&self) -> &'static str {
        "borg"
    }

    fn build_environment(
        &self,
        config: &RepositoryConfig,
        cache_directory: &str,
    ) -> Vec<(&'static str, String)> {
        let password =
            config.password.as_ref().map(|password| ("BORG_PASSPHRASE", password.expose().into()));
        let variables = [
            ("BORG_REPO", config.repository.expose().into()),
            // Sharing the backup job's directories would share their locks and replay protection.
            ("BORG_CACHE_DIR", cache_directory.into()),
            ("BORG_SECURITY_DIR", format!("{cache_directory}/security")),
            ("BORG_UNKNOWN_UNENCRYPTED_REPO_ACCESS_IS_OK", "yes".into()),
            ("BORG_RSH", "ssh -o BatchMode=yes".into()),
        ];
        variables.into_iter().chain(password).collect()
    }

    /// Even a shared lock makes a `borg create` that starts meanwhile fail.
    fn list_global_arguments(&self, _: &RepositoryConfig) -> &'static [&'static str] {
        &["--bypass-lock"]
    }

    /// The lock of a remote repository cannot be seen without taking it.
    async fn is_locked(&self, repository: &Repository) -> BackupResult<bool> {
        let Some(lock_path) = repository
            .config
            .repository
            .get_local_path()
            .map(|path| Path::new(path).join("lock.exclusive"))
        else {
            return Ok(false);
        };
        let is_present = tokio::task::spawn_blocking(|| host_root::resolve(lock_path).exists());
        Ok(is_present.await.unwrap_or_default())
    }

    async fn list_snapshots(&self, repository: &Repository) -> BackupResult<Vec<Snapshot>> {
        let output = repository.capture(&["list", "--json", "--format={hostname}"]).await?;
        let to_snapshot = |archive: ArchiveEntry| Snapshot {
            taken_at: parse_time(&archive.start),
            host: archive.hostname,
            sources: vec![get_undated_name(&archive.name).into()],
            id: archive.name,
        };
        Ok(serde_json::from_str::<ArchiveList>(&output)?
            .archives
            .into_iter()
            .map(to_snapshot)
            .collect())
    }

    fn build_listing(&self, snapshot: &Snapshot) -> (Vec<String>, ListingParser) {
        let parse_line = |line: &[u8], index| {
            let item: ItemEntry = serde_json::from_slice(line)?;

            Ok((item.r#type == "-").then(|| SnapshotFile {
                index,
                // Borg prints each byte that is not UTF-8 as a question mark.
                has_exact_path: !item.path.contains('?'),
                original_path: Path::new("/").join(&item.path),
                stored_path: item.path.into(),
                size_bytes: item.size,
                modified_at: parse_time(&item.mtime),
            }))
        };
        let arguments =
            ["list", "--json-lines", "--format={size}{mtime}", &format_location(snapshot)];
        (arguments.map(String::from).into(), Box::new(parse_line))
    }

    fn build_restore(&self, snapshot: &Snapshot, files: &[SnapshotFile]) -> (Vec<OsString>, usize) {
        // Borg 1.2 reports a full-path pattern (`pf:`) as unmatched even if it matches.
        let to_pattern = |file: &SnapshotFile| {
            OsString::from_iter(["pp:".as_ref(), file.stored_path.as_os_str()])
        };
        let command = ["extract", "--stdout", &format_location(snapshot)].map(OsString::from);
        (command.into_iter().chain(files.iter().map(to_pattern)).collect(), files.len())
    }
}

/// Borg expands placeholders such as `{now}` in a location.
fn format_location(snapshot: &Snapshot) -> String {
    format!("::{}", snapshot.id.replace('{', "{{").replace('}', "}}"))
}

/// Borg prints local times, and runs with the time zone UTC.
fn parse_time(text: &str) -> Timestamp {
    text.parse::<DateTime>().and_then(|time| TimeZone::UTC.to_timestamp(time)).unwrap_or_default()
}

/// Returns the part of `name` before its date, or else after it, which the archives of one job
/// share. All other names count as one job.
fn get_undated_name(name: &str) -> &str {
    static DATE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[-_. ]?(?:[0-9]{4}[-_.]?[0-9]{2}[-_.]?[0-9]{2}|[0-9]{2}[-_.][0-9]{2}[-_.][0-9]{4})(?:T[0-9])?[-_.: 0-9]*").expect("the pattern is a constant")
    });
    let parts = DATE_PATTERN.find(name).map(|date| [&name[..date.start()], &name[date.end()..]]);
    parts.into_iter().flatten().find(|part| !part.is_empty()).unwrap_or("unnamed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn get_undated_name_removes_usual_date_formats() {
        for (name, expected) in [
            ("nas-2027-01-09T03:30:34.5", "nas"),
            ("pi4_db_20270109", "pi4_db"),
            ("home 09.01.2027", "home"),
            ("2027-01-09T03:30-docs", "docs"),
            ("Monday", "unnamed"),
        ] {
            assert_eq!(get_undated_name(name), expected);
        }
    }
}
