//! The `backups` section.

use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{DirectoryPath, validate::ValidationError};
use crate::{
    client::backup::{BackupProgram, Borg, RepositoryConfig, Restic},
    config_types::{ConfigDuration, Id, scalars::Size, yaml::PathSegment},
};

/// A backup repository. It has exactly one of `restic` and `borg`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackupConfig {
    /// The subject of its findings.
    pub id: Id,
    pub restic: Option<RepositoryConfig>,
    pub borg: Option<RepositoryConfig>,
    /// The age above which the newest snapshot of a host and path fails. Default: 2d.
    #[serde(default = "default_max_age")]
    pub max_age: ConfigDuration,
    /// The most data that one restore test reads. Default: 100MiB.
    #[serde(default = "default_sample_size")]
    pub sample_size: Size,
    /// The hosts, paths or `HOST:PATH` pairs that are no longer backed up.
    #[serde(default)]
    pub ignore: Vec<String>,
    /// For a backup program that runs in a container, its directories and where they are on the host.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, DirectoryPath>", skip_serializing)]
    pub paths: BTreeMap<PathBuf, DirectoryPath>,
}

fn default_max_age() -> ConfigDuration {
    ConfigDuration(Duration::from_hours(48))
}

fn default_sample_size() -> Size {
    Size(100 << 20)
}

impl BackupConfig {
    /// Returns `None` unless exactly one program is configured.
    pub fn get_repository(&self) -> Option<(&'static dyn BackupProgram, &RepositoryConfig)> {
        match (&self.restic, &self.borg) {
            (Some(repository), None) => Some((&Restic, repository)),
            (None, Some(repository)) => Some((&Borg, repository)),
            _ => None,
        }
    }

    /// Returns where the file that was backed up from `original_path` is on the host.
    pub fn to_live_path(&self, original_path: &Path) -> PathBuf {
        let map_path = |(from, to): (&PathBuf, &DirectoryPath)| {
            Some(to.join(original_path.strip_prefix(from).ok()?))
        };
        // A directory sorts after its parent, so the last match is the most specific.
        self.paths.iter().rev().find_map(map_path).unwrap_or_else(|| original_path.into())
    }
}

pub(super) fn validate(backups: &[BackupConfig]) -> Result<(), ValidationError> {
    let mut ids = HashSet::new();
    for (index, backup) in backups.iter().enumerate() {
        let message = if !ids.insert(&backup.id) {
            "another backup has the same id"
        } else if backup.get_repository().is_none() {
            "a backup needs exactly one of `restic` and `borg`"
        } else if backup.sample_size.0 == 0 {
            "sample_size must be more than 0"
        } else if backup.paths.keys().any(|path| path.is_relative()) {
            "each key of `paths` must be an absolute path"
        } else {
            continue;
        };
        return Err((vec!["backups".into(), PathSegment::Index(index)], message.into()));
    }
    Ok(())
}
