//! Selects a random sample from a listing of any length, in constant memory.

use std::{
    collections::{BTreeSet, BinaryHeap, HashMap},
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
};

use crate::client::backup::SnapshotFile;

/// More candidates than are sampled, because some will not fit the size limit.
const CANDIDATE_COUNT: usize = 256;
/// Few of a backup's files are databases, so some are always sampled.
const DATABASE_COUNT: usize = 3;
const DATABASE_EXTENSIONS: [&str; 4] = ["db", "db3", "sqlite", "sqlite3"];
/// The suffixes of the files that a SQLite database may need to be consistent.
pub const JOURNAL_SUFFIXES: [&str; 2] = ["-wal", "-journal"];
const MAX_JOURNAL_COUNT: usize = 10_000;

pub struct Sampler<'a> {
    max_bytes: u64,
    /// The stored paths of the files that failed last time, which are sampled first.
    failed_paths: &'a BTreeSet<PathBuf>,
    failed: Vec<SnapshotFile>,
    /// The files with the lowest random keys.
    databases: BinaryHeap<(u64, SnapshotFile)>,
    others: BinaryHeap<(u64, SnapshotFile)>,
    /// Keyed by stored path.
    journals: HashMap<PathBuf, SnapshotFile>,
    random_state: RandomState,
    /// The number of files that are not empty, including those that are too large.
    pub file_count: usize,
}

/// Returns the path of a journal of the database at `path`.
pub fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl<'a> Sampler<'a> {
    pub fn new(max_bytes: u64, failed_paths: &'a BTreeSet<PathBuf>) -> Self {
        Self {
            max_bytes,
            failed_paths,
            failed: Vec::new(),
            databases: BinaryHeap::new(),
            others: BinaryHeap::new(),
            journals: HashMap::new(),
            random_state: RandomState::new(),
            file_count: 0,
        }
    }

    pub fn add_file(&mut self, file: SnapshotFile) {
        self.file_count += usize::from(file.size_bytes > 0);

        let Some(name) =
            file.stored_path.to_str().filter(|_| file.size_bytes > 0 && file.has_exact_path)
        else {
            return;
        };
        if JOURNAL_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
            && self.journals.len() < MAX_JOURNAL_COUNT
        {
            self.journals.insert(file.stored_path.clone(), file);
        } else if self.failed_paths.contains(&file.stored_path) {
            self.failed.push(file);
        } else if file.size_bytes <= self.max_bytes {
            let is_database = name.rsplit_once('.').is_some_and(|(_, extension)| {
                DATABASE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
            });
            let candidates = if is_database { &mut self.databases } else { &mut self.others };
            candidates.push((self.random_state.hash_one(file.index), file));
            if candidates.len() > CANDIDATE_COUNT {
                candidates.pop();
            }
        }
    }

    /// Returns up to `max_count` files and their journals, in listing order, within the size limit.
    pub fn finish(mut self, max_count: usize) -> Vec<SnapshotFile> {
        let [mut databases, others] = [self.databases, self.others]
            .map(|heap| heap.into_sorted_vec().into_iter().map(|(_, file)| file));
        let first_databases = Vec::from_iter(databases.by_ref().take(DATABASE_COUNT));
        let mut sample = Vec::new();
        let (mut remaining_bytes, mut remaining_count) =
            (self.max_bytes, max_count.max(self.failed.len()));
        for file in self.failed.into_iter().chain(first_databases).chain(others).chain(databases) {
            let journals = JOURNAL_SUFFIXES
                .map(|suffix| self.journals.remove(&append_suffix(&file.stored_path, suffix)));
            let group = Vec::from_iter(journals.into_iter().flatten().chain([file]));
            let size_bytes = group.iter().map(|file| file.size_bytes).fold(0, u64::saturating_add);
            if remaining_count > 0 && size_bytes <= remaining_bytes {
                (remaining_bytes, remaining_count) =
                    (remaining_bytes - size_bytes, remaining_count - 1);
                sample.extend(group);
            }
        }
        sample.sort();
        sample
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_file(index: usize, name: String, size_bytes: u64) -> SnapshotFile {
        SnapshotFile {
            index,
            stored_path: name.into(),
            has_exact_path: true,
            original_path: PathBuf::new(),
            size_bytes,
            modified_at: Default::default(),
        }
    }

    #[test]
    fn sample_of_many_files_has_failed_file_and_database_with_its_journal() {
        let failed_paths = BTreeSet::from(["file-7".into()]);
        let mut sampler = Sampler::new(1000, &failed_paths);
        let names = (0..5000)
            .map(|index| format!("file-{index}"))
            .chain(["app.DB-wal".into(), "app.DB".into()]);
        names.enumerate().for_each(|(index, name)| sampler.add_file(build_file(index, name, 1)));
        let sample = sampler.finish(2);
        assert_eq!(
            Vec::from_iter(sample.iter().filter_map(|file| file.stored_path.to_str())),
            ["file-7", "app.DB-wal", "app.DB"]
        );
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn sample_is_within_limits_and_empty_only_if_nothing_fits(sizes in prop::collection::vec(0..200_u64, 0..40), max_bytes in 1..300_u64) {
            let failed_paths = BTreeSet::new();
            let mut sampler = Sampler::new(max_bytes, &failed_paths);
            sizes.iter().enumerate().for_each(|(index, &size)| sampler.add_file(build_file(index, index.to_string(), size)));
            let sample = sampler.finish(5);
            prop_assert!(sample.len() <= 5 && sample.iter().map(|file| file.size_bytes).sum::<u64>() <= max_bytes);
            prop_assert_eq!(sample.is_empty(), !sizes.iter().any(|size| (1..=max_bytes).contains(size)));
        }
    }
}
