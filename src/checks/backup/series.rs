//! Groups snapshots by the host and the source that they are a backup of.

use std::{collections::BTreeMap, path::Path};

use crate::client::backup::Snapshot;

/// The latest snapshots of one host and source.
pub struct Series {
    /// `HOST:SOURCE`.
    pub name: String,
    source: String,
    pub newest: Snapshot,
    pub previous: Option<Snapshot>,
}

impl Series {
    /// Whether the file that was backed up from `original_path` belongs to this series. A snapshot
    /// with several sources belongs to several.
    pub fn contains(&self, original_path: &Path) -> bool {
        !self.source.starts_with('/') || original_path.starts_with(&self.source)
    }
}

/// Groups `snapshots`, which are newest first, and leaves out the series that `ignored` names.
pub fn group_snapshots(snapshots: &[Snapshot], ignored: &[String]) -> Vec<Series> {
    let is_ignored = |name: &str| {
        ignored.iter().any(|ignored| {
            ignored.trim_end_matches('/') == name.trim_end_matches('/') && !name.is_empty()
        })
    };
    let mut series_by_name = BTreeMap::<_, Series>::new();
    for snapshot in snapshots {
        for source in &snapshot.sources {
            let name = format!("{}:{source}", snapshot.host);
            if let Some(series) = series_by_name.get_mut(&name) {
                series.previous.get_or_insert_with(|| snapshot.clone());
            } else if ![&name, source, &snapshot.host].into_iter().any(|name| is_ignored(name)) {
                series_by_name.insert(
                    name.clone(),
                    Series {
                        name,
                        source: source.clone(),
                        newest: snapshot.clone(),
                        previous: None,
                    },
                );
            }
        }
    }
    series_by_name.into_values().collect()
}

/// Returns each distinct snapshot among `snapshots`.
pub fn deduplicate<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> Vec<&'a Snapshot> {
    BTreeMap::from_iter(snapshots.map(|snapshot| (&snapshot.id, snapshot))).into_values().collect()
}
