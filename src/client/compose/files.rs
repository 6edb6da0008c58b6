//! The files of a Compose project.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    config_types::{self, yaml},
    system::host_root,
};

/// The files that a project was started from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ComposeFiles {
    pub directory: PathBuf,
    /// The Compose files, in order.
    pub manifests: Vec<PathBuf>,
    /// The files passed with `--env-file`.
    pub env_files: Vec<PathBuf>,
}

/// The files that a project refers to, directly or transitively.
#[derive(Default)]
pub struct ReferencedFiles {
    /// The Compose files, including those referenced by `include` or `extends`.
    pub manifests: BTreeSet<PathBuf>,
    /// Every `env_file` in `manifests`.
    pub env_files: BTreeSet<PathBuf>,
}

impl ComposeFiles {
    /// Returns the files that supply variables for interpolation.
    pub fn get_interpolation_files(&self) -> Vec<PathBuf> {
        if self.env_files.is_empty() {
            vec![self.directory.join(".env")]
        } else {
            self.env_files.clone()
        }
    }

    /// Finds the referenced files by parsing the manifests, because Compose prints only their
    /// contents. Does blocking I/O.
    pub fn find_referenced_files(&self) -> Result<ReferencedFiles, config_types::Error> {
        let mut referenced = ReferencedFiles::default();
        let mut pending: Vec<_> =
            self.manifests.iter().map(|file| (file.clone(), self.directory.clone())).collect();
        while let Some((file, directory)) = pending.pop() {
            // Canonicalized, because two files that include each other can produce ever longer
            // paths.
            if !referenced.manifests.insert(host_root::canonicalize(&file)) {
                continue;
            }
            let manifest: Value =
                yaml::parse(&file, &yaml::read(&host_root::resolve(&file))?)?.unwrap_or_default();
            let services =
                manifest["services"].as_object().into_iter().flat_map(|services| services.values());
            let included = &manifest["include"];
            let mut referenced_manifests = Vec::new();
            for entry in services.chain(included.as_array().into_iter().flatten()) {
                referenced.env_files.extend(resolve_paths(&entry["env_file"], &directory));
                referenced_manifests.extend(resolve_paths(&entry["extends"]["file"], &directory));
            }
            referenced_manifests.extend(resolve_paths(included, &directory));
            pending.extend(referenced_manifests.into_iter().map(|manifest_path| {
                let directory = manifest_path.parent().unwrap_or(&directory).to_owned();
                (manifest_path, directory)
            }));
        }
        Ok(referenced)
    }
}

/// Resolves `value` against `directory`. Compose accepts a path, a list, or an object with the key
/// `path`.
fn resolve_paths(value: &Value, directory: &Path) -> Vec<PathBuf> {
    match value {
        Value::String(path) => vec![directory.join(path).components().collect()],
        Value::Array(entries) => {
            entries.iter().flat_map(|entry| resolve_paths(entry, directory)).collect()
        }
        Value::Object(_) => resolve_paths(&value["path"], directory),
        _ => Vec::new(),
    }
}
