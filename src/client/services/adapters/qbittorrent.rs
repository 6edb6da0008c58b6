//! Adapter for qBittorrent.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::Deserialize;

use crate::{
    client::services::{
        AdapterProfile, AnonymousAccessPolicy, ApiClient, ApiError, ApiResult, AuthMethod,
        Credential, Download, DownloadClient, DownloadState, HealthIssue, PeerSettings,
        ServiceAdapter, ServiceInfo, ServiceRole, Version,
        container_settings::{SettingSource, SettingsLocation},
        kind::ServiceDescriptor,
        request::{ApiRequest, ApiResponse, LenientNumber, LenientString},
    },
    model::AlertLevel,
    util::duration_between,
};

pub static DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("qbittorrent", "qBittorrent", ServiceRole::TorrentClient, &QBittorrent)
        .with_port(8080)
        .with_port_variables(&["WEBUI_PORTS", "QBT_WEBUI_PORT"])
        .with_image_aliases(&["qbittorrent-libtorrentv1", "qbittorrent-nox", "qbittorrentvpn"]);

/// qBittorrent serializes every torrent for each page, so pages are as large as
/// `MAX_RESPONSE_BYTES` allows. The second size is for torrents with long tracker lists.
const PAGE_SIZES: [usize; 2] = [5000, 1000];
const MAX_TORRENT_COUNT: usize = 200_000;

pub struct QBittorrent;

#[derive(Deserialize)]
struct TransferInfo {
    connection_status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Category {
    save_path: LenientString,
}

#[derive(Deserialize)]
struct Preferences {
    #[serde(default)]
    save_path: PathBuf,
    listen_port: Option<u16>,
    #[serde(default)]
    current_network_interface: LenientString,
    #[serde(default)]
    current_interface_address: LenientString,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Torrent {
    hash: LenientString,
    name: LenientString,
    state: LenientString,
    category: LenientString,
    amount_left: LenientNumber,
    dlspeed: LenientNumber,
    save_path: LenientString,
    completion_on: LenientNumber,
    last_activity: LenientNumber,
    time_active: LenientNumber,
}

#[async_trait]
impl ServiceAdapter for QBittorrent {
    fn get_profile(&self) -> AdapterProfile {
        AdapterProfile {
            auth_method: AuthMethod::KeyOrLogin,
            credential_hint: "under Options, WebUI",
            // qBittorrent stores only a hash of the password.
            settings_location: SettingsLocation {
                files: &[
                    "/config/qBittorrent/qBittorrent.conf",
                    "/config/config/qBittorrent.conf",
                    "/config/qBittorrent/config/qBittorrent.conf",
                ],
                // From 5.3 these keys are in a [WebUI] section, and lose their prefix.
                secret: SettingSource::from_pattern(r"(?m)^(?:WebUI\\)?APIKey=(\S*)"),
                port: SettingSource::from_pattern(r"(?m)^(?:WebUI\\|\[WebUI\][^\[]*?^)Port=(\d+)"),
                https_only: SettingSource::from_pattern(r"(?m)^(?:WebUI\\)?HTTPS\\Enabled=(true)"),
                ..SettingsLocation::default()
            },
            anonymous_access: AnonymousAccessPolicy::Configurable,
            ban_threshold: Some(5),
            min_version: &[4, 2],
            ..AdapterProfile::default()
        }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        let request_version = || send_request(api, ApiRequest::get("api/v2/app/version"));
        let mut response = request_version().await?;
        if let Some(Credential::Login(user, password)) =
            api.credential().filter(|_| is_forbidden(&response))
        {
            log_in(api, user, password.expose()).await?;
            response = request_version().await?;
        }
        if response.status == 401 && !response.is_web_page() {
            return Err(ApiError::Forbidden {
                reason: "it rejects the hostname in its URL",
                remedy: "Add the hostname to its server domains, under Options, WebUI",
            });
        }
        let response = response.error_for_status()?;
        let version = response.decode_text().trim().strip_prefix('v').map(String::from);
        match version.filter(|version| version.len() < 32 && Version::parse(version).is_some()) {
            None => Err(response.to_unexpected_error()),
            version => Ok(ServiceInfo::from_version(version)),
        }
    }

