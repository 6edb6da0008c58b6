//! The sled wrapper, with workarounds for sled's behavior on full disks and corrupt files.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    panic::{self, AssertUnwindSafe},
    path::Path,
};

use super::{
    Changes,
    blob::{self, BlobStore},
    is_disk_full_or_read_only,
    metadata::StoreMetadata,
    migration,
};

const METADATA_KEY: &str = "stamp";
/// Format 1 stores a large commit under this key until all of it is applied.
const STAGED_KEY: &str = "staged";
/// sled pads its last segment to this size whenever it opens.
const SEGMENT_BYTES: u64 = 512 << 10;

/// sled keeps what it has written in memory, so a database is closed after this much.
const MAX_WRITTEN_BYTES: usize = 4 << 20;

/// Each round frees up to 512 objects that are at least two rounds old.
const GC_ROUND_COUNT: usize = 16;

pub(super) struct Db {
    tree: sled::Db,
    /// sled's data file, `db`.
    log: File,
    blobs: BlobStore,
    /// The size of the records written since it was opened.
    written_bytes: usize,
}

impl Db {
    pub fn open(directory: &Path) -> io::Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory.join(blob::BLOB_DIRECTORY_NAME))?;
        let log_path = directory.join("db");
        replace_locked_log(&log_path)?;
        require_free_space(directory, SEGMENT_BYTES)?;
        let tree = open_sled(directory)?;
        let log = File::open(&log_path)?;
        for ancestor in directory.ancestors().take(2) {
            File::open(ancestor)?.sync_all()?;
        }
        Ok(Self { tree, log, blobs: BlobStore::new(directory), written_bytes: 0 })
    }

    /// Returns the database, unless it was closed to release the memory of its writes.
    pub fn close_if_large(self) -> Option<Self> {
        if self.written_bytes <= MAX_WRITTEN_BYTES {
            return Some(self);
        }
        drop(self);
        collect_garbage();
        None
    }

    /// Leaks the database. After one failed write sled rejects all others. Closing it may then hang
    /// while holding a lock that every database in the process shares.
    pub fn abandon(self) {
        std::mem::forget(self);
    }

    /// Writes `changes` and any `metadata` atomically. Returns the growth of sled's records in bytes.
    pub fn write_changes(
        &mut self,
        changes: &Changes,
        metadata: Option<StoreMetadata>,
    ) -> io::Result<i64> {
        let mut records = Vec::new();
        let mut new_blobs = Vec::new();
        let mut obsolete_blobs = Vec::new();
        let mut growth_bytes = 0;
        for (key, value) in changes {
            let key = key.as_str();
            let value = value.as_deref();
            let stored_value = self.tree.get(key).map_err(to_io_error)?;
            let old_blob_name =
                stored_value.as_deref().and_then(BlobStore::parse_name).map(String::from);
            let new_blob_name = value.and_then(|value| BlobStore::compute_name(key, value));
            let new_stored_value = new_blob_name.as_deref().or(value).map(str::as_bytes);
            let [old_bytes, new_bytes] = [stored_value.as_deref(), new_stored_value]
                .map(|entry| entry.map_or(0, |value| key.len() + value.len()));

            growth_bytes += new_bytes as i64 - old_bytes as i64;
            self.written_bytes += new_bytes;
            records.push((key.as_bytes(), new_stored_value.map(sled::IVec::from)));
            if new_blob_name != old_blob_name {
                new_blobs.extend(new_blob_name.zip(value));
                obsolete_blobs.extend(old_blob_name);
            }
        }
        self.blobs.write_blobs(&new_blobs)?;
        records.extend(
            metadata.map(|metadata| (METADATA_KEY.as_ref(), Some(metadata.encode().into()))),
        );
        self.apply_atomically(records).map_err(to_io_error)?;
        self.sync()?;
        obsolete_blobs.iter().for_each(|name| self.blobs.remove(name));
        collect_garbage();
        Ok(growth_bytes)
    }

    /// Inserts each record or, where its value is `None`, removes it.
    fn apply_atomically(&self, records: Vec<(&[u8], Option<sled::IVec>)>) -> sled::Result<()> {
        // sled syncs the header of a batch separately, which writes one more page.
        if let [(key, Some(value))] = &records[..] {
            return self.tree.insert(key, value).map(drop);
        }
        let mut batch = sled::Batch::default();
        for (key, value) in records {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.tree.apply_batch(batch)
    }

    /// Copies every sled record to a new database in `directory`, and returns that one's size in bytes.
    pub fn copy_to(&self, directory: &Path) -> io::Result<u64> {
        let mut records = self.tree.iter().peekable();
        loop {
            let mut destination = Self::open(directory)?;
            if let Err(error) = destination.insert_records(&mut records) {
                destination.abandon();
                return Err(error);
            }
            if records.peek().is_none() {
                return Ok(destination.size_bytes());
            }
            destination.close_if_large();
        }
    }

    /// Inserts `records` until they end or exceed `MAX_WRITTEN_BYTES`, and syncs.
    fn insert_records(
        &mut self,
        mut records: impl Iterator<Item = sled::Result<(sled::IVec, sled::IVec)>>,
    ) -> io::Result<()> {
        while self.written_bytes <= MAX_WRITTEN_BYTES
            && let Some(record) = records.next()
        {
            let (key, value) = record.map_err(to_io_error)?;
            self.written_bytes += key.len() + value.len();
            self.tree.insert(key, value).map_err(to_io_error)?;
        }
        self.sync()
    }

    /// Returns the size of the log in bytes.
    pub fn size_bytes(&self) -> u64 {
        self.log.metadata().map_or(0, |log| log.len())
    }

    fn sync(&self) -> io::Result<()> {
        self.tree.flush().map_err(to_io_error)?;
        // On Linux, sled's flush is sync_file_range, which does not guarantee durability after a
        // power loss.
        self.log.sync_data()
    }
}

