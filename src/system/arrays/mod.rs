//! Reads the state of disk arrays, from what the kernel and the tools have recorded.

mod btrfs;
pub mod mdstat;
pub mod snapraid;
pub mod unraid;
pub mod zfs;

use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    PerPathExecutor,
    collect::{Collected, MAX_LIST_LENGTH},
};
use crate::model::state::string_enum;

/// The `arrays` section of a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct ArraysSection {
    pub arrays: Vec<ArrayReport>,
}

string_enum! {
    ArrayKind {
        Mdraid = "mdraid",
        Unraid = "Unraid",
        Zfs = "ZFS",
        Btrfs = "Btrfs",
        Snapraid = "SnapRAID",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArrayHealth {
    Healthy,
    /// The data is available, with less redundancy than configured.
    Degraded,
    /// The data is not available.
    Failed,
}

/// One array. An absent value is one that its kind does not record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayReport {
    pub kind: ArrayKind,
    /// What the kind's commands take: a device, a pool, a mount point or a configuration file.
    pub name: String,
    /// `None` if it could not be read.
    pub health: Option<ArrayHealth>,
    #[serde(default)]
    pub faulty_members: Vec<String>,
    /// The progress of a running rebuild, from 0 to 1.
    pub rebuild_ratio: Option<f64>,
    /// The sum of the members' read, write and checksum errors.
    pub error_count: Option<u64>,
    /// The number of blocks or files that a scrub found damaged, and that are not repaired.
    pub damaged_count: Option<u64>,
    /// Whether its scrubs are recorded, and it has the redundancy to need them.
    #[serde(default)]
    pub expects_scrub: bool,
    /// When a scrub last finished. A running scrub counts from its start.
    pub scrubbed_at: Option<Timestamp>,
    /// When parity was last written, for a kind that updates it only on request.
    pub synced_at: Option<Timestamp>,
    #[serde(default)]
    pub is_sync_incomplete: bool,
    /// Whether it is a filesystem on one device, which has error counters but is no array.
    #[serde(default)]
    pub is_single_device: bool,
    pub read_error: Option<String>,
}

impl ArrayReport {
    pub fn new(kind: ArrayKind, name: impl Into<String>, health: Option<ArrayHealth>) -> Self {
        Self {
            kind,
            name: name.into(),
            health,
            faulty_members: Vec::new(),
            rebuild_ratio: None,
            error_count: None,
            damaged_count: None,
            expects_scrub: false,
            scrubbed_at: None,
            synced_at: None,
            is_sync_incomplete: false,
            is_single_device: false,
            read_error: None,
        }
    }

    fn from_error(kind: ArrayKind, name: impl Into<String>, error: String) -> Self {
        Self { read_error: Some(error), ..Self::new(kind, name, None) }
    }

    /// Sets `faulty_members`. A healthy array that has any is degraded.
    fn with_faulty_members(self, faulty_members: Vec<String>) -> Self {
        let is_degraded = !faulty_members.is_empty() && self.health != Some(ArrayHealth::Failed);
        Self {
            health: if is_degraded { Some(ArrayHealth::Degraded) } else { self.health },
            faulty_members,
            ..self
        }
    }
}

pub async fn collect(executor: &PerPathExecutor) -> Collected<ArraysSection> {
    let (mdraid, zfs, btrfs, snapraid) = tokio::join!(
        executor.run(Path::new(mdstat::FILE), mdstat::read_arrays),
        zfs::read_pools(),
        btrfs::read_filesystems(executor),
        snapraid::read_arrays(executor),
    );
    let arrays = [mdraid, zfs, btrfs, snapraid].into_iter().flatten().take(MAX_LIST_LENGTH);
    Ok(ArraysSection { arrays: arrays.collect() })
}

/// Returns the first percentage in `text`, as a ratio.
fn find_ratio(text: &str) -> Option<f64> {
    let number = text.split_once('%')?.0.rsplit([' ', '=']).next()?;
    Some(number.parse::<f64>().ok().filter(|percent| percent.is_finite())? / 100.0)
}

fn parse_unix_time(seconds: &str) -> Option<Timestamp> {
    Timestamp::from_second(seconds.parse().ok().filter(|&seconds| seconds > 0)?).ok()
}

fn sum_counts(counts: impl Iterator<Item = u64>) -> Option<u64> {
    counts.reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FRAGMENT_PATTERN: &str = "(md0 : |active |raid1 |sda\\[1\\]\\(F\\) |\\[2/1\\] |recovery = |1e999%|  pool: | state: |  scan: |config:|errors: |\tsda |ONLINE |9{20}K |on Sun |mdState=|rdevStatus.1=|info_time:|summary:has_bad:|[0-9:=|é ]|\n){0,40}";

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn parsers_on_arbitrary_fragments_return_serializable_reports(text in FRAGMENT_PATTERN) {
            let arrays = [
                mdstat::parse_arrays(&text, false),
                zfs::parse_status(&text),
                vec![unraid::parse_array(&text), snapraid::parse_status("conf", &text)],
            ].concat();
            let json = serde_json::to_string(&arrays).unwrap();
            prop_assert_eq!(serde_json::from_str::<Vec<ArrayReport>>(&json).unwrap().len(), arrays.len());
        }
    }
}
