//! Verifies restored files: against the live files, and as SQLite databases. Does blocking I/O.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use rusqlite::{Connection, ErrorCode};
use serde::{Deserialize, Serialize};

use super::sample::{JOURNAL_SUFFIXES, append_suffix};
use crate::{client::backup::SnapshotFile, system::host_root};

const SQLITE_HEADER: &[u8; 16] = b"SQLite format 3\0";

pub struct RestoredFile {
    pub entry: SnapshotFile,
    pub restored_path: PathBuf,
    /// Where the original is on the host.
    pub live_path: PathBuf,
}

/// How much was verified.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct VerifiedCounts {
    pub file_count: usize,
    pub size_bytes: u64,
    /// The files that equal their unchanged live file.
    pub compared_count: usize,
    pub database_count: usize,
}

pub enum Defect {
    DiffersFromLive,
    /// The first error of the integrity check.
    CorruptDatabase(String),
}

/// Verifies `files`, from a snapshot that started at `taken_at`, and adds to `counts`. Returns the
/// defects.
pub fn verify_files(
    files: &[RestoredFile],
    taken_at: Timestamp,
    counts: &mut VerifiedCounts,
) -> io::Result<Vec<(SnapshotFile, Defect)>> {
    let mut defects = Vec::new();
    for file in files {
        counts.file_count += 1;
        counts.size_bytes += file.entry.size_bytes;
        match compare_with_live(file, taken_at) {
            Some(true) => counts.compared_count += 1,
            Some(false) => defects.push((file.entry.clone(), Defect::DiffersFromLive)),
            None => {}
        }
    }
    // This comes second, because opening a database applies its journal.
    for file in files.iter().filter(|file| is_database(&file.restored_path)) {
        for suffix in JOURNAL_SUFFIXES {
            let stored_path = append_suffix(&file.entry.stored_path, suffix);
            if let Some(journal) = files.iter().find(|other| other.entry.stored_path == stored_path)
            {
                fs::rename(&journal.restored_path, append_suffix(&file.restored_path, suffix))?;
            }
        }
        match check_database(&file.restored_path) {
            Some(Ok(())) => counts.database_count += 1,
            Some(Err(error)) => defects.push((file.entry.clone(), Defect::CorruptDatabase(error))),
            None => {}
        }
    }
    Ok(defects)
}

/// Returns whether the contents are equal, or `None` if the live file has changed or is unreadable.
fn compare_with_live(file: &RestoredFile, taken_at: Timestamp) -> Option<bool> {
    let live_path = host_root::resolve(&file.live_path);
    let is_unchanged = || {
        let metadata = live_path.symlink_metadata().ok()?;
        // A program can restore the modification time, but not the change time.
        let is_unchanged = metadata.is_file()
            && metadata.len() == file.entry.size_bytes
            && metadata.mtime() == file.entry.modified_at.as_second()
            && metadata.ctime() < taken_at.as_second();
        is_unchanged.then_some(())
    };
    is_unchanged()?;
    let is_equal = has_equal_content(&live_path, &file.restored_path).ok()?;
    is_unchanged().map(|()| is_equal)
}

fn has_equal_content(left: &Path, right: &Path) -> io::Result<bool> {
    let (mut left, mut right) =
        (BufReader::new(File::open(left)?), BufReader::new(File::open(right)?));
    loop {
        let (left_bytes, right_bytes) = (left.fill_buf()?, right.fill_buf()?);
        let length = left_bytes.len().min(right_bytes.len());
        if length == 0 || left_bytes[..length] != right_bytes[..length] {
            return Ok(left_bytes.is_empty() && right_bytes.is_empty());
        }
        left.consume(length);
        right.consume(length);
    }
}

fn is_database(path: &Path) -> bool {
    let mut header = [0; SQLITE_HEADER.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok()
        && header == *SQLITE_HEADER
}

/// Returns `None` if the database cannot be checked, as when it needs its program's own collation.
fn check_database(path: &Path) -> Option<Result<(), String>> {
    let run_pragma = |pragma: &str| {
        let connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA trusted_schema = OFF")?;
        connection.query_row(&format!("PRAGMA {pragma}(1)"), [], |row| row.get::<_, String>(0))
    };
    ["integrity_check", "quick_check"].into_iter().find_map(|pragma| match run_pragma(pragma) {
        Ok(verdict) if verdict == "ok" => Some(Ok(())),
        Ok(verdict) => Some(Err(verdict.lines().last().unwrap_or_default().into())),
        Err(error) => matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        )
        .then(|| Err(error.to_string())),
    })
}