/// Frees sled's old pages and buffers. sled frees them only during later operations, which may
/// never occur.
fn collect_garbage() {
    (0..GC_ROUND_COUNT).for_each(|_| crossbeam_epoch::pin().flush());
}

/// Returns `ENOSPC` if fewer than `required_bytes` are free. sled handles a full disk badly, so
/// this is checked first.
pub(super) fn require_free_space(directory: &Path, required_bytes: u64) -> io::Result<()> {
    let Ok(stats) = rustix::fs::statvfs(directory) else { return Ok(()) };
    let free_block_count =
        if nix::unistd::geteuid().is_root() { stats.f_bfree } else { stats.f_bavail };
    if stats.f_blocks > 0 && free_block_count.saturating_mul(stats.f_frsize) < required_bytes {
        return Err(nix::Error::ENOSPC.into());
    }
    Ok(())
}

/// Replaces the log with a copy if an abandoned database still holds its lock.
fn replace_locked_log(log_path: &Path) -> io::Result<()> {
    let Some(mut locked_log) = File::open(log_path).ok().filter(|log| log.try_lock().is_err())
    else {
        return Ok(());
    };
    let temp_path = log_path.with_extension("generating");
    let copy_result = File::create(&temp_path).and_then(|mut temp_file| {
        io::copy(&mut locked_log, &mut temp_file).and_then(|_| temp_file.sync_all())
    });
    copy_result
        .and_then(|()| fs::rename(&temp_path, log_path))
        .inspect_err(|_| drop(fs::remove_file(&temp_path)))
}

/// Converts `error`, and discards the message of a disk-full error: an error that crosses sled's
/// threads has its debug form as its message.
fn to_io_error(error: sled::Error) -> io::Error {
    match io::Error::from(error) {
        error if is_disk_full_or_read_only(&error) => error.kind().into(),
        error => error,
    }
}

fn open_sled(directory: &Path) -> sled::Result<sled::Db> {
    // A kill can leave a half-written snapshot, which sled would treat as corruption.
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    sled::Config::new().path(directory).cache_capacity(1 << 20).flush_every_ms(None).open()
}

/// What `read_copy` found in a store, apart from the records that it passed to its callback.
#[derive(Default)]
pub(super) struct RecoveryResult {
    pub metadata: StoreMetadata,
    pub is_corrupt: bool,
    /// The total size of sled's keys and values.
    pub live_bytes: u64,
    /// The blobs that the records refer to.
    pub blob_names: BTreeSet<String>,
    /// The changes that complete an interrupted commit, and migrate records of an earlier format.
    /// They must be written in one commit, which also updates the format version.
    pub pending_changes: Changes,
}

impl RecoveryResult {
    /// Passes a record to `restore`, in the current format.
    fn restore_record(&mut self, key: &str, value: &[u8], restore: RestoreCallback) {
        if self.metadata.format != migration::SOURCE_FORMAT {
            self.is_corrupt |= !restore(key, value);
        } else if let Some(migrated) = migration::migrate_stored_record(key, value) {
            self.is_corrupt |= !restore(key, migrated.as_bytes());
            self.pending_changes.insert(key.into(), Some(migrated));
        } else {
            self.is_corrupt = true;
        }
    }
}

