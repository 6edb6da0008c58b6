//! Adapter for Sonarr, Radarr and Lidarr.

use std::{collections::HashSet, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    LIBRARY_WANTED_ITEMS,
    servarr::{ConnectionKind, Page, Provider, Servarr},
};
use crate::{
    client::{
        redact,
        services::{
            AdapterProfile, ApiClient, ApiError, ApiResult, ConnectionSource, Download,
            DownloadState, Grab, HealthIssue, Import, LibraryManager, PathMapping, RootFolder,
            ServiceAdapter, ServiceConnection, ServiceInfo, ServiceRole, VersionIncompatibility,
            kind::ServiceDescriptor,
            paging::Pager,
            request::{ApiRequest, LenientNumber, LenientString},
        },
    },
    model::MetricSample,
    util::duration_between,
};

const PAGE_SIZE: usize = 250;
const GRABBED_EVENT_TYPE: u8 = 1;
const IMPORTED_EVENT_TYPE: u8 = 3;
/// Ten times the daily grab count of a large library's first search.
const MAX_GRAB_COUNT: usize = 50_000;

pub static LIDARR_DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("lidarr", "Lidarr", ServiceRole::LibraryManager, &LIDARR)
        .with_port(8686)
        .with_port_variables(&["LIDARR__SERVER__PORT"]);

pub static RADARR_DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("radarr", "Radarr", ServiceRole::LibraryManager, &RADARR)
        .with_port(7878)
        .with_port_variables(&["RADARR__SERVER__PORT"]);

pub static SONARR_DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("sonarr", "Sonarr", ServiceRole::LibraryManager, &SONARR)
        .with_port(8989)
        .with_port_variables(&["SONARR__SERVER__PORT"]);

/// The adapter for one of Sonarr, Radarr and Lidarr.
pub struct Arr {
    servarr: Servarr,
    /// The `type` label of the items that it manages.
    item_type: &'static str,
    /// The query parameter that includes unmatched downloads in the queue.
    include_unmatched_parameter: &'static str,
    incompatibilities: &'static [VersionIncompatibility],
}

const fn build_qbittorrent_incompatibility(
    fixed_version: &'static [u32],
) -> VersionIncompatibility {
    VersionIncompatibility {
        fixed_version,
        peer_kind: "qbittorrent",
        min_peer_version: &[5, 2],
        effect: "This version treats a successful qBittorrent login as a failure",
    }
}

pub static SONARR: Arr = Arr {
    servarr: Servarr {
        name: "Sonarr",
        api_path: "api/v3",
        api_key_variables: &["SONARR__AUTH__APIKEY"],
        min_version: &[3],
    },
    item_type: "episode",
    include_unmatched_parameter: "includeUnknownSeriesItems",
    incompatibilities: &[build_qbittorrent_incompatibility(&[4, 0, 16])],
};

pub static RADARR: Arr = Arr {
    servarr: Servarr {
        name: "Radarr",
        api_path: "api/v3",
        api_key_variables: &["RADARR__AUTH__APIKEY"],
        min_version: &[3],
    },
    item_type: "movie",
    include_unmatched_parameter: "includeUnknownMovieItems",
    incompatibilities: &[build_qbittorrent_incompatibility(&[6, 0, 4])],
};

