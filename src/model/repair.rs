//! The closed set of actions that `repair` can take.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::util::{format_count, join_truncated};

/// What would fix a finding. An action on a service applies to the finding's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RepairAction {
    StartContainer {
        is_stopped_by_operator: bool,
    },
    /// Unpauses a container. Only an operator pauses one.
    ResumeContainer,
    RestartContainer,
    /// Connects a container to the current network namespace of the container that it shares.
    ReattachNetwork {
        /// Whether that container was replaced, so that this one must be recreated.
        is_owner_replaced: bool,
    },
    SetListenPort {
        port: u16,
    },
    /// Removes the permissions of other users.
    RestrictFileMode {
        path: PathBuf,
    },
    RefreshSeries {
        series_id: String,
    },
    /// Removes downloads and their files through a library manager, and blocklists their releases.
    RemoveDownloads {
        downloads: Vec<StalledDownload>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledDownload {
    pub id: String,
    pub name: String,
}

impl RepairAction {
    /// The value of `action` in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::StartContainer { .. } => "start_container",
            Self::RestartContainer => "restart_container",
            Self::ResumeContainer => "resume_container",
            Self::ReattachNetwork { .. } => "reattach_network",
            Self::SetListenPort { .. } => "set_listen_port",
            Self::RestrictFileMode { .. } => "restrict_file_mode",
            Self::RefreshSeries { .. } => "refresh_series",
            Self::RemoveDownloads { .. } => "remove_downloads",
        }
    }

    /// Whether it always needs its own confirmation.
    pub fn deletes_data(&self) -> bool {
        matches!(self, Self::RemoveDownloads { .. })
    }

    pub fn is_reversible(&self) -> bool {
        matches!(self, Self::SetListenPort { .. } | Self::RestrictFileMode { .. })
    }

    /// Whether it would reverse the operator's own `docker stop`, `kill` or `pause`.
    pub fn overrides_operator(&self) -> bool {
        matches!(
            self,
            Self::StartContainer { is_stopped_by_operator: true } | Self::ResumeContainer
        )
    }

    pub fn starts_container(&self) -> bool {
        matches!(
            self,
            Self::StartContainer { .. }
                | Self::RestartContainer
                | Self::ResumeContainer
                | Self::ReattachNetwork { .. }
        )
    }

    /// Returns what it changes, as a command, on the service `name`.
    pub fn describe_change(&self, name: &str) -> String {
        match self {
            Self::StartContainer { .. } => format!("Start {name}"),
            Self::RestartContainer => format!("Restart {name}"),
            Self::ResumeContainer => format!("Resume {name}"),
            Self::ReattachNetwork { .. } => {
                format!("Reattach {name} to the network that it shares")
            }
            Self::SetListenPort { port } => format!("Set the listening port of {name} to {port}"),
            Self::RestrictFileMode { path } => {
                format!("Remove other users' access to {}", path.display())
            }
            Self::RefreshSeries { .. } => format!("Refresh the series' metadata in {name}"),
            Self::RemoveDownloads { downloads } => format!(
                "Remove and blocklist {} in {name}: {}",
                format_count(downloads.len(), "stalled download"),
                join_truncated(downloads.iter().map(|download| download.name.as_str()))
            ),
        }
    }

    /// Returns what it disturbs, as a sentence.
    pub fn describe_disruption(&self) -> &'static str {
        match self {
            Self::StartContainer { .. } | Self::ResumeContainer => {
                "No running container is interrupted"
            }
            Self::RestartContainer => {
                "Its users, and the containers that share its network, are interrupted"
            }
            Self::ReattachNetwork { is_owner_replaced: false } => "The container is restarted",
            Self::ReattachNetwork { is_owner_replaced: true } => {
                "The container is recreated with the same settings and volumes, and loses any files outside its volumes"
            }
            Self::SetListenPort { .. } => "Peers connect again. This can be undone",
            Self::RestrictFileMode { .. } => {
                "A program that is neither the file's owner nor in its group can no longer read it. This can be undone"
            }
            Self::RefreshSeries { .. } => {
                "The server queries its metadata providers, and keeps your edits"
            }
            Self::RemoveDownloads { .. } => {
                "The partial files are deleted, and the manager may search for other releases. This cannot be undone"
            }
        }
    }
}