/// Loads one record. Returns `false` if the record is invalid.
pub(super) type RestoreCallback<'a> = &'a mut dyn FnMut(&str, &[u8]) -> bool;

/// Reads a copy of the store.
///
/// sled writes when it opens, and truncates what it cannot read. Only a copy can therefore be read
/// on a full disk, or without modifying a store that turns out to be corrupt or too new.
pub(super) fn read_copy(directory: &Path, restore: RestoreCallback) -> io::Result<RecoveryResult> {
    if !directory.try_exists()? {
        return Ok(RecoveryResult::default());
    }
    match read_via_copy(directory, &directory.with_extension("copy"), restore) {
        Err(error) if is_disk_full_or_read_only(&error) => {
            let temp_directory =
                tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
            read_via_copy(directory, &temp_directory.path().join("store"), restore)
        }
        result => result,
    }
}

fn read_via_copy(
    directory: &Path,
    copy_path: &Path,
    restore: RestoreCallback,
) -> io::Result<RecoveryResult> {
    // A killed process may have left a copy. If removal fails, `copy_directory` reports the error.
    fs::remove_dir_all(copy_path).ok();
    let recovery = copy_directory(directory, copy_path)
        .and_then(|()| require_free_space(copy_path, 2 * SEGMENT_BYTES))
        .and_then(|()| read_records(copy_path, &BlobStore::new(directory), restore));
    fs::remove_dir_all(copy_path).ok();
    recovery
}

fn copy_directory(source: &Path, destination: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(destination)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let target = destination.join(entry.file_name());
        if entry.file_name() == blob::BLOB_DIRECTORY_NAME {
            continue;
        } else if entry.file_type()?.is_dir() {
            copy_directory(&entry.path(), &target)?;
        } else {
            io::copy(&mut File::open(entry.path())?, &mut File::create(target)?)?;
        }
    }
    Ok(())
}

fn read_records(
    copy_path: &Path,
    blobs: &BlobStore,
    restore: RestoreCallback,
) -> io::Result<RecoveryResult> {
    let Some(tree) = catch_corruption(|| open_sled(copy_path))? else {
        return Ok(RecoveryResult { is_corrupt: true, ..RecoveryResult::default() });
    };
    let metadata = catch_corruption(|| tree.get(METADATA_KEY))?.flatten();
    let metadata = metadata.map(|json| StoreMetadata::decode(&json)).unwrap_or_default();
    let staged = catch_corruption(|| {
        let Some(stored_value) = tree.get(STAGED_KEY)? else { return Ok(Some(Changes::new())) };
        Ok(blobs
            .read_value(STAGED_KEY, &stored_value)?
            .and_then(|json| serde_json::from_slice(&json).ok()))
    })?
    .flatten();
    let mut recovery =
        RecoveryResult { metadata, is_corrupt: staged.is_none(), ..RecoveryResult::default() };
    let staged = staged.unwrap_or_default();
    if !staged.is_empty() {
        recovery.pending_changes = staged.clone();
        recovery.pending_changes.insert(STAGED_KEY.into(), None);
    }
    for (key, value) in &staged {
        if let Some(value) = value {
            recovery.restore_record(key, value.as_bytes(), restore);
        }
    }
    let load_record = |record: sled::Result<(sled::IVec, sled::IVec)>| {
        let (key, value) = record?;
        recovery.live_bytes += (key.len() + value.len()) as u64;
        let key = String::from_utf8_lossy(&key);
        recovery.blob_names.extend(BlobStore::parse_name(&value).map(String::from));
        if key != METADATA_KEY && key != STAGED_KEY && !staged.contains_key(&*key) {
            match blobs.read_value(&key, &value)? {
                Some(value) => recovery.restore_record(&key, &value, restore),
                None => recovery.is_corrupt = true,
            }
        }
        Ok(())
    };
    let is_complete = catch_corruption(move || tree.iter().try_for_each(load_record))?.is_some();
    collect_garbage();
    Ok(RecoveryResult { is_corrupt: recovery.is_corrupt || !is_complete, ..recovery })
}

/// Runs `read`, and returns `None` on corruption. Some corruption makes sled panic rather than
/// return an error.
fn catch_corruption<T>(read: impl FnOnce() -> sled::Result<T>) -> io::Result<Option<T>> {
    match panic::catch_unwind(AssertUnwindSafe(read)) {
        Ok(Err(sled::Error::Io(error))) if !is_corruption_error(&error) => Err(error),
        result => Ok(result.ok().and_then(Result::ok)),
    }
}

/// Whether `error` is caused by the content or absence of files, rather than by the system.
fn is_corruption_error(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | UnexpectedEof | InvalidData | InvalidInput)
}
