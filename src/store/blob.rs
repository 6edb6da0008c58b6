//! Blob storage: one file for each record that is too large for sled.
//!
//! sled keeps everything it has written in memory, and rewrites adjacent records together. It
//! therefore stores only the blob's file name, which is a checksum. The file is synced before the
//! name is committed.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::util::compute_fingerprint;

pub(super) const BLOB_DIRECTORY_NAME: &str = "large";
const MAX_INLINE_VALUE_BYTES: usize = 2 << 10;
/// An alert's lifecycle is large only while its notifications are queued. In a mass outage, a file for
/// each would mean thousands of syncs.
const MAX_INLINE_LIFECYCLE_BYTES: usize = 16 << 10;
/// The prefix of a blob name. No JSON value starts with it.
const BLOB_NAME_PREFIX: &str = "@";

pub(super) struct BlobStore(PathBuf);

fn compute_checksum_name(key: &str, value: &str) -> String {
    format!("{BLOB_NAME_PREFIX}{}", compute_fingerprint([key, value]))
}

impl BlobStore {
    pub fn new(store_directory: &Path) -> Self {
        Self(store_directory.join(BLOB_DIRECTORY_NAME))
    }

    /// Returns the blob name for `value`, or `None` if `value` is small enough to store inline.
    pub fn compute_name(key: &str, value: &str) -> Option<String> {
        let max_bytes = if key.starts_with("episode/") {
            MAX_INLINE_LIFECYCLE_BYTES
        } else {
            MAX_INLINE_VALUE_BYTES
        };
        (value.len() > max_bytes).then(|| compute_checksum_name(key, value))
    }

    /// Returns the blob name in `stored_value`, or `None` if the record is stored inline.
    pub fn parse_name(stored_value: &[u8]) -> Option<&str> {
        let is_hex = |checksum: &str| checksum.bytes().all(|byte| byte.is_ascii_hexdigit());
        str::from_utf8(stored_value)
            .ok()
            .filter(|name| name.strip_prefix(BLOB_NAME_PREFIX).is_some_and(is_hex))
    }

    /// Returns the record that `stored_value` contains or names. Returns `None` if the blob is
    /// missing or its checksum does not match.
    pub fn read_value<'a>(
        &self,
        key: &str,
        stored_value: &'a [u8],
    ) -> io::Result<Option<Cow<'a, [u8]>>> {
        let Some(name) = Self::parse_name(stored_value) else {
            return Ok(Some(stored_value.into()));
        };
        match fs::read(self.0.join(name)) {
            Ok(value) => {
                let expected_name = compute_checksum_name(key, &String::from_utf8_lossy(&value));
                Ok((expected_name == name).then(|| value.into()))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Writes and syncs `files`, given as `(name, content)`. On an error, removes all of them.
    pub fn write_blobs(&self, files: &[(String, &str)]) -> io::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let write_files = || {
            for (name, value) in files {
                File::create(self.0.join(name))?.write_all(value.as_bytes())?;
            }
            // Syncing after all writes lets the filesystem commit them together.
            let paths = files.iter().map(|(name, _)| self.0.join(name));
            paths.chain([self.0.clone()]).try_for_each(|path| File::open(path)?.sync_all())
        };
        write_files().inspect_err(|_| files.iter().for_each(|(name, _)| self.remove(name)))
    }

    /// Removes the blob `name`. After an error, `remove_unreferenced` deletes it at the next start.
    pub fn remove(&self, name: &str) {
        fs::remove_file(self.0.join(name)).ok();
    }

    /// Removes the blobs that are not in `names`, such as those left by a killed process.
    pub fn remove_unreferenced(&self, names: &BTreeSet<String>) {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let file_names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        file_names.filter(|name| !names.contains(name)).for_each(|name| self.remove(&name));
    }
}
