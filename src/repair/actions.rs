//! The repairs that change a file or call a service's API, and their reversal.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
    time::Duration,
};

use nix::fcntl::OFlag;

use super::{RepairResult, record::ReversibleChange, runner::ActiveRepair};
use crate::{
    checks::{
        RunContext,
        target::api::{ApiCheckResult, ApiTarget, CheckAbort, require_capability},
    },
    client::services::{ApiError, DownloadState, ServiceRole},
    model::{CheckState, StalledDownload},
    util::format_root_cause,
};

const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);
const PERMISSION_BITS: u32 = 0o7777;
const OTHER_USER_BITS: u32 = 0o007;

/// A service's API, with errors as messages.
pub struct ServiceApi<'a> {
    pub target: ApiTarget,
    pub context: &'a RunContext,
}

impl ServiceApi<'_> {
    async fn call<T>(&self, request: impl Future<Output = ApiCheckResult<T>>) -> RepairResult<T> {
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(abort)) => Err(self.target.abort_to_result(abort, self.context).await.observed),
            Err(_) => Err(format!("{} did not respond", self.target.name)),
        }
    }

    async fn get_listen_port(&self) -> RepairResult<Option<u16>> {
        let target = &self.target;
        self.call(async {
            Ok(require_capability(target.adapter.as_download_client())?
                .get_peer_settings(&target.connect(self.context).await?)
                .await?
                .listen_port)
        })
        .await
    }

    async fn send_listen_port(&self, port: u16) -> RepairResult<()> {
        let target = &self.target;
        self.call(async {
            Ok(require_capability(target.adapter.as_download_client())?
                .set_listen_port(&target.connect(self.context).await?, port)
                .await?)
        })
        .await
    }

    pub async fn set_listen_port(
        &self,
        repair: &mut ActiveRepair<'_>,
        port: u16,
    ) -> RepairResult<()> {
        repair.record.change = self
            .get_listen_port()
            .await?
            .map(|before| ReversibleChange::ListenPort { before, after: port });
        repair.begin_step(format!("set the listening port to {port}")).await?;
        self.send_listen_port(port).await
    }

    pub async fn restore_listen_port(&self, before: u16, after: u16) -> RepairResult<()> {
        if self.get_listen_port().await? != Some(after) {
            return Err(format!("the listening port is no longer {after}, so it was not changed"));
        }
        self.send_listen_port(before).await
    }

    pub async fn refresh_series(
        &self,
        repair: &mut ActiveRepair<'_>,
        series_id: &str,
    ) -> RepairResult<()> {
        let target = &self.target;
        repair.begin_step(format!("refresh the series {series_id}")).await?;
        self.call(async {
            Ok(require_capability(target.adapter.as_media_server())?
                .refresh_series(&target.connect(self.context).await?, series_id)
                .await?)
        })
        .await
    }

    /// Removes each of `downloads` that neither the manager nor a client lists as finished.
    pub async fn remove_downloads(
        &self,
        repair: &mut ActiveRepair<'_>,
        downloads: &[StalledDownload],
    ) -> RepairResult<()> {
        let target = &self.target;
        let finished_ids = self.list_finished_ids().await?;
        for StalledDownload { id, name } in downloads
            .iter()
            .filter(|download| !finished_ids.iter().any(|id| id.eq_ignore_ascii_case(&download.id)))
        {
            repair.begin_step(format!("remove {name} unless it has finished")).await?;
            self.call(async {
                Ok(require_capability(target.adapter.as_library_manager())?
                    .remove_incomplete_download(&target.connect(self.context).await?, id)
                    .await?)
            })
            .await?;
        }
        Ok(())
    }

    /// Asks each torrent client that stackproof has a credential for, because a manager's queue is up to a minute old.
    async fn list_finished_ids(&self) -> RepairResult<Vec<String>> {
        let mut ids = Vec::new();
        for client in self
            .target
            .list_stack_targets()
            .filter(|peer| peer.kind.is_some_and(|kind| kind.role == ServiceRole::TorrentClient))
        {
            let request = async {
                match client.connect(self.context).await {
                    Err(CheckAbort::Api(ApiError::NoCredential)) => Ok(Default::default()),
                    Err(CheckAbort::Result(result)) if result.state == CheckState::Skipped => {
                        Ok(Default::default())
                    }
                    api => Ok(client.get_downloads(&api?).await?),
                }
            };
            let downloads =
                ServiceApi { target: client.clone(), context: self.context }.call(request).await?;
            ids.extend(
                downloads
                    .iter()
                    .filter(|download| download.state == DownloadState::Finished)
                    .map(|download| download.id.clone()),
            );
        }
        Ok(ids)
    }
}

/// Calls `operation` with the file at `path`. A link could redirect the change to another file.
async fn access_file<T: Send + 'static>(
    path: &Path,
    context: &RunContext,
    operation: impl FnOnce(File) -> io::Result<T> + Send + 'static,
) -> RepairResult<T> {
    let owned_path = path.to_owned();
    let open_and_run = move || {
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        match File::options().read(true).custom_flags(flags.bits()).open(&owned_path) {
            Ok(file)
                if file
                    .metadata()
                    .is_ok_and(|metadata| metadata.is_file() && metadata.nlink() == 1) =>
            {
                operation(file)
            }
            Err(error) if !owned_path.is_symlink() => Err(error),
            _ => Err(io::Error::other("it is a link, or not a regular file")),
        }
    };
    let result = context.resources.path_executor.run(path, open_and_run).await;
    result
        .map_err(|error| format!("cannot change {}: {}", path.display(), format_root_cause(&error)))
}

pub async fn restrict_file_mode(
    repair: &mut ActiveRepair<'_>,
    path: &Path,
    context: &RunContext,
) -> RepairResult<()> {
    let metadata = access_file(path, context, |file| file.metadata()).await?;
    let (inode, before) = (metadata.ino(), metadata.mode() & PERMISSION_BITS);
    let after = before & !OTHER_USER_BITS;
    repair.record.change =
        Some(ReversibleChange::FileMode { path: path.into(), inode, before, after });
    repair.begin_step(format!("set the mode of {} to {after:03o}", path.display())).await?;
    replace_file_mode(path, inode, before, after, context).await
}

/// Sets `new_mode`, only if `path` still is the file `inode` and has `expected_mode`.
pub async fn replace_file_mode(
    path: &Path,
    inode: u64,
    expected_mode: u32,
    new_mode: u32,
    context: &RunContext,
) -> RepairResult<()> {
    let replace_mode = move |file: File| {
        let metadata = file.metadata()?;
        if (metadata.ino(), metadata.mode() & PERMISSION_BITS) != (inode, expected_mode) {
            return Err(io::Error::other(format!(
                "it was replaced, or its mode was changed from {expected_mode:03o}, and is now {:03o}",
                metadata.mode() & PERMISSION_BITS
            )));
        }
        file.set_permissions(Permissions::from_mode(new_mode))
    };
    access_file(path, context, replace_mode).await
}
