//! Compaction of sled's log, because sled reclaims little of the space of old records.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use super::db::{Db, require_free_space};
use crate::util::format_root_cause;

/// The log may grow to this multiple of its live bytes, plus `SLACK_BYTES`. A compacted log is
/// about twice its live bytes.
const MAX_SPACE_AMPLIFICATION: u64 = 4;
const SLACK_BYTES: u64 = 4 << 20;

/// Decides when to compact the log.
pub(super) struct CompactionPolicy {
    /// The total size of the current records.
    live_bytes: u64,
    /// After an ineffective compaction, the size that the log must exceed before the next attempt.
    retry_threshold_bytes: u64,
}

impl CompactionPolicy {
    pub fn new(live_bytes: u64) -> Self {
        Self { live_bytes, retry_threshold_bytes: 0 }
    }

    pub fn record_growth(&mut self, growth_bytes: i64) {
        self.live_bytes = self.live_bytes.saturating_add_signed(growth_bytes);
    }

    /// Returns `db`, or `None` if it was closed for compaction.
    pub fn compact_if_needed(&mut self, db: Db, directory: &Path) -> Option<Db> {
        let max_log_bytes = MAX_SPACE_AMPLIFICATION * self.live_bytes + SLACK_BYTES;
        if db.size_bytes() <= max_log_bytes.max(self.retry_threshold_bytes) {
            return Some(db);
        }
        let temp_directory = directory.with_extension("copy");
        fs::remove_dir_all(&temp_directory).ok();
        let old_size = db.size_bytes();
        let new_size = require_free_space(directory, max_log_bytes)
            .and_then(|()| rewrite_log(db, directory, &temp_directory));
        let new_size = new_size.inspect_err(|error| {
            tracing::info!(error = format_root_cause(error), "store compaction failed")
        });
        fs::remove_dir_all(&temp_directory).ok();
        self.retry_threshold_bytes = Some(new_size.unwrap_or(old_size))
            .filter(|&size| size > max_log_bytes)
            .map_or(0, |size| 2 * size);
        None
    }
}

/// Replaces the log with a compacted copy, and returns the copy's size in bytes. A kill at any
/// point leaves either log, and both contain the same records.
fn rewrite_log(db: Db, directory: &Path, temp_directory: &Path) -> io::Result<u64> {
    let size = db.copy_to(temp_directory)?;
    drop(db);
    // A snapshot only speeds up reading the log, and is invalid for any other log.
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("snap.") {
            fs::remove_file(entry.path())?;
        }
    }
    File::open(directory)?.sync_all()?;
    fs::rename(temp_directory.join("db"), directory.join("db"))?;
    File::open(directory)?.sync_all()?;
    Ok(size)
}
