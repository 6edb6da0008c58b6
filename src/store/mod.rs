//! Versioned records on disk. The only user of sled.
//!
//! The state directory contains `store/`, and a `store.corrupt-TIME/` for each quarantined store.

mod blob;
mod compaction;
mod compressed;
mod db;
mod lock;
mod metadata;
pub mod migration;
mod table;
mod writer;

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use jiff::Timestamp;
use serde::Serialize;

use self::{blob::BlobStore, compaction::CompactionPolicy, db::Db, metadata::StoreMetadata};
use crate::util::format_root_cause;

pub use self::{
    compressed::{Compressed, Postcard},
    lock::Lock,
    table::{DynTable, Table, TableSet},
    writer::{WriteStatus, Writer},
};

/// The version of the record format.
pub const FORMAT_VERSION: u32 = 2;

/// The table that gets a record every minute. A commit of only that record is not counted, because
/// the count would triple the pages written. Its loss to corruption is therefore not detected.
pub const SAMPLE_TABLE: &str = "uptime";

const QUARANTINE_PREFIX: &str = "store.corrupt-";
/// Free space for the adjacent records that sled rewrites with a commit.
const HEADROOM_BYTES: u64 = 64 << 10;

/// Records to write or, where `None`, to remove.
pub type Changes = BTreeMap<String, Option<String>>;

/// An error opening a store. The store is left unmodified.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// A permission or I/O error.
    #[error("cannot read the store in {}: {}", .0.display(), format_root_cause(.1))]
    Unreadable(PathBuf, io::Error),
    /// The store has a newer format version.
    #[error(
        "the store in {} has format {}, and this stackproof reads up to {FORMAT_VERSION}; \
         upgrade stackproof, or use another --state-dir",
        .0.display(), .1
    )]
    UnsupportedFormat(PathBuf, u32),
}

/// An open store.
pub struct Store {
    lock: Lock,
    /// Opened for the first write, and again after a compaction, a failure or large writes.
    db: Option<Db>,
    commit_count: u64,
    compaction: CompactionPolicy,
    /// The changes that no commit has written yet.
    pending_changes: Changes,
    /// The inode of the database file, once that holds records.
    log_inode: Option<u64>,
    /// Set when the files were removed or replaced, until the owner has resent every record.
    is_lost: Arc<AtomicBool>,
}

impl Store {
    /// Calls `restore` with every record, possibly twice. `restore` returns `false` for an invalid
    /// record.
    ///
    /// A corrupt store is quarantined, and its readable records are copied to a new store.
    pub fn open(
        lock: Lock,
        mut restore: impl FnMut(&str, &[u8]) -> bool,
    ) -> Result<Self, StoreError> {
        let state_dir = lock.state_dir().to_owned();
        let directory = state_dir.join("store");
        let to_read_error = |error| StoreError::Unreadable(state_dir.clone(), error);

        let file_metadata = StoreMetadata::read(&directory).map_err(to_read_error)?;
        if file_metadata.format > FORMAT_VERSION {
            return Err(StoreError::UnsupportedFormat(state_dir, file_metadata.format));
        }
        let recovery = db::read_copy(&directory, &mut restore).map_err(to_read_error)?;
        if recovery.metadata.format > FORMAT_VERSION {
            return Err(StoreError::UnsupportedFormat(state_dir, recovery.metadata.format));
        }

        if recovery.metadata.format == migration::SOURCE_FORMAT {
            tracing::warn!(
                "migrating the store to format {FORMAT_VERSION}, which earlier releases cannot open"
            );
        }
        let mut pending_changes = recovery.pending_changes;
        // sled silently rolls a corrupt log back to before the corruption.
        let has_lost_commits = recovery.metadata.commits < file_metadata.commits;
        if recovery.is_corrupt || has_lost_commits {
            pending_changes.clear();
            let mut recover_record = |key: &str, value: &[u8]| {
                let record = || (key.into(), Some(String::from_utf8_lossy(value).into()));
                pending_changes.extend(restore(key, value).then(record));
                true
            };
            db::read_copy(&directory, &mut recover_record).map_err(to_read_error)?;
            let quarantine_path = quarantine_store(&directory).map_err(to_read_error)?;
            tracing::warn!(path = ?quarantine_path, recovered = pending_changes.len(), "quarantined a corrupt store");
        } else {
            BlobStore::new(&directory).remove_unreferenced(&recovery.blob_names);
        }
        let compaction = CompactionPolicy::new(recovery.live_bytes);
        let mut store = Self {
            lock,
            db: None,
            commit_count: recovery.metadata.commits,
            compaction,
            pending_changes,
            log_inode: read_log_inode(&directory).ok(),
            is_lost: Arc::default(),
        };
        if !store.pending_changes.is_empty() {
            // Otherwise a read-only command would never write the recovered records.
            store.commit(Changes::new()).ok();
        }
        Ok(store)
    }

