//! Adapter for Deluge's web interface.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use async_trait::async_trait;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::client::{
    redact,
    services::{
        AdapterProfile, ApiClient, ApiError, ApiResult, AuthMethod, Download, DownloadClient,
        DownloadState, PeerSettings, ServiceAdapter, ServiceInfo, ServiceRole,
        container_settings::{SettingSource, SettingsLocation},
        kind::ServiceDescriptor,
        request::{ApiRequest, LenientNumber, LenientString},
    },
};

pub static DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("deluge", "Deluge", ServiceRole::TorrentClient, &Deluge)
        .with_port(8112)
        .with_image_aliases(&["delugevpn"]);

const NOT_AUTHENTICATED_CODE: u64 = 1;

pub struct Deluge;

#[derive(Deserialize)]
struct RpcResponse<T> {
    result: Option<T>,
    error: Option<RpcError>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RpcError {
    code: LenientNumber,
    message: LenientString,
}

#[derive(Deserialize)]
struct DirectorySettings {
    download_location: PathBuf,
    move_completed: bool,
    move_completed_path: PathBuf,
}

#[derive(Deserialize)]
struct LabelOptions {
    apply_move_completed: bool,
    move_completed: bool,
    move_completed_path: PathBuf,
}

const TORRENT_FIELDS: [&str; 10] = [
    "name",
    "state",
    "message",
    "label",
    "is_finished",
    "total_remaining",
    "download_location",
    "completed_time",
    "time_since_download",
    "active_time",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Torrent {
    name: LenientString,
    state: LenientString,
    message: LenientString,
    label: LenientString,
    is_finished: bool,
    total_remaining: LenientNumber,
    download_location: LenientString,
    completed_time: LenientNumber,
    time_since_download: LenientNumber,
    active_time: LenientNumber,
}

#[async_trait]
impl ServiceAdapter for Deluge {
    fn get_profile(&self) -> AdapterProfile {
        AdapterProfile {
            auth_method: AuthMethod::Login,
            credential_hint: "as the password of its web interface",
            settings_location: SettingsLocation {
                files: &["/config/web.conf"],
                port: SettingSource::from_pattern(r#""port": *(\d+)"#),
                https_only: SettingSource::from_pattern(r#""https": *(true)"#),
                ..SettingsLocation::default()
            },
            min_version: &[2],
            ..AdapterProfile::default()
        }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        let is_connected: bool =
            match (call_rpc(api, "web.connected", json!([])).await, api.secret()) {
                (Err(ApiError::Rejected), Some(password)) => {
                    if !call_rpc::<bool>(api, "auth.login", json!([password])).await? {
                        return Err(ApiError::Rejected);
                    }
                    call_rpc(api, "web.connected", json!([])).await?
                }
                (is_connected, _) => is_connected?,
            };
        if !is_connected {
            connect_daemon(api).await?;
        }
        let get_version = || call_rpc::<String>(api, "daemon.get_version", json!([]));
        let version = match get_version().await {
            // After a failed daemon login, the web interface reports that it is connected but has
            // none of the daemon's methods.
            Err(ApiError::ServerError(message)) if message.contains("Unknown method") => {
                connect_daemon(api).await?;
                get_version().await
            }
            version => version,
        };
        Ok(ServiceInfo::from_version(version?))
    }

    fn has_login_session(&self) -> bool {
        true
    }

    async fn log_out(&self, api: &ApiClient) -> ApiResult<()> {
        call_rpc::<bool>(api, "auth.delete_session", json!([])).await.map(drop)
    }

    fn as_download_client(&self) -> Option<&dyn DownloadClient> {
        Some(self)
    }
}

#[async_trait]
impl DownloadClient for Deluge {
    async fn list_downloads(&self, api: &ApiClient) -> ApiResult<Vec<Download>> {
        let torrents: HashMap<String, Torrent> =
            call_rpc(api, "core.get_torrents_status", json!([{}, TORRENT_FIELDS])).await?;
        Ok(torrents.into_iter().map(|(hash, torrent)| torrent.into_download(&hash)).collect())
    }

    async fn get_download_directories(
        &self,
        api: &ApiClient,
        category: &str,
    ) -> ApiResult<Vec<PathBuf>> {
        // The call fails without the Label plugin, or for an unknown label.
        let label_request = call_rpc::<LabelOptions>(api, "label.get_options", json!([category]));
        if !category.is_empty()
            && let Ok(label) = label_request.await
            && label.apply_move_completed
            && label.move_completed
        {
            return Ok(vec![label.move_completed_path]);
        }
        let setting_names = ["download_location", "move_completed", "move_completed_path"];
        let settings: DirectorySettings =
            call_rpc(api, "core.get_config_values", json!([setting_names])).await?;
        Ok(vec![if settings.move_completed {
            settings.move_completed_path
        } else {
            settings.download_location
        }])
    }

    async fn set_listen_port(&self, api: &ApiClient, port: u16) -> ApiResult<()> {
        let settings = json!([{"listen_ports": [port, port], "random_port": false}]);
        call_optional_rpc::<Value>(api, "core.set_config", settings).await.map(drop)
    }

    async fn get_peer_settings(&self, api: &ApiClient) -> ApiResult<PeerSettings> {
        let port: LenientNumber = call_rpc(api, "core.get_listen_port", json!([])).await?;
        let get_setting = async |name| {
            call_rpc::<LenientString>(api, "core.get_config_value", json!([name])).await
        };
        // Trackers and DHT follow `listen_interface`, and outgoing TCP peers `outgoing_interface`.
        let interfaces =
            [get_setting("listen_interface").await?, get_setting("outgoing_interface").await?];
        let bound_interfaces =
            interfaces.into_iter().map(|name| name.into_non_empty()).collect::<Option<_>>();
        Ok(PeerSettings {
            listen_port: port.as_port(),
            bound_interfaces: bound_interfaces.unwrap_or_default(),
        })
    }
}

impl Torrent {
    fn into_download(self, hash: &str) -> Download {
        let state = match &*self.state {
            "Error" => DownloadState::Failed,
            _ if self.is_finished => DownloadState::Finished,
            "Downloading" => DownloadState::Downloading,
            "Paused" => DownloadState::Paused,
            _ => DownloadState::Waiting,
        };
        let idle_seconds = [self.time_since_download, self.active_time]
            .into_iter()
            .filter_map(LenientNumber::as_count)
            .min();
        Download {
            id: hash.to_uppercase(),
            state,
            status_message: if state == DownloadState::Failed {
                redact::sanitize_message(&self.message)
            } else {
                String::new()
            },
            remaining_bytes: self.total_remaining.as_u64(),
            idle_duration: idle_seconds.map(Duration::from_secs),
            finished_at: self.completed_time.to_timestamp(),
            name: self.name.0,
            categories: vec![self.label.0],
            directory: self.download_location.into_non_empty().map(Into::into),
            ..Download::default()
        }
    }
}

/// Connects the web interface to its daemon, as library managers do. It starts disconnected.
async fn connect_daemon(api: &ApiClient) -> ApiResult<()> {
    let hosts: Vec<Vec<Value>> = call_rpc(api, "web.get_hosts", json!([])).await?;
    let [host] = &hosts[..] else {
        return Err(ApiError::Forbidden {
            reason: "its web interface is not connected to a daemon and does not list exactly one",
            remedy: "Set `default_daemon` in its web.conf",
        });
    };
    let status: Vec<Value> = call_rpc(api, "web.get_host_status", json!([host.first()])).await?;
    if status.contains(&"Offline".into()) {
        return Err(ApiError::ServerError("an error: its daemon is not running".into()));
    }
    match call_rpc::<IgnoredAny>(api, "web.connect", json!([host.first()])).await {
        Err(ApiError::UnexpectedResponse(_)) => Err(ApiError::ServerError(
            "a failed login to its daemon; correct the host in its Connection Manager".into(),
        )),
        result => result.map(drop),
    }
}

async fn call_rpc<T: DeserializeOwned>(
    api: &ApiClient,
    method: &str,
    params: Value,
) -> ApiResult<T> {
    call_optional_rpc(api, method, params)
        .await?
        .ok_or_else(|| ApiError::UnexpectedResponse("an unexpected body".into()))
}

/// Calls a `method` whose result may be null.
async fn call_optional_rpc<T: DeserializeOwned>(
    api: &ApiClient,
    method: &str,
    params: Value,
) -> ApiResult<Option<T>> {
    let cookie = api.lock_state().session_token.clone();
    let request =
        ApiRequest::post("json").with_json(&json!({"id": 1, "method": method, "params": params}));
    let response = api.send(request.with_header("cookie", cookie)).await?.error_for_status()?;
    if let Some(cookies) = response.get_cookies() {
        api.lock_state().session_token = Some(cookies);
    }
    match response.parse()? {
        RpcResponse { error: Some(error), .. } if error.code.as_u64() == NOT_AUTHENTICATED_CODE => {
            Err(ApiError::Rejected)
        }
        RpcResponse { error: Some(error), .. } => {
            Err(ApiError::ServerError(redact::sanitize_message(&error.message)))
        }
        RpcResponse { result, .. } => Ok(result),
    }
}
