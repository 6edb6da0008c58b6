//! Capability traits that service adapters implement.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use async_trait::async_trait;
use jiff::Timestamp;

use super::{
    ApiClient, ApiError, ApiResult, Download, Grab, Import, Indexer, Library, PathMapping,
    PeerSettings, PortForwardingSettings, ProviderAccount, RootFolder, ServiceConnection,
};

#[async_trait]
pub trait DownloadClient: Sync {
    /// Returns all downloads, finished or not.
    async fn list_downloads(&self, api: &ApiClient) -> ApiResult<Vec<Download>>;

    /// Returns the client's download directory for `category`, followed by the fallback directories
    /// that apply until it is created.
    async fn get_download_directories(
        &self,
        api: &ApiClient,
        category: &str,
    ) -> ApiResult<Vec<PathBuf>>;

    /// Returns the peer settings of a torrent client.
    async fn get_peer_settings(&self, _: &ApiClient) -> ApiResult<PeerSettings> {
        Ok(PeerSettings::default())
    }

    /// Sets the port on which a torrent client accepts peers.
    async fn set_listen_port(&self, _: &ApiClient, _port: u16) -> ApiResult<()> {
        Err(ApiError::UnexpectedResponse("no listening port".into()))
    }
}

/// A VPN gateway with an API.
#[async_trait]
pub trait PortForwarder: Sync {
    /// Reads the port forwarding settings from the container environment `env`.
    fn parse_forwarding_settings(&self, env: &BTreeMap<String, String>) -> PortForwardingSettings;

    /// Returns the ports that the provider has assigned.
    async fn get_forwarded_ports(&self, api: &ApiClient) -> ApiResult<Vec<u16>>;
}

/// A service that imports downloads into a library.
#[async_trait]
pub trait LibraryManager: Sync {
    /// Returns the downloads that await import. A season pack is one download.
    async fn get_queue(&self, api: &ApiClient) -> ApiResult<Vec<Download>>;

    /// Returns the releases sent to a download client after `since`.
    async fn list_grabs(&self, api: &ApiClient, since: Timestamp) -> ApiResult<Vec<Grab>>;

    /// Returns up to `max_count` imports after `since`, newest first.
    async fn list_imports(
        &self,
        api: &ApiClient,
        since: Timestamp,
        max_count: usize,
    ) -> ApiResult<Vec<Import>>;

    /// Whether `download` was imported, ignored or marked as failed.
    async fn is_download_handled(&self, api: &ApiClient, download: &Download) -> ApiResult<bool>;

    /// Removes the download `download_id` and its files from its client, and blocklists the release.
    /// Returns `false`, and changes nothing, unless the download is still incomplete.
    async fn remove_incomplete_download(
        &self,
        api: &ApiClient,
        download_id: &str,
    ) -> ApiResult<bool>;

    async fn get_root_folders(&self, api: &ApiClient) -> ApiResult<Vec<RootFolder>>;

    async fn get_path_mappings(&self, api: &ApiClient) -> ApiResult<Vec<PathMapping>>;
}

#[async_trait]
pub trait MediaServer: Sync {
    async fn get_library(&self, api: &ApiClient) -> ApiResult<Library>;

    /// Whether the server lists at least one season for `series_id`.
    async fn has_seasons(&self, api: &ApiClient, series_id: &str) -> ApiResult<bool>;

    /// Starts a refresh of the metadata of `series_id`.
    async fn refresh_series(&self, api: &ApiClient, series_id: &str) -> ApiResult<()>;

    /// Returns the episode count by series id, for a server whose `get_library` omits it. Series
    /// without episodes are absent.
    async fn count_episodes(&self, _: &ApiClient) -> ApiResult<HashMap<String, u64>> {
        Ok(HashMap::new())
    }
}

/// An indexer, or a service that manages several.
#[async_trait]
pub trait IndexerSource: Sync {
    /// Returns the enabled indexers, with their queries after `since`.
    async fn list_indexers(&self, api: &ApiClient, since: Timestamp) -> ApiResult<Vec<Indexer>>;
}

/// A service that depends on other services.
#[async_trait]
pub trait ConnectionSource: Sync {
    /// Returns the enabled connections, with the status that is available without side effects.
    async fn get_connections(&self, api: &ApiClient) -> ApiResult<Vec<ServiceConnection>>;

    /// Like `get_connections`, but makes the service test each one. The service records a failed
    /// test against that connection.
    async fn test_connections(&self, api: &ApiClient) -> ApiResult<Vec<ServiceConnection>> {
        self.get_connections(api).await
    }
}

/// A service that knows its providers' quotas.
#[async_trait]
pub trait QuotaSource: Sync {
    /// Whether the service can report an account's expiry date.
    fn supports_expiry_dates(&self) -> bool {
        true
    }

    /// Returns the enabled accounts.
    async fn list_accounts(
        &self,
        api: &ApiClient,
        now: Timestamp,
    ) -> ApiResult<Vec<ProviderAccount>>;
}
