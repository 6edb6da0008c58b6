//! What must be true before a repair starts a container.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::timeout;

use super::{RepairEngine, RepairResult};
use crate::{
    checks::{PlanContext, RunContext, ids},
    discovery::{Service, VpnTopology},
    findings::Snapshot,
    model::{CheckState, FindingFilter, FindingKey},
    system::mounts::{self, MountLookupError},
    util::format_root_cause,
};

const MOUNT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// Fails if `service` is a VPN client whose tunnel does not pass now.
pub async fn require_tunnel(
    engine: &dyn RepairEngine,
    service: &Service,
    plan_context: &PlanContext,
) -> RepairResult<()> {
    let topology = VpnTopology::detect(&plan_context.loaded_config.config.vpn, &plan_context.stack);
    let name = &service.name;
    if topology.unprotected_clients.iter().any(|client| client.id == service.id)
        && !topology.unknown_ids.is_empty()
    {
        return Err(format!("{name} is a VPN client, and its gateway has no container"));
    }
    for gateway in topology
        .gateways
        .iter()
        .filter(|gateway| gateway.clients.iter().any(|client| client.id == service.id))
    {
        let key = FindingKey {
            service: gateway.service.as_ref().map(|gateway| gateway.id.as_str().into()),
            ..FindingKey::new(ids::VPN_TUNNEL)
        };
        let snapshot = engine.run_checks(FindingFilter::from_key(&key)).await?;
        match snapshot.find(&key).map(|finding| &finding.record.result) {
            Some(result) if result.state == CheckState::Pass => {}
            result => {
                return Err(format!(
                    "{name} is a VPN client, and its tunnel is not proven: {}",
                    result.map_or("it has no result", |result| &result.observed)
                ));
            }
        }
    }
    Ok(())
}

/// Fails unless each directory that `service` mounts from the host is on its disk.
pub async fn require_mounts(
    engine: &dyn RepairEngine,
    service: &Service,
    snapshot: &Snapshot,
    plan_context: &PlanContext,
    context: &RunContext,
) -> RepairResult<()> {
    let mounts = service.container_record.iter().flat_map(|record| &record.mounts);
    for source in mounts.filter(|mount| mount.is_bind).map(|mount| &mount.source) {
        if !plan_context.stack.runtime_location.sees_current_host_mounts() {
            return Err(format!(
                "stackproof cannot see from where it runs whether {} is mounted on the host",
                source.display()
            ));
        }
        let list_containing = |check_id: &'static str| {
            let keys = snapshot.findings.iter().map(|finding| &finding.record.key);
            keys.filter(move |key| {
                *key.check == *check_id
                    && key.service.is_none()
                    && key.subject.as_deref().is_some_and(|path| source.starts_with(path))
            })
        };
        for key in list_containing(ids::STORAGE_ROOT) {
            let snapshot = engine.run_checks(FindingFilter::from_key(key)).await?;
            if let Some(finding) = snapshot
                .find(key)
                .filter(|finding| !matches!(finding.state(), CheckState::Pass | CheckState::Warn))
            {
                return Err(format!(
                    "The disk of {} is not ready: {}",
                    service.name, finding.record.result.observed
                ));
            }
        }
        // With no `storage` section, each subject was once a mount point.
        let is_discovered = plan_context.loaded_config.config.storage.is_empty();
        let mount_points = list_containing(ids::STORAGE_FREE_SPACE)
            .filter(|_| is_discovered)
            .map(|key| key.subject_text().into())
            .collect();
        let path = source.clone();
        let lookup =
            context.resources.path_executor.run(source, move || check_source(&path, mount_points));
        let result = timeout(MOUNT_LOOKUP_TIMEOUT, lookup)
            .await
            .unwrap_or_else(|_| Err(format!("{} does not respond", source.display())));
        result.map_err(|reason| format!("The disk of {} is not ready: {reason}", service.name))?;
    }
    Ok(())
}

/// Fails if `source` is missing, or one of `mount_points` or of those in `/etc/fstab` above it is.
fn check_source(source: &Path, mount_points: Vec<PathBuf>) -> RepairResult<()> {
    let table = mounts::read_host_mount_table().map_err(|error| format_root_cause(&error))?;
    let is_unmounted = |point: &PathBuf| table.iter().all(|mount| mount.mount_point != *point);
    let missing_mount = match mounts::inspect_host_directory(source) {
        Ok(mounted_path) => mounts::find_missing_mount(&mounted_path),
        Err(MountLookupError::Directory(error)) if error.kind() == ErrorKind::NotADirectory => None,
        Err(MountLookupError::Directory(error) | MountLookupError::MountTable(error)) => {
            return Err(format!("{}: {}", source.display(), format_root_cause(&error)));
        }
    };
    match missing_mount.or_else(|| mount_points.into_iter().find(is_unmounted)) {
        Some(mount_point) => Err(format!("{} is not mounted", mount_point.display())),
        None => Ok(()),
    }
}