    /// Commits `changes` atomically and durably. After a failure, they are retried with the next
    /// commit.
    pub fn commit(&mut self, changes: Changes) -> io::Result<()> {
        self.pending_changes.extend(changes);
        self.detect_loss()?;
        if self.is_lost.load(Ordering::Relaxed) {
            return Err(io::Error::other("the store was removed or replaced while in use"));
        }
        let directory = self.lock.state_dir().join("store");
        let pending_bytes: usize = self.pending_changes.values().flatten().map(String::len).sum();
        db::require_free_space(self.lock.state_dir(), 2 * pending_bytes as u64 + HEADROOM_BYTES)?;
        let mut db = match self.db.take() {
            Some(db) => db,
            None => {
                self.lock.acquire()?;
                let db = Db::open(&directory);
                // Opening may replace the file with a copy.
                self.log_inode = read_log_inode(&directory).ok();
                db?
            }
        };
        let metadata = (!self.has_only_one_sample())
            .then(|| StoreMetadata { format: FORMAT_VERSION, commits: self.commit_count + 1 });
        match db.write_changes(&self.pending_changes, metadata) {
            Ok(growth_bytes) => self.compaction.record_growth(growth_bytes),
            Err(error) => {
                db.abandon();
                return Err(error);
            }
        }
        self.pending_changes.clear();
        self.commit_count += u64::from(metadata.is_some());
        self.db = self.compaction.compact_if_needed(db, &directory);
        if self.db.is_none() {
            // Compaction replaced the file.
            self.log_inode = read_log_inode(&directory).ok().or(self.log_inode);
        }
        self.db = self.db.take().and_then(Db::close_if_large);
        metadata.map_or(Ok(()), |metadata| metadata.write(&directory))
    }

    /// Whether the next commit is one record of `SAMPLE_TABLE`, in a store that has its metadata.
    fn has_only_one_sample(&self) -> bool {
        let is_sample =
            |key: &String| key.split_once('/').is_some_and(|(table, _)| table == SAMPLE_TABLE);
        self.commit_count > 0
            && self.pending_changes.len() == 1
            && self.pending_changes.keys().all(is_sample)
    }

    /// Starts an empty store and sets `is_lost` if the files were removed or replaced. Writes to
    /// an unlinked file succeed, and are lost.
    fn detect_loss(&mut self) -> io::Result<()> {
        let Some(expected_inode) = self.log_inode else { return Ok(()) };
        let directory = self.lock.state_dir().join("store");
        match read_log_inode(&directory) {
            Ok(inode)
                if inode == expected_inode
                    && directory.join(blob::BLOB_DIRECTORY_NAME).try_exists()? =>
            {
                return Ok(());
            }
            // These files may be a backup that the operator put there.
            Ok(_) => drop(quarantine_store(&directory)?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                fs::remove_dir_all(&directory).ok();
            }
            Err(error) => return Err(error),
        }
        tracing::warn!(?directory, "the store was removed or replaced; rewriting it from memory");
        if let Some(db) = self.db.take() {
            db.abandon();
        }
        self.lock.release_if_removed();
        self.log_inode = None;
        self.compaction = CompactionPolicy::new(0);
        self.is_lost.store(true, Ordering::Relaxed);
        Ok(())
    }
}

fn read_log_inode(store_directory: &Path) -> io::Result<u64> {
    Ok(store_directory.join("db").metadata()?.ino())
}

/// Renames `store_directory` to `store.corrupt-TIME`, and returns the new path.
fn quarantine_store(store_directory: &Path) -> io::Result<PathBuf> {
    let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
    let destination = store_directory.with_file_name(format!("{QUARANTINE_PREFIX}{time}"));
    fs::rename(store_directory, &destination).map(|()| destination)
}

/// Serializes `record` for storage.
pub fn encode_record(record: &impl Serialize) -> String {
    serde_json::to_string(record).expect("records hold only text, numbers and maps keyed by text")
}

/// Returns the sorted paths of the quarantined stores in `state_dir`.
pub fn list_quarantined_stores(state_dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(state_dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(QUARANTINE_PREFIX))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// Whether `error` means a full or read-only disk, as opposed to a permission error.
fn is_disk_full_or_read_only(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem)
}
