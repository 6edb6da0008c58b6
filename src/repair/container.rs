//! The repairs that start, restart or recreate a container.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{RepairResult, runner::ActiveRepair};
use crate::{
    checks::target::service::ServiceTarget,
    client::docker::{Container, DockerClient, DockerError, LifecycleOperation, Status},
    model::RepairAction,
};

/// The uptime after which Docker considers a start successful.
const MIN_UPTIME: Duration = Duration::from_secs(10);
const SHORT_ID_LENGTH: usize = 12;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

fn format_docker_error(error: DockerError) -> String {
    match error {
        DockerError::Denied => "the Docker daemon, or a socket proxy, refused the request".into(),
        DockerError::NotFound => "the container does not exist".into(),
        DockerError::Unreachable(message) | DockerError::Failed(message) => message,
    }
}

async fn inspect_container(docker: &DockerClient, name: &str) -> RepairResult<Arc<Container>> {
    docker.inspect(name, Duration::ZERO).await.map_err(format_docker_error)
}

/// Performs `action` on the container of `target`, and waits until it has kept running.
pub async fn repair_container(
    repair: &mut ActiveRepair<'_>,
    action: &RepairAction,
    target: &ServiceTarget,
    docker: &DockerClient,
) -> RepairResult<()> {
    let name = target.container_name.as_deref().unwrap_or_default();
    let container = inspect_container(docker, name).await?;
    if *action == (RepairAction::ReattachNetwork { is_owner_replaced: true }) {
        recreate_container(repair, target, &container, docker).await?;
    } else {
        let (verb, operation) = match action {
            RepairAction::ResumeContainer => ("resume", LifecycleOperation::Unpause),
            RepairAction::StartContainer { .. } => ("start", LifecycleOperation::Start),
            _ => ("restart", LifecycleOperation::Restart),
        };
        repair.begin_step(format!("{verb} the container {name}")).await?;
        docker.apply_operation(&container.id, operation).await.map_err(format_docker_error)?;
    }
    repair.finish_steps().await;
    wait_for_uptime(docker, name).await
}

/// Fails if the container of `target` is the copy from an interrupted replacement, by a repair or by
/// Compose, and the original still exists. Starting it would run both on the same volumes.
pub async fn require_no_original(
    target: &ServiceTarget,
    docker: &DockerClient,
) -> RepairResult<()> {
    let name = target.container_name.as_deref().unwrap_or_default();
    match name.split_once('_') {
        Some((id, original_name))
            if id.len() == SHORT_ID_LENGTH
                && inspect_container(docker, original_name)
                    .await
                    .is_ok_and(|original| original.id.starts_with(id)) =>
        {
            Err(format!(
                "{name} is an unfinished replacement of {original_name}. Remove it with `docker rm {name}`, then repair again"
            ))
        }
        _ => Ok(()),
    }
}

/// Replaces `original` with a copy in its gateway's network, since Docker cannot change a
/// container's network mode. The copy exists before the original is touched.
async fn recreate_container(
    repair: &mut ActiveRepair<'_>,
    target: &ServiceTarget,
    original: &Container,
    docker: &DockerClient,
) -> RepairResult<()> {
    use LifecycleOperation::{Remove, Rename, Start, Stop};

    let owner_name = target.gateway.as_ref().and_then(|gateway| gateway.container_name.as_deref());
    let owner = inspect_container(
        docker,
        owner_name.ok_or("the container whose network it shared is not known")?,
    )
    .await?;
    if !docker.runs_current_image(original).await.map_err(format_docker_error)? {
        return Err(format!(
            "recreating it would also update its image; to do that, use {}",
            target.format_recreate_command()
        ));
    }
    let name = &original.name;
    // Compose names its replacements like this too, and so recognises one that is left over.
    let copy_name = format!("{:.SHORT_ID_LENGTH$}_{name}", original.id);
    repair.begin_step(format!("create the container {copy_name} as a copy of {name}")).await?;
    let copy_id = docker
        .copy_into_network(original, &copy_name, &owner.id)
        .await
        .map_err(format_docker_error)?;
    for (step, container_id, operation) in [
        (format!("stop {name}"), &original.id, Stop),
        (format!("remove {name}"), &original.id, Remove),
        (format!("rename {copy_name} to {name}"), &copy_id, Rename(name.clone())),
        (format!("start {name}"), &copy_id, Start),
    ] {
        repair.begin_step(step).await?;
        match docker.apply_operation(container_id, operation).await {
            Err(DockerError::NotFound | DockerError::Failed(_))
                if original.auto_remove && *container_id == original.id => {}
            result => result.map_err(format_docker_error)?,
        }
    }
    Ok(())
}

/// A check that ran right after the start would pass a container that crashes a second later.
async fn wait_for_uptime(docker: &DockerClient, name: &str) -> RepairResult<()> {
    let deadline = Instant::now() + MIN_UPTIME;
    let started_at = inspect_container(docker, name).await?.started_at;
    while Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
        let container = inspect_container(docker, name).await?;
        if container.status != Status::Running || container.started_at != started_at {
            return Err(format!(
                "the container exited again; `docker logs --tail 50 {name}` shows why"
            ));
        }
    }
    Ok(())
}
