//! Reads restic and Borg repositories through their own programs. Nothing here takes a lock or
//! writes to a repository, so that a backup can start at any time.

mod borg;
mod config;
mod error;
mod restic;

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::Stdio,
};

use async_trait::async_trait;
use jiff::Timestamp;

pub use self::{borg::Borg, config::RepositoryConfig, error::BackupError, restic::Restic};
use crate::system::{host_process::HostProcess, host_root, watchdog::ScratchDirectory};

pub type BackupResult<T> = Result<T, BackupError>;

/// A restic snapshot or a Borg archive.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// What the program's commands take.
    pub id: String,
    /// When the backup started.
    pub taken_at: Timestamp,
    pub host: String,
    /// What it is a backup of: restic's paths, or the undated part of a Borg archive's name.
    pub sources: Vec<String>,
}

/// A regular file in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotFile {
    /// Its position in the listing.
    pub index: usize,
    /// What the program's commands take.
    pub stored_path: PathBuf,
    /// Whether `stored_path` selects the file. A listing cannot show a name that is not UTF-8.
    pub has_exact_path: bool,
    /// The absolute path that was backed up.
    pub original_path: PathBuf,
    /// 0 for a further hard link in a Borg archive.
    pub size_bytes: u64,
    pub modified_at: Timestamp,
}

/// Converts one line of a listing. Returns `None` for anything but a regular file.
pub type ListingParser =
    Box<dyn Fn(&[u8], usize) -> serde_json::Result<Option<SnapshotFile>> + Send>;

/// The commands and formats of one backup program.
#[async_trait]
pub trait BackupProgram: Sync {
    /// The name of the executable.
    fn name(&self) -> &'static str;

    /// Returns the environment that selects the repository, and keeps caches in `cache_directory`.
    fn build_environment(
        &self,
        config: &RepositoryConfig,
        cache_directory: &str,
    ) -> Vec<(&'static str, String)>;

    /// Returns the arguments that precede each command.
    fn list_global_arguments(&self, config: &RepositoryConfig) -> &'static [&'static str];

    async fn is_locked(&self, repository: &Repository) -> BackupResult<bool>;

    async fn list_snapshots(&self, repository: &Repository) -> BackupResult<Vec<Snapshot>>;

    /// Returns the arguments that print one line for each entry of `snapshot`, and their parser.
    fn build_listing(&self, snapshot: &Snapshot) -> (Vec<String>, ListingParser);

    /// Returns the arguments that print the contents of the first few `files` in their listing
    /// order, and how many that is.
    fn build_restore(&self, snapshot: &Snapshot, files: &[SnapshotFile]) -> (Vec<OsString>, usize);
}

/// A repository, with a private directory for caches and restored files.
pub struct Repository {
    program: &'static dyn BackupProgram,
    config: RepositoryConfig,
    environment: Vec<(String, String)>,
    scratch_directory: ScratchDirectory,
}

impl Repository {
    /// The cache starts empty, because a file that is read from a cache proves nothing.
    pub fn new(
        program: &'static dyn BackupProgram,
        config: &RepositoryConfig,
        scratch_directory: ScratchDirectory,
    ) -> Self {
        let cache_directory =
            host_root::expose_to_host_programs(&scratch_directory.path().join("cache"));
        let defaults = program.build_environment(config, &cache_directory.to_string_lossy());
        let defaults = defaults.into_iter().map(|(name, value)| (name.into(), value));
        let configured =
            config.env.iter().map(|(name, value)| (name.clone(), value.expose().into()));
        Self {
            program,
            config: config.clone(),
            environment: defaults.chain(configured).collect(),
            scratch_directory,
        }
    }

