//! One discovery pass over the containers of a Docker daemon.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{ContainerRecord, NetworkMode};
use crate::{
    client::docker::{Container, DockerClient, DockerError, Status},
    system::{host, host_root},
};

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// Inspecting an unresponsive container can hang, which must not block discovery of the others.
const INSPECT_TIMEOUT: Duration = Duration::from_secs(7);

/// Where this process runs relative to the Docker host, which determines what it can access.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuntimeLocation {
    /// On the Docker host.
    Host,
    /// In a container on the Docker host.
    Container {
        uses_host_network: bool,

        /// The host's operating system, as the daemon reports it.
        host_os: Option<String>,
    },
    /// The daemon is on another machine, or in a virtual machine.
    Remote,
}

impl RuntimeLocation {
    /// Returns the location to assume until the daemon responds.
    pub fn guess() -> Self {
        match host::find_own_container_id() {
            Some(_) => Self::Container { uses_host_network: false, host_os: None },
            None => Self::Host,
        }
    }

    /// Whether this process runs in a container.
    pub fn is_in_container(&self) -> bool {
        matches!(self, Self::Container { .. })
    }

    /// Whether `host_root` gives access to the Docker host's files and programs.
    pub fn can_access_host_files(&self) -> bool {
        *self == Self::Host || (self.is_in_container() && host_root::is_mounted())
    }

    /// Like `can_access_host_files`, and includes what the host mounted after this process started.
    pub fn sees_current_host_mounts(&self) -> bool {
        *self == Self::Host || (self.is_in_container() && host_root::receives_host_mounts())
    }

    /// Whether this process shares the Docker host's addresses and ports.
    pub fn uses_host_network(&self) -> bool {
        matches!(self, Self::Host | Self::Container { uses_host_network: true, .. })
    }
}

/// For each Compose project, the services that have a container.
pub type ServicesByProject = BTreeMap<String, BTreeSet<String>>;

/// A container that is a service.
pub(super) struct DiscoveredContainer {
    pub record: ContainerRecord,
    pub run: ContainerRun,
}

/// The image and the latest run of a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerRun {
    pub image_id: String,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub is_running: bool,
}

impl ContainerRun {
    fn from_container(container: &Container) -> Self {
        Self {
            image_id: container.image_id.clone(),
            created_at: container.created_at,
            started_at: container.started_at,
            finished_at: container.finished_at,
            is_running: matches!(
                container.status,
                Status::Running | Status::Restarting | Status::Paused
            ),
        }
    }
}

/// The result of one discovery pass.
pub struct DiscoveryResult {
    pub runtime_location: RuntimeLocation,
    pub(super) containers: Vec<DiscoveredContainer>,
    /// The names of the containers that are not services.
    pub(super) excluded_names: Vec<String>,
    /// The Compose services of all containers, including excluded ones.
    pub(super) services_by_project: ServicesByProject,
    /// The names of the containers that could not be inspected.
    pub uninspected_names: Vec<String>,
}

impl DiscoveryResult {
    /// Returns the run of each container, by container id.
    pub fn index_runs(&self) -> HashMap<String, ContainerRun> {
        self.containers
            .iter()
            .map(|container| (container.record.container_id.clone(), container.run.clone()))
            .collect()
    }
}

/// Lists and inspects the containers. While Docker events are watched, only containers with a new
/// event are inspected again.
///
/// `known_location` is the runtime location from an earlier pass on `daemon`.
pub async fn discover_services(
    daemon: &DockerClient,
    known_location: Option<RuntimeLocation>,
) -> Result<DiscoveryResult, DockerError> {
    let build_timeout_error = |_| Err(DockerError::Unreachable("the request timed out".into()));
    timeout(DISCOVERY_TIMEOUT, scan_containers(daemon, known_location))
        .await
        .unwrap_or_else(build_timeout_error)
}

async fn scan_containers(
    daemon: &DockerClient,
    known_location: Option<RuntimeLocation>,
) -> Result<DiscoveryResult, DockerError> {
    let names = daemon.list_container_names().await?;
    let now = Timestamp::now();
    let max_age =
        if daemon.is_watching_events() { Duration::from_hours(1) } else { Duration::ZERO };
    let inspections =
        join_all(names.iter().map(|name| timeout(INSPECT_TIMEOUT, daemon.inspect(name, max_age))));
    let update_event_history = async {
        if !daemon.is_watching_events() {
            daemon.load_past_events().await;
        }
    };
    let (inspected, ()) = tokio::join!(inspections, update_event_history);
    let containers: Vec<_> = inspected.iter().flatten().flatten().map(Arc::as_ref).collect();
    let image_labels = match daemon.get_image_labels(&containers).await {
        Err(DockerError::Denied) => Default::default(),
        image_labels => image_labels?,
    };

    let mut result = DiscoveryResult {
        runtime_location: RuntimeLocation::Host,
        containers: Vec::new(),
        excluded_names: Vec::new(),
        services_by_project: ServicesByProject::new(),
        uninspected_names: Vec::new(),
    };
    let own_id = host::find_own_container_id();
    let mut own_container = None;
    for (name, inspection) in names.into_iter().zip(inspected) {
        let container = match inspection {
            Ok(Ok(container)) => container,
            Ok(Err(DockerError::NotFound)) => continue,
            Ok(Err(error @ (DockerError::Unreachable(_) | DockerError::Denied))) => {
                return Err(error);
            }
            Ok(Err(DockerError::Failed(_))) | Err(_) => {
                result.uninspected_names.push(name);
                continue;
            }
        };
        let get_label = |name| container.labels.get(name).cloned();
        if let Some((project, service)) =
            get_label("com.docker.compose.project").zip(get_label("com.docker.compose.service"))
        {
            result.services_by_project.entry(project).or_default().insert(service);
        }
        // As a service, this process's own container would keep the stack from counting as stopped.
        let is_own = own_id.as_ref() == Some(&container.id);
        let record =
            ContainerRecord::from_container(&container, image_labels.get(&container.image_id), now);
        match record.filter(|_| !is_own) {
            Some(record) => {
                let run = ContainerRun::from_container(&container);
                result.containers.push(DiscoveredContainer { record, run });
            }
            None => result.excluded_names.push(name),
        }
        if is_own {
            own_container = Some(container);
        }
    }
    result.runtime_location = match (known_location, own_container) {
        (Some(location), _) => location,
        (None, Some(own_container)) => RuntimeLocation::Container {
            uses_host_network: NetworkMode::from_container(&own_container) == NetworkMode::Host,

            host_os: daemon.get_platform().await.ok().map(|(os_name, _)| os_name),
        },
        (None, None) if is_remote_daemon(daemon).await => RuntimeLocation::Remote,
        (None, None) => RuntimeLocation::Host,
    };
    Ok(result)
}

async fn is_remote_daemon(daemon: &DockerClient) -> bool {
    let address = daemon.address().and_then(|address| url::Url::parse(&address).ok());
    let host = address.as_ref().and_then(url::Url::host_str).unwrap_or("localhost");
    let is_loopback = host == "localhost" || host == "[::1]" || host.starts_with("127.");
    // Docker Desktop and a forwarded socket both have a local address.
    let is_other_machine = |(os_name, kernel): (String, String)| {
        os_name.contains("Docker Desktop")
            || host::read_kernel_release().is_ok_and(|local_kernel| local_kernel != kernel)
    };
    !is_loopback || daemon.get_platform().await.is_ok_and(is_other_machine)
}
