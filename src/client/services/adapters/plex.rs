//! Adapter for Plex Media Server.

use async_trait::async_trait;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::LIBRARY_ITEMS;
use crate::{
    client::services::{
        AdapterProfile, AnonymousAccessPolicy, ApiClient, ApiError, ApiResult, HealthIssue,
        Library, MediaServer, Series, ServiceAdapter, ServiceInfo, ServiceRole,
        container_settings::{SettingSource, SettingsLocation},
        kind::ServiceDescriptor,
        paging::Pager,
        request::{ApiRequest, ApiResponse, LenientNumber, LenientString},
    },
    model::{AlertLevel, MetricSample},
};

pub static DESCRIPTOR: ServiceDescriptor =
    ServiceDescriptor::new("plex", "Plex", ServiceRole::MediaServer, &Plex)
        .with_port(32400)
        .with_image_aliases(&["plex-next", "plexpass", "pms-docker"]);

const PAGE_SIZE: usize = 250;
const SHOW_TYPE_ID: u8 = 2;
/// For each counted item type: its `type` label, its section type and Plex's type id.
const COUNTED_ITEM_TYPES: [(&str, &str, u8); 5] = [
    ("movie", "movie", 1),
    ("series", "show", SHOW_TYPE_ID),
    ("episode", "show", 4),
    ("album", "artist", 9),
    ("track", "artist", 10),
];

pub struct Plex;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope<T> {
    media_container: T,
}

#[derive(Deserialize)]
struct Server {
    version: String,
    claimed: Option<Value>,
}

#[derive(Deserialize)]
struct Sections {
    #[serde(rename = "Directory", default)]
    entries: Vec<Section>,
}