    /// Returns the snapshots, newest first.
    pub async fn list_snapshots(&self) -> BackupResult<Vec<Snapshot>> {
        if self.program.is_locked(self).await? {
            return Err(BackupError::Locked);
        }
        let mut snapshots = self.program.list_snapshots(self).await?;
        snapshots.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.taken_at));
        Ok(snapshots)
    }

    /// Calls `visit` with each regular file of `snapshot`, in constant memory.
    pub async fn visit_files(
        &self,
        snapshot: &Snapshot,
        mut visit: impl FnMut(SnapshotFile),
    ) -> BackupResult<()> {
        let read_listing = async {
            let (arguments, parse_line) = self.program.build_listing(snapshot);
            let mut process = self.spawn(arguments, Stdio::piped())?;
            let mut line = Vec::new();
            let mut index = 0;
            while process.read_line(&mut line).await? {
                parse_line(&line, index)?.into_iter().for_each(&mut visit);
                index += 1;
            }
            Ok(process.wait().await?)
        };
        self.attribute_error(read_listing.await, snapshot).await
    }

    /// Restores `files`, which are in their listing order. Returns where each one is now, or the
    /// first error with the files that may have caused it.
    pub async fn restore_files<'a>(
        &self,
        snapshot: &Snapshot,
        files: &'a [SnapshotFile],
    ) -> Result<Vec<PathBuf>, (BackupError, &'a [SnapshotFile])> {
        let mut restored_paths = Vec::new();
        while let remaining @ [_, ..] = &files[restored_paths.len()..] {
            let (arguments, count) = self.program.build_restore(snapshot, remaining);
            let batch = &remaining[..count];
            let paths =
                self.attribute_error(self.restore_batch(arguments, batch).await, snapshot).await;
            restored_paths.extend(paths.map_err(|error| (error, batch))?);
        }
        Ok(restored_paths)
    }

    /// Writes the files' concatenated contents to disk, and splits them by size. No path from the
    /// repository is ever created.
    async fn restore_batch(
        &self,
        arguments: Vec<OsString>,
        batch: &[SnapshotFile],
    ) -> BackupResult<Vec<PathBuf>> {
        let directory = self.scratch_directory.path().to_owned();
        let output = tempfile::NamedTempFile::new_in(&directory)?;
        self.spawn(arguments, output.reopen()?.into())?.wait().await?;
        let sizes: Vec<_> = batch.iter().map(|file| file.size_bytes).collect();
        let (expected_bytes, actual_bytes) =
            (sizes.iter().sum::<u64>(), output.as_file().metadata()?.len());
        if actual_bytes != expected_bytes {
            return Err(BackupError::Unknown(format!(
                "{actual_bytes} bytes were restored, and the snapshot lists {expected_bytes}"
            )));
        }
        let split =
            tokio::task::spawn_blocking(move || split_file(output.as_file(), &sizes, &directory));
        Ok(split.await.map_err(io::Error::other)??)
    }

    /// Decides what an `Unknown` error from reading `snapshot` means. The data is damaged if the
    /// repository is still reachable and unlocked, and still has the snapshot.
    async fn attribute_error<T>(
        &self,
        result: BackupResult<T>,
        snapshot: &Snapshot,
    ) -> BackupResult<T> {
        let Err(BackupError::Unknown(message) | BackupError::Damaged(message)) = result else {
            return result;
        };
        let is_present = self.list_snapshots().await?.iter().any(|other| other.id == snapshot.id);
        Err(if is_present {
            BackupError::Damaged(message)
        } else {
            BackupError::Unavailable("the snapshot was removed while it was read".into())
        })
    }

    fn spawn(
        &self,
        arguments: Vec<impl Into<OsString>>,
        stdout: Stdio,
    ) -> BackupResult<HostProcess> {
        Ok(HostProcess::spawn(
            self.program.name(),
            &self.prefix_arguments(arguments),
            &self.environment,
            stdout,
        )?)
    }

    async fn capture(&self, arguments: &[&str]) -> BackupResult<String> {
        Ok(HostProcess::capture(
            self.program.name(),
            &self.prefix_arguments(arguments.to_vec()),
            &self.environment,
        )
        .await?)
    }

    fn prefix_arguments(&self, arguments: Vec<impl Into<OsString>>) -> Vec<OsString> {
        let global_arguments =
            self.program.list_global_arguments(&self.config).iter().map(OsString::from);
        global_arguments.chain(arguments.into_iter().map(Into::into)).collect()
    }
}

/// Copies consecutive parts of `source` with the given `sizes` to new files in `directory`.
fn split_file(source: &File, sizes: &[u64], directory: &Path) -> io::Result<Vec<PathBuf>> {
    let copy_part = |&size: &u64| {
        let (mut part, path) = tempfile::NamedTempFile::new_in(directory)?.keep()?;
        io::copy(&mut source.take(size), &mut part).map(|_| path)
    };
    sizes.iter().map(copy_part).collect()
}
