//! Adapter for Transmission. It uses the RPC format that versions 3 and 4 share.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use super::HOST_REJECTED_REMEDY;
use crate::{
    client::{
        redact,
        services::{
            AdapterProfile, AnonymousAccessPolicy, ApiClient, ApiError, ApiResult, AuthMethod,
            Download, DownloadClient, DownloadState, PeerSettings, ServiceAdapter, ServiceInfo,
            ServiceRole,
            container_settings::{SettingSource, SettingsLocation},
            kind::ServiceDescriptor,
            request::{ApiRequest, LenientNumber, LenientString},
        },
    },
    util::duration_between,
};

pub static DESCRIPTOR: ServiceDescriptor = ServiceDescriptor::new(
    "transmission",
    "Transmission",
    ServiceRole::TorrentClient,
    &Transmission,
)
.with_port(9091)
.with_port_variables(&["TRANSMISSION_RPC_PORT", "TRANSMISSION__RPC_PORT"])
.with_image_aliases(&["transmission-openvpn"]);

const SESSION_ID_HEADER: &str = "x-transmission-session-id";
/// The `error` value of a torrent that a local problem, such as a full disk, has stopped.
const LOCAL_ERROR_CODE: u64 = 3;

pub struct Transmission;

#[derive(Deserialize)]
struct RpcResponse<T> {
    result: String,
    arguments: Option<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Session {
    version: String,
    #[serde(default)]
    download_dir: PathBuf,
    peer_port: Option<u16>,
}

#[derive(Deserialize)]
struct Torrents {
    torrents: Vec<Torrent>,
}

const TORRENT_FIELDS: [&str; 14] = [
    "hashString",
    "name",
    "status",
    "error",
    "errorString",
    "percentDone",
    "leftUntilDone",
    "rateDownload",
    "rateUpload",
    "downloadDir",
    "labels",
    "doneDate",
    "activityDate",
    "startDate",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Torrent {
    hash_string: LenientString,
    name: LenientString,
    status: LenientNumber,
    error: LenientNumber,
    error_string: LenientString,
    percent_done: LenientNumber,
    left_until_done: LenientNumber,
    rate_download: LenientNumber,
    rate_upload: LenientNumber,
    download_dir: LenientString,
    labels: Vec<String>,
    done_date: LenientNumber,
    activity_date: LenientNumber,
    start_date: LenientNumber,
}

#[async_trait]
impl ServiceAdapter for Transmission {
    fn get_profile(&self) -> AdapterProfile {
        AdapterProfile {
            auth_method: AuthMethod::Login,
            credential_hint: "as `rpc-username` and `rpc-password` in its settings.json",
            // That file has only a hash of the password.
            settings_location: SettingsLocation {
                files: &["/config/settings.json"],
                secret: SettingSource::default().with_env_variables(&[
                    "TRANSMISSION_RPC_PASSWORD",
                    "TRANSMISSION__RPC_PASSWORD",
                    "PASS",
                ]),
                user: SettingSource::default().with_env_variables(&[
                    "TRANSMISSION_RPC_USERNAME",
                    "TRANSMISSION__RPC_USERNAME",
                    "USER",
                ]),
                port: SettingSource::from_pattern(r#""rpc[-_]port": *(\d+)"#),
                ..SettingsLocation::default()
            },
            anonymous_access: AnonymousAccessPolicy::ConfigurableWithBan,
            ban_threshold: Some(100),
            min_version: &[2, 90],
            ..AdapterProfile::default()
        }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        let session: Session = call_rpc(api, "session-get", json!({"fields": ["version"]})).await?;
        Ok(ServiceInfo::from_version(session.version.split(' ').next().map(String::from)))
    }

    fn as_download_client(&self) -> Option<&dyn DownloadClient> {
        Some(self)
    }
}

#[async_trait]
impl DownloadClient for Transmission {
    async fn list_downloads(&self, api: &ApiClient) -> ApiResult<Vec<Download>> {
        let Torrents { torrents } =
            call_rpc(api, "torrent-get", json!({"fields": TORRENT_FIELDS})).await?;
        Ok(torrents.into_iter().map(Torrent::into_download).collect())
    }

    async fn get_download_directories(
        &self,
        api: &ApiClient,
        category: &str,
    ) -> ApiResult<Vec<PathBuf>> {
        let Session { download_dir, .. } =
            call_rpc(api, "session-get", json!({"fields": ["version", "download-dir"]})).await?;
        Ok(vec![download_dir.join(category), download_dir])
    }

    async fn set_listen_port(&self, api: &ApiClient, port: u16) -> ApiResult<()> {
        call_rpc::<IgnoredAny>(api, "session-set", json!({"peer-port": port})).await.map(drop)
    }

    async fn get_peer_settings(&self, api: &ApiClient) -> ApiResult<PeerSettings> {
        let session: Session =
            call_rpc(api, "session-get", json!({"fields": ["version", "peer-port"]})).await?;
        Ok(PeerSettings { listen_port: session.peer_port, bound_interfaces: Vec::new() })
    }
}

impl Torrent {
    fn into_download(mut self) -> Download {
        let state = match self.status.as_u64() {
            // The other error codes are tracker errors, which do not stop the download.
            _ if self.error.as_u64() == LOCAL_ERROR_CODE => DownloadState::Failed,
            _ if self.percent_done.0 == Some(1.0) => DownloadState::Finished,
            0 => DownloadState::Paused,
            4 => DownloadState::Downloading,
            _ => DownloadState::Waiting,
        };
        let last_active_at = self.activity_date.to_timestamp().max(self.start_date.to_timestamp());
        let inactive_duration =
            last_active_at.map(|timestamp| duration_between(timestamp, Timestamp::now()));
        // Transmission has no categories, so library managers use a directory named after the
        // category.
        let directory_name = Path::new(&*self.download_dir).file_name();
        self.labels.extend(directory_name.map(|name| name.to_string_lossy().into_owned()));
        Download {
            id: self.hash_string.to_uppercase(),
            state,
            status_message: redact::sanitize_message(&self.error_string),
            remaining_bytes: self.left_until_done.as_u64(),
            idle_duration: if self.rate_download.as_u64() > 0 {
                Some(Duration::ZERO)
            } else {
                // Uploading counts as activity too, so recent activity shows no progress.
                inactive_duration.filter(|_| self.rate_upload.as_u64() == 0)
            },
            finished_at: self.done_date.to_timestamp(),
            name: self.name.0,
            categories: self.labels,
            directory: self.download_dir.into_non_empty().map(Into::into),
            ..Download::default()
        }
    }
}

async fn call_rpc<T: DeserializeOwned>(
    api: &ApiClient,
    method: &str,
    arguments: Value,
) -> ApiResult<T> {
    let relative_path = match api.address().expose().path().trim_end_matches('/').rsplit('/').next()
    {
        Some("rpc") => "",
        Some("transmission") => "rpc",
        _ => "transmission/rpc",
    };
    let request = ApiRequest::post(relative_path)
        .with_json(&json!({"method": method, "arguments": arguments}));
    let request = request.with_basic_auth(api.credential());
    let session_id = api.lock_state().session_token.clone();
    let mut response = api.send(request.clone().with_header(SESSION_ID_HEADER, session_id)).await?;
    if let Some(session_id) =
        response.get_header(SESSION_ID_HEADER).filter(|_| response.status == 409).map(String::from)
    {
        api.lock_state().session_token = Some(session_id.clone());
        response = api.send(request.with_header(SESSION_ID_HEADER, Some(session_id))).await?;
    }
    let is_from_transmission = ["server", "www-authenticate"]
        .iter()
        .any(|name| response.get_header(name).is_some_and(|value| value.contains("Transmission")));
    let rpc_response: RpcResponse<T> = match response.status.as_u16() {
        401 if is_from_transmission => return Err(ApiError::Rejected),
        403 if is_from_transmission => {
            return Err(ApiError::Forbidden {
                reason: "stackproof's address is not on its whitelist, or failed logins have locked out all clients",
                remedy: "Add this machine to its `rpc-whitelist`, or restart it to end a lockout",
            });
        }
        421 => {
            return Err(ApiError::Forbidden {
                reason: "it rejects the hostname in its URL",
                remedy: HOST_REJECTED_REMEDY,
            });
        }
        _ => response.into_json()?,
    };
    rpc_response
        .arguments
        .filter(|_| rpc_response.result == "success")
        .ok_or_else(|| ApiError::ServerError(redact::sanitize_message(&rpc_response.result)))
}