    fn has_login_session(&self) -> bool {
        true
    }

    async fn log_out(&self, api: &ApiClient) -> ApiResult<()> {
        send_request(api, ApiRequest::post("api/v2/auth/logout").with_form(&[])).await.map(drop)
    }

    async fn get_health_issues(&self, api: &ApiClient) -> ApiResult<Vec<HealthIssue>> {
        let transfer_info: TransferInfo =
            send_request(api, ApiRequest::get("api/v2/transfer/info")).await?.into_json()?;
        // `firewalled` only means that no peer has connected yet.
        let issue = (transfer_info.connection_status == "disconnected").then(|| HealthIssue {
            source: "connection".into(),
            level: AlertLevel::Fail,
            message: "qBittorrent is disconnected: it cannot listen on its interface and port"
                .into(),
            category: None,
        });
        Ok(issue.into_iter().collect())
    }

    fn as_download_client(&self) -> Option<&dyn DownloadClient> {
        Some(self)
    }
}

#[async_trait]
impl DownloadClient for QBittorrent {
    async fn list_downloads(&self, api: &ApiClient) -> ApiResult<Vec<Download>> {
        match list_torrents(api, PAGE_SIZES[0]).await {
            Err(ApiError::TooLarge) => list_torrents(api, PAGE_SIZES[1]).await,
            result => result,
        }
    }

    async fn get_download_directories(
        &self,
        api: &ApiClient,
        category: &str,
    ) -> ApiResult<Vec<PathBuf>> {
        let Preferences { save_path, .. } =
            send_request(api, ApiRequest::get("api/v2/app/preferences")).await?.into_json()?;
        let categories: HashMap<String, Category> =
            send_request(api, ApiRequest::get("api/v2/torrents/categories")).await?.into_json()?;
        let category_path = categories
            .get(category)
            .map(|category| &*category.save_path)
            .filter(|path| !path.is_empty());
        Ok(vec![save_path.join(category_path.unwrap_or(category)), save_path])
    }

    async fn set_listen_port(&self, api: &ApiClient, port: u16) -> ApiResult<()> {
        let preferences =
            serde_json::json!({"listen_port": port, "random_port": false}).to_string();
        let request =
            ApiRequest::post("api/v2/app/setPreferences").with_form(&[("json", &preferences)]);
        send_request(api, request).await?.error_for_status().map(drop)
    }

