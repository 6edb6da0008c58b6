//! Adapter for Jellyfin and for Emby, from which Jellyfin was forked.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

use super::LIBRARY_ITEMS;
use crate::{
    client::services::{
        AdapterProfile, ApiClient, ApiError, ApiResult, Library, MediaServer, Series,
        ServiceAdapter, ServiceInfo, ServiceRole, Version,
        kind::ServiceDescriptor,
        paging::Pager,
        request::{ApiRequest, ApiResponse, LenientNumber, LenientString},
    },
    model::MetricSample,
};

pub static EMBY_DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("emby", "Emby", ServiceRole::MediaServer, &Server::Emby)
        .with_port(8096)
        .with_image_aliases(&["embyserver", "embyserver_arm32v7", "embyserver_arm64v8"]);

pub static JELLYFIN_DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("jellyfin", "Jellyfin", ServiceRole::MediaServer, &Server::Jellyfin)
        .with_port(8096);

const SERIES_PAGE_SIZE: usize = 500;
const EPISODE_PAGE_SIZE: usize = 1000;

#[derive(PartialEq)]
pub enum Server {
    Jellyfin,
    Emby,
}

/// While Jellyfin starts, a temporary setup server responds with these fields in camel case.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SystemInfo {
    #[serde(alias = "version")]
    version: String,
    #[serde(alias = "productName")]
    product_name: Option<String>,
    id: Option<String>,
    /// Present only in a response from the setup server. Its value is irrelevant.
    #[serde(rename = "startupWizardCompleted")]
    setup_server_marker: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Items<T> {
    items: Vec<T>,
    total_record_count: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Show {
    id: String,
    #[serde(default)]
    name: LenientString,
    #[serde(default)]
    child_count: LenientNumber,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Episode {
    series_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct User {
    id: String,
    #[serde(default)]
    policy: Value,
}

/// The id of a user with access to every library.
struct LibraryUserId(String);

#[async_trait]
impl ServiceAdapter for Server {
    fn get_profile(&self) -> AdapterProfile {
        let (credential_hint, min_version): (_, &[u32]) = match self {
            Self::Jellyfin => ("under Dashboard, API Keys", &[10, 8]),
            Self::Emby => ("under Settings, API Keys", &[4]),
        };
        AdapterProfile { credential_hint, min_version, ..AdapterProfile::default() }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        self.to_service_info(self.get(api, "System/Info").await?)
    }

    async fn get_public_info(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        self.to_service_info(self.get(api, "System/Info/Public").await?)
    }

    async fn collect_metrics(&self, api: &ApiClient) -> ApiResult<Vec<MetricSample>> {
        let counts: Value = self.get(api, "Items/Counts").await?;
        let count_fields = [
            ("movie", "MovieCount"),
            ("series", "SeriesCount"),
            ("episode", "EpisodeCount"),
            ("album", "AlbumCount"),
            ("track", "SongCount"),
        ];
        Ok(count_fields
            .into_iter()
            .filter_map(|(item_type, field)| {
                Some(LIBRARY_ITEMS.build_sample("type", item_type, counts.get(field)?.as_f64()?))
            })
            .collect())
    }

    fn as_media_server(&self) -> Option<&dyn MediaServer> {
        Some(self)
    }
}

#[async_trait]
impl MediaServer for Server {
    async fn get_library(&self, api: &ApiClient) -> ApiResult<Library> {
        // From version 12, `ChildCount` includes all children of a series, regardless of their type
        // and of what they refer to.
        let version = api.authenticate().await?.version.as_deref().and_then(Version::parse);
        let counts_seasons =
            *self == Self::Jellyfin && version.is_some_and(|version| version.is_before(&[10, 12]));
        // An API key is not a user, and the response has no counts without `userId`.
        let request = (self
            .build_items_request("Series")
            .with_query("Fields", "ChildCount")
            .with_query("SortBy", "SortName"))
        .with_query("userId", self.get_library_user_id(api).await?);
        let mut pager = Pager::default();
        let mut series = Vec::new();
        while pager.has_more() {
            let page = self.get_page::<Show>(api, &request, &mut pager, SERIES_PAGE_SIZE).await?;
            series.extend(page.into_iter().map(|show| Series {
                season_count:
                    show.child_count.as_count().filter(|&count| counts_seasons || count == 0),
                episode_count: None,
                id: show.id,
                title: show.name.0,
            }));
        }
        let virtual_folders: Vec<Value> = self.get(api, "Library/VirtualFolders").await?;
        Ok(Library {
            series,
            is_scanning: virtual_folders.iter().any(|folder| folder["RefreshStatus"] == "Active"),
        })
    }

    async fn refresh_series(&self, api: &ApiClient, series_id: &str) -> ApiResult<()> {
        let request = self
            .build_request("Items")
            .with_method(hyper::Method::POST)
            .with_segment(series_id)
            .with_segment("Refresh")
            .with_query("MetadataRefreshMode", "FullRefresh")
            .with_query("ReplaceAllMetadata", false);
        // Jellyfin always refreshes a series' children.
        let request =
            if *self == Self::Emby { request.with_query("Recursive", true) } else { request };
        self.send(api, request).await?.error_for_status().map(drop)
    }

    async fn has_seasons(&self, api: &ApiClient, series_id: &str) -> ApiResult<bool> {
        let request = self
            .build_request("Shows")
            .with_segment(series_id)
            .with_segment("Seasons")
            .with_query("EnableImages", false)
            .with_query("EnableUserData", false);
        let response = self
            .send(api, request.with_query("userId", self.get_library_user_id(api).await?))
            .await?;
        if response.status == 404 {
            return Err(ApiError::Incomplete);
        }
        Ok(!response.into_json::<Items<IgnoredAny>>()?.items.is_empty())
    }

    // Lists all episodes, because every per-series query uses the key that is stale in a broken
    // series.
    async fn count_episodes(&self, api: &ApiClient) -> ApiResult<HashMap<String, u64>> {
        let request = self
            .build_items_request("Episode")
            .with_query("IsMissing", false)
            .with_query("SortBy", "DateCreated,SortName");
        let mut pager = Pager::default();
        let mut counts = HashMap::new();
        while pager.has_more() {
            let page =
                self.get_page::<Episode>(api, &request, &mut pager, EPISODE_PAGE_SIZE).await?;
            page.into_iter()
                .filter_map(|episode| episode.series_id)
                .for_each(|id| *counts.entry(id).or_default() += 1);
        }
        Ok(counts)
    }
}

impl Server {
    fn build_request(&self, path: &str) -> ApiRequest {
        ApiRequest::get(&format!("{}{path}", if *self == Self::Emby { "emby/" } else { "" }))
    }

    fn build_items_request(&self, item_type: &str) -> ApiRequest {
        let request = self
            .build_request("Items")
            .with_query("Recursive", true)
            .with_query("IncludeItemTypes", item_type);
        // With grouping enabled, the server would return a collection instead of its series.
        let request = request.with_query("CollapseBoxSetItems", false);
        request.with_query("EnableImages", false).with_query("EnableUserData", false)
    }

    async fn send(&self, api: &ApiClient, request: ApiRequest) -> ApiResult<ApiResponse> {
        let request = match self {
            Self::Jellyfin => request.with_header(
                "authorization",
                api.secret().map(|key| format!("MediaBrowser Token=\"{key}\"")),
            ),
            Self::Emby => request.with_header("x-emby-token", api.secret()),
        };
        let response = api.send(request).await?;
        // Jellyfin's address filter responds with an empty 503. The 503 during startup has a body
        // and a Retry-After header.
        let is_filtered = *self == Self::Jellyfin
            && response.status == 503
            && response.body.is_empty()
            && response.get_header("retry-after").is_none();
        if is_filtered {
            return Err(ApiError::Forbidden {
                reason: "its address filter rejects stackproof's address (an empty status 503)",
                remedy: "Under Dashboard, Networking, add that address to LAN networks, or allow it under Remote Access Settings",
            });
        }
        Ok(response)
    }

    async fn get<T: DeserializeOwned>(&self, api: &ApiClient, path: &str) -> ApiResult<T> {
        self.send(api, self.build_request(path)).await?.into_json()
    }

    /// Requests the page at `pager.offset`, and advances `pager`.
    async fn get_page<T: DeserializeOwned>(
        &self,
        api: &ApiClient,
        request: &ApiRequest,
        pager: &mut Pager,
        page_size: usize,
    ) -> ApiResult<Vec<T>> {
        let request =
            request.clone().with_query("StartIndex", pager.offset).with_query("Limit", page_size);
        let page: Items<T> = self.send(api, request).await?.into_json()?;
        pager.advance(page.items.len(), page.total_record_count)?;
        Ok(page.items)
    }

    fn to_service_info(&self, info: SystemInfo) -> ApiResult<ServiceInfo> {
        let is_jellyfin = info.product_name.is_some_and(|name| name.contains("Jellyfin"));
        match info.id {
            _ if info.setup_server_marker.is_some() => Err(ApiError::Starting),
            _ if is_jellyfin && *self == Self::Emby => {
                Err(ApiError::UnexpectedResponse("the identity of Jellyfin".into()))
            }
            Some(_) => Ok(ServiceInfo::from_version(info.version)),
            None => Err(ApiError::UnexpectedResponse("an unexpected body".into())),
        }
    }

    /// Returns the id of a user with access to every library, preferring an administrator.
    async fn get_library_user_id(&self, api: &ApiClient) -> ApiResult<String> {
        let find_user = async {
            let users: Vec<User> = self.get(api, "Users").await?;
            let has_all_libraries = |user: &&User| user.policy["EnableAllFolders"] == true;
            let preferred_user = users
                .iter()
                .filter(has_all_libraries)
                .max_by_key(|user| user.policy["IsAdministrator"] == true);
            preferred_user.map(|user| LibraryUserId(user.id.clone())).ok_or(ApiError::Forbidden {
                reason: "none of its users has access to every library",
                remedy: "Give an administrator access to all libraries",
            })
        };
        Ok(api.get_cached(Duration::from_mins(1), find_user).await?.0.clone())
    }
}
