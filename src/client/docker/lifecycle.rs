//! Starts, stops and copies containers. Only `repair` uses this.

use bollard::{
    models::{ContainerCreateBody, ContainerInspectResponse},
    query_parameters::{CreateContainerOptions, RenameContainerOptions},
};

use super::{Container, DockerClient, DockerError};

/// One request that changes a container.
pub enum LifecycleOperation {
    Start,
    Unpause,
    Restart,
    Stop,
    /// Keeps its volumes.
    Remove,
    Rename(String),
}

impl DockerClient {
    pub async fn apply_operation(
        &self,
        container_id: &str,
        operation: LifecycleOperation,
    ) -> Result<(), DockerError> {
        let client = self.get_client().await?;
        Ok(match operation {
            LifecycleOperation::Start => client.start_container(container_id, None).await.map(drop),
            LifecycleOperation::Unpause => client.unpause_container(container_id).await,
            LifecycleOperation::Restart => {
                client.restart_container(container_id, None).await.map(drop)
            }
            LifecycleOperation::Stop => client.stop_container(container_id, None).await.map(drop),
            LifecycleOperation::Remove => client.remove_container(container_id, None).await,
            LifecycleOperation::Rename(name) => {
                client.rename_container(container_id, RenameContainerOptions { name }).await
            }
        }?)
    }

    /// Creates the container `name` with the settings and volumes of `original`, in the network
    /// namespace of the container `owner_id`. Returns its id.
    pub async fn copy_into_network(
        &self,
        original: &Container,
        name: &str,
        owner_id: &str,
    ) -> Result<String, DockerError> {
        let client = self.get_client().await?;
        let body = build_copy(client.inspect_container(&original.id, None).await?, owner_id)
            .map_err(|error| DockerError::Failed(error.to_string()))?;
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        Ok(client.create_container(Some(options), body).await?.id)
    }
}

fn build_copy(
    original: ContainerInspectResponse,
    owner_id: &str,
) -> serde_json::Result<ContainerCreateBody> {
    let mut host_config = original.host_config.unwrap_or_default();
    host_config.network_mode = Some(format!("container:{owner_id}"));
    // An anonymous volume is in no setting, so the copy would get an empty one.
    let mut mounts = host_config.mounts.take().unwrap_or_default();
    mounts.retain(|mount| {
        mount.source.as_ref().is_some_and(|source| !source.is_empty())
            || mount.typ.as_ref().is_some_and(|kind| kind.to_string() == "tmpfs")
    });
    let binds = host_config.binds.get_or_insert_default();
    for volume in original.mounts.into_iter().flatten() {
        let (Some(name), Some(target)) = (volume.name, volume.destination) else { continue };
        let is_in_binds = binds
            .iter()
            .any(|bind| bind.split(':').nth(1).map(std::path::Path::new) == Some(target.as_ref()));
        if !is_in_binds && mounts.iter().all(|mount| mount.target.as_ref() != Some(&target)) {
            binds.push(format!(
                "{name}:{target}:{}",
                if volume.rw == Some(false) { "ro" } else { "rw" }
            ));
        }
    }
    host_config.mounts = Some(mounts);
    let settings = serde_json::from_value(serde_json::to_value(original.config)?)?;
    // A container that shares a network has its owner's names, and may not set them or expose ports.
    Ok(ContainerCreateBody {
        host_config: Some(host_config),
        hostname: None,
        domainname: None,
        exposed_ports: None,
        ..settings
    })
}