/// A library, such as Movies or TV Shows.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    key: LenientString,
    #[serde(rename = "type")]
    kind: LenientString,
    refreshing: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Items {
    size: usize,
    total_size: Option<usize>,
    #[serde(rename = "Metadata", default)]
    entries: Vec<Show>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Show {
    rating_key: LenientString,
    title: LenientString,
    child_count: LenientNumber,
    leaf_count: LenientNumber,
    skip_children: Value,
}

#[async_trait]
impl ServiceAdapter for Plex {
    fn get_profile(&self) -> AdapterProfile {
        AdapterProfile {
            credential_hint: "as `PlexOnlineToken` in its Preferences.xml",
            settings_location: SettingsLocation {
                files: &[
                    "/config/Library/Application Support/Plex Media Server/Preferences.xml",
                    "/config/Plex Media Server/Preferences.xml",
                    "/config/Preferences.xml",
                ],
                secret: SettingSource::from_pattern(r#"PlexOnlineToken="([^"]*)"#),
                https_only: SettingSource::from_pattern(r#"secureConnections="(0)""#),
                ..SettingsLocation::default()
            },
            anonymous_access: AnonymousAccessPolicy::Configurable,
            min_version: &[1],
            ..AdapterProfile::default()
        }
    }

    async fn authenticate(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        list_sections(api).await?;
        self.get_public_info(api).await
    }

    async fn get_public_info(&self, api: &ApiClient) -> ApiResult<ServiceInfo> {
        let server: Server = parse_response(api.send(ApiRequest::get("identity")).await?)?;
        Ok(ServiceInfo::from_version(server.version))
    }

    async fn get_health_issues(&self, api: &ApiClient) -> ApiResult<Vec<HealthIssue>> {
        let server: Server = parse_response(api.send(ApiRequest::get("identity")).await?)?;
        let is_unclaimed = server.claimed.is_some_and(|claimed| !is_set(&claimed));
        Ok(Vec::from_iter(is_unclaimed.then(|| HealthIssue {
            source: "claim".into(),
            level: AlertLevel::Warn,
            message: "No Plex account has claimed this server, so apps cannot find it".into(),
            category: None,
        })))
    }

    async fn collect_metrics(&self, api: &ApiClient) -> ApiResult<Vec<MetricSample>> {
        let sections = list_sections(api).await?;
        let mut samples = Vec::new();
        for (label, section_type, type_id) in COUNTED_ITEM_TYPES {
            let mut count = 0;
            for section in sections.iter().filter(|section| &*section.kind == section_type) {
                count += get_page(api, section, type_id, 0, 0)
                    .await?
                    .total_size
                    .ok_or(ApiError::Incomplete)?;
            }
            samples.push(LIBRARY_ITEMS.build_sample("type", label, count as f64));
        }
        Ok(samples)
    }

    fn as_media_server(&self) -> Option<&dyn MediaServer> {
        Some(self)
    }
}

#[async_trait]
impl MediaServer for Plex {
    async fn get_library(&self, api: &ApiClient) -> ApiResult<Library> {
        let mut library = Library::default();
        for section in list_sections(api).await?.iter().filter(|section| &*section.kind == "show") {
            library.is_scanning |= is_set(&section.refreshing);
            let mut pager = Pager::default();
            while pager.has_more() {
                let page = get_page(api, section, SHOW_TYPE_ID, pager.offset, PAGE_SIZE).await?;
                pager.advance(page.entries.len(), page.total_size.unwrap_or(page.size))?;
                library.series.extend(page.entries.into_iter().map(|show| Series {
                    // The owner may have hidden the only season.
                    season_count: if is_set(&show.skip_children) {
                        Some(1)
                    } else {
                        show.child_count.as_count()
                    },
                    episode_count: Some(show.leaf_count.as_u64()),
                    id: show.rating_key.0,
                    title: show.title.0,
                }));
            }
        }
        Ok(library)
    }

    async fn refresh_series(&self, api: &ApiClient, series_id: &str) -> ApiResult<()> {
        let request = ApiRequest::get("library/metadata")
            .with_method(hyper::Method::PUT)
            .with_segment(series_id)
            .with_segment("refresh");
        send_request(api, request).await?.error_for_status().map(drop)
    }

    async fn has_seasons(&self, api: &ApiClient, series_id: &str) -> ApiResult<bool> {
        let request =
            ApiRequest::get("library/metadata").with_segment(series_id).with_segment("children");
        let response = send_request(api, request.with_query("excludeAllLeaves", 1)).await?;
        if response.status == 404 {
            return Err(ApiError::Incomplete);
        }
        Ok(!parse_response::<Items>(response)?.entries.is_empty())
    }
}

/// Whether `flag` is true. Plex encodes a boolean as `true`, `1` or `"1"`.
fn is_set(flag: &Value) -> bool {
    *flag == true || LenientNumber::from_json(flag).as_u64() == 1
}

async fn send_request(api: &ApiClient, request: ApiRequest) -> ApiResult<ApiResponse> {
    api.send(request.with_header("x-plex-token", api.secret())).await
}

fn parse_response<T: DeserializeOwned>(response: ApiResponse) -> ApiResult<T> {
    // Plex's own 401 is an HTML page, which would otherwise be attributed to a proxy.
    if response.status == 401 && response.get_header("www-authenticate").is_none() {
        return Err(ApiError::Rejected);
    }
    Ok(response.into_json::<Envelope<T>>()?.media_container)
}

async fn list_sections(api: &ApiClient) -> ApiResult<Vec<Section>> {
    Ok(parse_response::<Sections>(send_request(api, ApiRequest::get("library/sections")).await?)?
        .entries)
}

async fn get_page(
    api: &ApiClient,
    section: &Section,
    type_id: u8,
    start: usize,
    page_size: usize,
) -> ApiResult<Items> {
    let request = ApiRequest::get("library/sections")
        .with_segment(&section.key)
        .with_segment("all")
        .with_query("type", type_id);
    let request = request
        .with_header("x-plex-container-start", Some(start))
        .with_header("x-plex-container-size", Some(page_size));
    parse_response(send_request(api, request).await?)
}