pub static LIDARR: Arr = Arr {
    servarr: Servarr {
        name: "Lidarr",
        api_path: "api/v1",
        api_key_variables: &["LIDARR__AUTH__APIKEY"],
        min_version: &[1],
    },
    item_type: "album",
    include_unmatched_parameter: "includeUnknownArtistItems",
    incompatibilities: &[build_qbittorrent_incompatibility(&[3, 1])],
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QueueRecord {
    id: LenientNumber,
    download_id: LenientString,
    download_client: LenientString,
    title: LenientString,
    protocol: LenientString,
    status: LenientString,
    tracked_download_status: LenientString,
    tracked_download_state: LenientString,
    status_messages: Option<Vec<StatusMessage>>,
    error_message: LenientString,
    size: LenientNumber,
    sizeleft: LenientNumber,
    timeleft: LenientString,
    added: LenientString,
    output_path: LenientString,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusMessage {
    title: LenientString,
    messages: Option<Vec<LenientString>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HistoryEvent {
    event_type: LenientString,
    date: LenientString,
    #[serde(alias = "movieId", alias = "albumId")]
    episode_id: LenientNumber,
    source_title: LenientString,
    download_id: LenientString,
    data: Option<EventData>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EventData {
    dropped_path: LenientString,
    imported_path: LenientString,
}

#[derive(Deserialize)]
struct RootFolderResource {
    path: String,
    accessible: Option<bool>,
    #[serde(skip, default = "Timestamp::now")]
    checked_at: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RemotePathMapping {
    host: LenientString,
    remote_path: LenientString,
    local_path: LenientString,
}

#[async_trait]
impl ServiceAdapter for Arr {
    fn get_profile(&self) -> AdapterProfile {
        AdapterProfile { incompatibilities: self.incompatibilities, ..self.servarr.get_profile() }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        self.servarr.authenticate(api).await
    }

    async fn get_health_issues(&self, api: &ApiClient) -> ApiResult<Vec<HealthIssue>> {
        self.servarr.get_health_issues(api).await
    }

    async fn collect_metrics(&self, api: &ApiClient) -> ApiResult<Vec<MetricSample>> {
        let request = self.servarr.build_request("wanted/missing").with_query("pageSize", 1);
        let missing: Page<IgnoredAny> = self.servarr.send(api, request).await?.into_json()?;
        Ok(vec![LIBRARY_WANTED_ITEMS.build_sample(
            "type",
            self.item_type,
            missing.total_records as f64,
        )])
    }

    fn as_library_manager(&self) -> Option<&dyn LibraryManager> {
        Some(self)
    }

    fn as_connection_source(&self) -> Option<&dyn ConnectionSource> {
        Some(self)
    }
}

#[async_trait]
impl LibraryManager for Arr {
    async fn get_queue(&self, api: &ApiClient) -> ApiResult<Vec<Download>> {
        let mut seen_ids = HashSet::new();
        // A season pack has a row for each episode.
        let rows = self.list_queue_rows(api, |row| seen_ids.insert(row.get_id())).await?;
        let is_downloading = rows.iter().any(|row| row.status.eq_ignore_ascii_case("downloading"));
        Ok(rows.into_iter().map(|row| row.into_download(is_downloading)).collect())
    }

    async fn remove_incomplete_download(
        &self,
        api: &ApiClient,
        download_id: &str,
    ) -> ApiResult<bool> {
        let rows = self.list_queue_rows(api, |row| *row.download_id == *download_id).await?;
        let Some(row_id) = rows
            .first()
            .and_then(|row| row.id.0)
            .filter(|_| rows.iter().all(QueueRecord::is_incomplete))
        else {
            return Ok(false);
        };
        let request = self
            .servarr
            .build_request("queue")
            .with_method(hyper::Method::DELETE)
            .with_segment(&row_id.to_string())
            .with_query("removeFromClient", true)
            .with_query("blocklist", true);
        self.servarr.send(api, request).await?.error_for_status().map(|_| true)
    }

    async fn list_grabs(&self, api: &ApiClient, since: Timestamp) -> ApiResult<Vec<Grab>> {
        let events = self.get_history(api, GRABBED_EVENT_TYPE, since, MAX_GRAB_COUNT).await?;
        if events.len() == MAX_GRAB_COUNT {
            return Err(ApiError::TooLarge);
        }
        let build_grab = |(timestamp, event): (_, HistoryEvent)| {
            Some(Grab {
                item_id: event.episode_id.as_count()?,
                name: event.source_title.0,
                download_id: event.download_id.0,
                grabbed_at: timestamp,
            })
        };
        Ok(events
            .into_iter()
            .filter(|(_, event)| &*event.event_type == "grabbed")
            .filter_map(build_grab)
            .collect())
    }

    async fn list_imports(
        &self,
        api: &ApiClient,
        since: Timestamp,
        max_count: usize,
    ) -> ApiResult<Vec<Import>> {
        let build_import = |(timestamp, event): (_, HistoryEvent)| {
            let data = event.data?;
            let source_path = data.dropped_path.into_non_empty()?.into();
            let library_path = data.imported_path.into_non_empty()?.into();
            Some(Import {
                item_id: event.episode_id.as_u64(),
                source_path,
                library_path,
                imported_at: timestamp,
            })
        };
        Ok(self
            .get_history(api, IMPORTED_EVENT_TYPE, since, max_count)
            .await?
            .into_iter()
            .filter_map(build_import)
            .collect())
    }

    async fn is_download_handled(&self, api: &ApiClient, download: &Download) -> ApiResult<bool> {
        let request = self.build_history_request().with_query("downloadId", &download.id);
        let events =
            self.get_page::<HistoryEvent>(api, &request, &mut Pager::default(), PAGE_SIZE).await?;
        let is_terminal_event = |event_type: &str| {
            event_type.ends_with("Imported")
                || matches!(event_type, "downloadIgnored" | "downloadFailed")
        };
        Ok(events.iter().any(|event| {
            event.download_id.eq_ignore_ascii_case(&download.id)
                && is_terminal_event(&event.event_type)
        }))
    }

    async fn get_root_folders(&self, api: &ApiClient) -> ApiResult<Vec<RootFolder>> {
        // The endpoint lists each directory on disk. The health list needs no disk access and
        // reports a missing root folder.
        let is_reported_missing = self.servarr.reports_missing_root(api).await;
        let is_reusable = |roots: &Vec<RootFolderResource>| {
            !is_reported_missing
                && !roots.is_empty()
                && roots.iter().all(|root| root.accessible == Some(true))
        };
        let roots = api.get_disk_response(is_reusable, self.servarr.get(api, "rootfolder")).await?;
        let build_root_folder = |root: &RootFolderResource| RootFolder {
            path: root.path.clone().into(),
            is_accessible: root.accessible,
            checked_at: root.checked_at,
        };
        Ok(roots.iter().map(build_root_folder).collect())
    }

    async fn get_path_mappings(&self, api: &ApiClient) -> ApiResult<Vec<PathMapping>> {
        let mappings: Vec<RemotePathMapping> = self.servarr.get(api, "remotepathmapping").await?;
        let build_mapping = |mapping: RemotePathMapping| PathMapping {
            host: mapping.host.0,
            client_path: mapping.remote_path.0.into(),
            manager_path: mapping.local_path.0.into(),
        };
        Ok(mappings.into_iter().map(build_mapping).collect())
    }
}

#[async_trait]
impl ConnectionSource for Arr {
    async fn get_connections(&self, api: &ApiClient) -> ApiResult<Vec<ServiceConnection>> {
        self.servarr
            .get_recorded_connections(
                api,
                ConnectionKind::DownloadClient,
                &self.list_download_clients(api).await?,
            )
            .await
    }

    async fn test_connections(&self, api: &ApiClient) -> ApiResult<Vec<ServiceConnection>> {
        self.servarr
            .test_connections(api, "downloadclient", &self.list_download_clients(api).await?)
            .await
    }
}

impl Arr {
    async fn list_download_clients(&self, api: &ApiClient) -> ApiResult<Vec<Provider>> {
        let clients: Vec<Provider> = self.servarr.get(api, "downloadclient").await?;
        Ok(clients.into_iter().filter(|client| client.enable != Some(false)).collect())
    }

    fn build_history_request(&self) -> ApiRequest {
        self.servarr
            .build_request("history")
            .with_query("sortKey", "date")
            .with_query("sortDirection", "descending")
    }

    /// Returns at most `max_count` events of `event_type` since `since`, newest first.
    async fn get_history(
        &self,
        api: &ApiClient,
        event_type: u8,
        since: Timestamp,
        max_count: usize,
    ) -> ApiResult<Vec<(Timestamp, HistoryEvent)>> {
        let request = self.build_history_request().with_query("eventType", event_type);
        let mut pager = Pager::default();
        let mut events = Vec::new();
        while pager.has_more() {
            for event in self
                .get_page::<HistoryEvent>(api, &request, &mut pager, max_count.min(PAGE_SIZE))
                .await?
            {
                let timestamp = event
                    .date
                    .to_timestamp()
                    .ok_or(ApiError::UnexpectedResponse("a history without dates".into()))?;
                events.extend((timestamp >= since).then_some((timestamp, event)));
                if timestamp < since || events.len() == max_count {
                    return Ok(events);
                }
            }
        }
        Ok(events)
    }

    async fn list_queue_rows(
        &self,
        api: &ApiClient,
        mut is_selected: impl FnMut(&QueueRecord) -> bool,
    ) -> ApiResult<Vec<QueueRecord>> {
        // The default order is by remaining time, which changes between pages.
        let request = self
            .servarr
            .build_request("queue")
            .with_query(self.include_unmatched_parameter, true)
            .with_query("sortKey", "added")
            .with_query("sortDirection", "ascending");
        let mut pager = Pager::default();

        let mut rows = Vec::new();
        while pager.has_more() {
            let page = self.get_page::<QueueRecord>(api, &request, &mut pager, PAGE_SIZE).await?;
            rows.extend(page.into_iter().filter(&mut is_selected));
        }
        Ok(rows)
    }

    async fn get_page<T: for<'a> Deserialize<'a>>(
        &self,
        api: &ApiClient,
        request: &ApiRequest,
        pager: &mut Pager,
        page_size: usize,
    ) -> ApiResult<Vec<T>> {
        let request = request
            .clone()
            .with_query("page", pager.page_count + 1)
            .with_query("pageSize", page_size);
        let page: Page<T> = self.servarr.send(api, request).await?.into_json()?;
        pager.advance(page.records.len(), page.total_records)?;
        Ok(page.records)
    }
}

impl QueueRecord {
    /// Returns the download client's id, or the title for a delayed download, which has no id yet.
    fn get_id(&self) -> String {
        if self.download_id.is_empty() { &self.title } else { &self.download_id }.to_string()
    }

    /// Whether data is missing. The size of a magnet link is 0 until its metadata has arrived.
    fn is_incomplete(&self) -> bool {
        self.get_state(false) == DownloadState::Downloading
            && (self.sizeleft.as_u64() > 0 || self.size.0 == Some(0.0))
    }

    fn get_state(&self, others_are_downloading: bool) -> DownloadState {
        let has_warning_or_error = matches!(&*self.tracked_download_status, "warning" | "error");
        // Sonarr waits up to two days for a new episode's title, and then imports it by itself.
        let mut messages = self
            .status_messages
            .iter()
            .flatten()
            .flat_map(|entry| entry.messages.iter().flatten())
            .peekable();
        let is_awaiting_title = messages.peek().is_some()
            && messages.all(|message| message.ends_with("recently aired"));
        // A magnet link that awaits its metadata is listed as queued.
        let lacks_metadata = self.size.as_u64() == 0
            && &*self.protocol == "torrent"
            && (!self.error_message.is_empty() || !others_are_downloading);
        match (&*self.status.to_lowercase(), &*self.tracked_download_state) {
            ("completed", _) if is_awaiting_title => DownloadState::Finished,
            (_, "importBlocked" | "importFailed") => DownloadState::ImportBlocked,
            ("completed", _) if has_warning_or_error => DownloadState::ImportBlocked,
            ("completed", _) => DownloadState::Finished,
            ("paused", _) => DownloadState::Paused,
            ("failed", _) => DownloadState::Failed,
            ("downloading" | "warning", _) => DownloadState::Downloading,
            ("queued", _) if lacks_metadata => DownloadState::Downloading,
            _ => DownloadState::Waiting,
        }
    }

    fn into_download(self, others_are_downloading: bool) -> Download {
        let entries = || self.status_messages.iter().flatten();
        // A reason that concerns no specific file is a title without messages.
        let reasons = entries()
            .flat_map(|entry| entry.messages.iter().flatten())
            .chain(entries().map(|entry| &entry.title));
        let state = self.get_state(others_are_downloading);
        let status_message = reasons
            .filter(|_| state == DownloadState::ImportBlocked)
            .chain([&self.error_message])
            .find(|reason| !reason.is_empty());
        let age = self.added.to_timestamp().map(|added| duration_between(added, Timestamp::now()));
        let has_speed = self.timeleft.contains(|digit| matches!(digit, '1'..='9'))
            && &*self.status == "downloading";
        let is_unstarted = self.sizeleft.0 == self.size.0 && &*self.protocol == "torrent";
        Download {
            id: self.get_id(),
            state,
            status_message: status_message
                .map(|message| redact::sanitize_message(message))
                .unwrap_or_default(),
            remaining_bytes: self.sizeleft.as_u64(),
            is_sequential: &*self.protocol == "usenet",
            idle_duration: has_speed.then_some(Duration::ZERO),
            unstarted_duration: age.filter(|_| is_unstarted && &*self.status != "downloading"),
            directory: self.output_path.into_non_empty().map(Into::into),
            name: self.title.0,
            client_name: self.download_client.0,
            ..Download::default()
        }
    }
}