    async fn get_peer_settings(&self, api: &ApiClient) -> ApiResult<PeerSettings> {
        let preferences: Preferences =
            send_request(api, ApiRequest::get("api/v2/app/preferences")).await?.into_json()?;
        Ok(PeerSettings {
            listen_port: preferences.listen_port,
            bound_interfaces: Vec::from_iter(
                preferences
                    .current_network_interface
                    .into_non_empty()
                    .or(preferences.current_interface_address.into_non_empty()),
            ),
        })
    }
}

impl Torrent {
    fn into_download(self) -> Download {
        let (download_state, status_message) = match &*self.state {
            "downloading" | "forcedDL" => (DownloadState::Downloading, ""),
            "stalledDL" => (DownloadState::Downloading, "No peer has the missing pieces"),
            "metaDL" | "forcedMetaDL" => {
                (DownloadState::Downloading, "No peer has sent the metadata")
            }
            "error" => (DownloadState::Failed, "qBittorrent reports an error"),
            "missingFiles" => (DownloadState::Failed, "The torrent's files are missing"),
            "pausedDL" | "stoppedDL" => (DownloadState::Paused, ""),
            state if state == "uploading" || state.ends_with("UP") => (DownloadState::Finished, ""),
            _ => (DownloadState::Waiting, ""),
        };
        // Time spent queued does not count as idle time.
        let inactive_duration = self
            .last_activity
            .to_timestamp()
            .map(|last_activity_at| duration_between(last_activity_at, Timestamp::now()));
        let active_duration =
            self.time_active.as_count().map_or(Duration::MAX, Duration::from_secs);
        Download {
            id: self.hash.to_uppercase(),
            state: download_state,
            status_message: status_message.into(),
            remaining_bytes: self.amount_left.as_u64(),
            idle_duration: if self.dlspeed.as_u64() > 0 {
                Some(Duration::ZERO)
            } else {
                inactive_duration.map(|duration| duration.min(active_duration))
            },
            finished_at: self.completion_on.to_timestamp(),
            name: self.name.0,
            categories: vec![self.category.0],
            directory: self.save_path.into_non_empty().map(Into::into),
            ..Download::default()
        }
    }
}

async fn list_torrents(api: &ApiClient, page_size: usize) -> ApiResult<Vec<Download>> {
    let mut downloads = Vec::new();
    let mut seen_hashes = HashSet::new();
    // The API reports no total, and restarts from 0 for an offset past the end. So each page begins
    // with the last torrent of the previous page, which also proves that none was skipped.
    for offset in (0..MAX_TORRENT_COUNT).step_by(page_size - 1) {
        let request = ApiRequest::get("api/v2/torrents/info")
            .with_query("sort", "hash")
            .with_query("limit", page_size)
            .with_query("offset", offset);
        let page: Vec<Torrent> = send_request(api, request).await?.into_json()?;
        if offset > 0 && page.first().is_none_or(|first| !seen_hashes.contains(&first.hash.0)) {
            return Err(ApiError::Incomplete);
        }
        let is_last_page = page.len() != page_size;
        let unseen = page.into_iter().filter(|torrent| seen_hashes.insert(torrent.hash.0.clone()));
        downloads.extend(unseen.map(Torrent::into_download));
        if is_last_page {
            return Ok(downloads);
        }
    }
    Err(ApiError::TooLarge)
}

/// Whether `response` is qBittorrent's own 403, as opposed to a proxy's error page.
fn is_forbidden(response: &ApiResponse) -> bool {
    response.status == 403 && !response.is_web_page()
}

async fn send_request(api: &ApiClient, request: ApiRequest) -> ApiResult<ApiResponse> {
    let api_key = api
        .credential()
        .filter(|credential| matches!(credential, Credential::Key(_)))
        .map(Credential::secret);
    let cookie = api.lock_state().session_token.clone();
    // qBittorrent rejects a `Host` with a port other than its own, as with the mapping `8081:8080`,
    // and accepts one without a port.
    let request = request.with_header("host", Some(&api.address().endpoint().host));
    let request = request
        .with_header("cookie", cookie)
        .with_header("authorization", api_key.map(|key| format!("Bearer {key}")));
    let response = api.send(request).await?;
    // Each request without a cookie from an exempt address opens a session, and evicts a user's.
    if let Some(cookie) = response.get_cookies() {
        api.lock_state().session_token = Some(cookie);
    }
    Ok(response)
}

async fn log_in(api: &ApiClient, user: &str, password: &str) -> ApiResult<()> {
    api.lock_state().session_token = None;
    let user = if user.is_empty() { "admin" } else { user };
    let response = send_request(
        api,
        ApiRequest::post("api/v2/auth/login")
            .with_form(&[("username", user), ("password", password)]),
    )
    .await?;
    if is_forbidden(&response) {
        return Err(ApiError::Forbidden {
            reason: "it has banned stackproof's address for failed logins",
            remedy: "Find the client that logs in from this address with a wrong password, then wait an hour or restart qBittorrent",
        });
    }
    let response = response.error_for_status()?;
    match &*response.decode_text() {
        "Fails." => Err(ApiError::Rejected),
        "Ok." | "" => Ok(()),
        _ => Err(response.to_unexpected_error()),
    }
}
