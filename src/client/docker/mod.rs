//! Locates the Docker daemon and queries it about containers.

mod client;
mod container;
mod events;
mod exec;
mod files;
mod lifecycle;
mod network;
mod podman;
mod run;
mod tunnel_down;
mod users;

use std::{env, error::Error as _, io, path::PathBuf};

use bollard::errors::Error;
use nix::unistd::{AccessFlags, eaccess};

use crate::{config_types::DockerEndpoint, system::host, util::format_root_cause};

pub use self::{
    client::{DockerClient, DockerError, MAX_INSPECTION_AGE},
    container::{
        Container, ContainerMount, Health, NetworkEndpoint, PortBinding, RestartPolicy, Status,
    },
    events::{ContainerExit, DockerEvent, EventHistory},
    exec::{ExecClient, ExecError},
    files::ContainerPathInfo,
    lifecycle::LifecycleOperation,
    network::{FetchResult, NetworkInfo, NetworkInterface},
    run::TempContainerSpec,
    tunnel_down::{GuardPayload, TunnelDownGuard},
};

const DEFAULT_ADDRESS: &str = "unix:///var/run/docker.sock";

/// The result of a version request to the daemon.
#[derive(Debug)]
pub enum VersionResult {
    Version {
        /// The engine's version.
        engine: String,
        /// The newest supported API version.
        api: String,
    },
    /// The socket, or a proxy in front of it, denied access.
    Denied(String),
    /// Nothing is listening.
    Unreachable(String),
    /// The response is not that of a working daemon.
    InvalidResponse(String),
    /// The address needs SSH or TLS.
    Unsupported,
    /// A local resource limit prevented the connection.
    ResourceExhausted(String),
}

/// Returns the daemon's address from `endpoint`, `DOCKER_HOST` or the first default socket that
/// exists.
pub fn resolve_address(endpoint: &DockerEndpoint) -> Option<String> {
    if let DockerEndpoint::Url(address) = endpoint {
        return Some(address.clone());
    }
    let join_env_path =
        |variable, path| env::var_os(variable).map(|base| PathBuf::from(base).join(path));
    let sockets = [
        Some("/var/run/docker.sock".into()),
        join_env_path("XDG_RUNTIME_DIR", "docker.sock"),
        join_env_path("HOME", ".docker/desktop/docker.sock"),
        join_env_path("XDG_RUNTIME_DIR", "podman/podman.sock"),
        Some("/run/podman/podman.sock".into()),
    ];
    env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()).or_else(|| {
        let socket = sockets.into_iter().flatten().find(|socket| socket.exists())?;
        Some(format!("unix://{}", socket.display()))
    })
}

/// Whether a `docker` executable is in `PATH`.
pub fn is_cli_installed() -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join("docker").is_file())
}

/// Requests the version of the daemon at `address`. The request works with every API version.
pub async fn request_version(address: &str) -> VersionResult {
    // bollard reports a socket in an inaccessible directory as missing.
    if let Some(socket) = address.strip_prefix("unix://")
        && let Err(errno) = eaccess(socket, AccessFlags::W_OK)
        && errno == nix::Error::EACCES
    {
        return VersionResult::Denied(errno.desc().into());
    }
    if address.starts_with("tcp://")
        && env::var("DOCKER_TLS_VERIFY").is_ok_and(|value| !value.is_empty())
    {
        return VersionResult::Unsupported;
    }
    let version = async { bollard::Docker::connect_with_host(address)?.version().await };
    match version.await.map(|version| version.version.zip(version.api_version)) {
        Ok(Some((engine, api))) => VersionResult::Version { engine, api },
        Ok(None) => VersionResult::InvalidResponse("the response has no version".into()),
        Err(Error::UnsupportedURISchemeError { .. }) => VersionResult::Unsupported,
        Err(Error::SocketNotFoundError(_)) => VersionResult::Unreachable("no such socket".into()),
        Err(Error::DockerResponseServerError { status_code: status @ (401 | 403), .. }) => {
            VersionResult::Denied(format!("status {status}"))
        }
        Err(Error::HyperLegacyError { err }) => {
            let causes = std::iter::successors(err.source(), |&cause| cause.source());
            match causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).last() {
                Some(cause) if host::is_resource_exhausted(cause) => {
                    VersionResult::ResourceExhausted(format_root_cause(cause))
                }
                Some(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                    VersionResult::Denied(format_root_cause(cause))
                }
                _ => VersionResult::Unreachable(format_root_cause(&err)),
            }
        }
        Err(error) => VersionResult::InvalidResponse(error.to_string()),
    }
}
