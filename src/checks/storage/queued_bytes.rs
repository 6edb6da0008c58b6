//! Computes the bytes that are queued for download to a filesystem.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use futures_util::future::join_all;
use tokio::time::timeout_at;

use crate::{
    checks::{
        PlanContext, RunContext,
        target::api::{ApiCheckResult, ApiTarget},
    },
    client::services::{ApiClient, Download, DownloadState},
    model::{CheckState, FindingKey},
    system::mounts::{self, Mount},
};

/// The pending downloads to one filesystem.
#[derive(Default)]
pub struct QueuedDownloads {
    pub bytes: u64,
    /// Whether a service was excluded because its whole stack is stopped or in maintenance.
    pub has_stopped_source: bool,
    pub unreadable_source: Option<UnreadableSource>,
}

/// A service whose queue could not be read.
pub struct UnreadableSource {
    pub name: String,
    pub possible_causes: Vec<FindingKey>,
}

/// A filesystem, matched against paths by the mount table alone, without accessing them.
struct Filesystem<'a> {
    mount_table: &'a [Mount],
    device: &'a str,
}

/// Returns the services that may download to a local filesystem.
pub fn list_sources(plan_context: &PlanContext) -> Vec<ApiTarget> {
    let has_queue = |target: &ApiTarget| {
        target.adapter.as_download_client().is_some()
            || target.adapter.as_library_manager().is_some()
    };
    ApiTarget::list_all(plan_context)
        .filter(|target| has_queue(target) && target.is_on_this_machine())
        .collect()
}

/// Sums the bytes that `sources` have yet to download to the filesystem that contains `directory`.
pub async fn sum_queued_downloads(
    directory: &Path,
    sources: &[ApiTarget],
    context: &RunContext,
) -> QueuedDownloads {
    let mount_table = if sources.is_empty() {
        Vec::new()
    } else {
        mounts::read_mount_table().unwrap_or_default()
    };
    let Some(mount) = mounts::find_mount_by_prefix(&mount_table, directory) else {
        return QueuedDownloads::default();
    };
    let filesystem = Filesystem { mount_table: &mount_table, device: &mount.device };
    let sources: Vec<_> =
        sources.iter().filter(|source| filesystem.may_be_used_by(source)).collect();
    let responses = join_all(sources.iter().map(|source| {
        timeout_at(context.get_soft_deadline(), filesystem.list_downloads(source, context))
    }))
    .await;

    // A manager and its client list the same download.
    let mut remaining_bytes_by_id = HashMap::new();
    let mut queued = QueuedDownloads::default();
    for (source, response) in sources.into_iter().zip(responses) {
        let abort_result = match response {
            Ok(Ok(downloads)) => {
                remaining_bytes_by_id.extend(downloads);
                continue;
            }
            Ok(Err(abort)) => Some(source.abort_to_result(abort, context).await),
            Err(_) => None,
        };
        match abort_result.filter(|result| result.state == CheckState::Skipped) {
            Some(skipped_result) => queued.has_stopped_source |= skipped_result.holds_alert,
            None => {
                let causes = source.list_prerequisites().chain(source.list_outage_keys());
                queued.unreadable_source = Some(UnreadableSource {
                    name: source.name.clone(),
                    possible_causes: causes.collect(),
                });
            }
        }
    }
    QueuedDownloads {
        bytes: remaining_bytes_by_id.into_values().fold(0, u64::saturating_add),
        ..queued
    }
}

impl Filesystem<'_> {
    fn contains_host_path(&self, host_path: &Path) -> bool {
        mounts::find_mount_by_prefix(self.mount_table, host_path)
            .is_some_and(|mount| mount.device == self.device)
    }

    fn may_be_used_by(&self, source: &ApiTarget) -> bool {
        source.container_record.as_ref().is_none_or(|record| {
            record.mounts.iter().any(|mount| self.contains_host_path(&mount.source))
        })
    }

    /// Whether `path`, as seen by `source`, is on this filesystem.
    fn contains_service_path(&self, source: &ApiTarget, path: &Path) -> bool {
        match source.container_record {
            Some(_) => source
                .resolve_container_path(path)
                .is_some_and(|(_, host_path)| self.contains_host_path(&host_path)),
            None => self.contains_host_path(path),
        }
    }

    /// Returns the id and remaining bytes of each download of `source` to this filesystem.
    async fn list_downloads(
        &self,
        source: &ApiTarget,
        context: &RunContext,
    ) -> ApiCheckResult<Vec<(String, u64)>> {
        let api = source.connect(context).await?;
        let downloads = source.get_downloads(&api).await?;
        let is_pending = |download: &&Download| {
            matches!(download.state, DownloadState::Waiting | DownloadState::Downloading)
                && download.remaining_bytes > 0
        };
        let pending: Vec<_> = downloads.iter().filter(is_pending).collect();
        // A download with no directory counts only if every default directory is on this
        // filesystem.
        let default_directories = if pending.iter().any(|download| download.directory.is_none()) {
            list_default_directories(source, &api).await?
        } else {
            Vec::new()
        };
        let contains_all_defaults = !default_directories.is_empty()
            && default_directories
                .iter()
                .all(|directory| self.contains_service_path(source, directory));
        let is_on_filesystem = |download: &&Download| {
            download.directory.as_ref().map_or(contains_all_defaults, |directory| {
                self.contains_service_path(source, directory)
            })
        };
        Ok(pending
            .into_iter()
            .filter(is_on_filesystem)
            .map(|download| (download.id.clone(), download.remaining_bytes))
            .collect())
    }
}

async fn list_default_directories(
    source: &ApiTarget,
    api: &ApiClient,
) -> ApiCheckResult<Vec<PathBuf>> {
    Ok(match (source.adapter.as_download_client(), source.adapter.as_library_manager()) {
        (Some(client), _) => client.get_download_directories(api, "").await?,
        (_, Some(manager)) => api
            .get_shared(manager.get_root_folders(api))
            .await?
            .iter()
            .map(|root| root.path.clone())
            .collect(),
        _ => Vec::new(),
    })
}
