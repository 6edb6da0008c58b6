//! Syncs tickets to issues in Gitea, Forgejo or GitHub.
//!
//! Neither API accepts an idempotency key. Each issue and comment therefore ends with a hidden
//! marker, which is looked up before an attempt with an unknown result is repeated.

use std::time::Duration;

use hyper::{Method, StatusCode, header};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Dispatcher, Ticket};
use crate::{
    config::{IssueTrackerConfig, IssueTrackerKind},
    notify::{ExternalIdentity, NotifyError, OutboundRequest},
    util::{escape_control_chars, format_local_time, truncate_chars, truncate_to_seconds},
};

/// Minimum interval between two ticket syncs, which GitHub requires of clients that write.
pub const MIN_SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// How far the tracker's clock may lag behind the local clock.
const MAX_CLOCK_SKEW: Duration = Duration::from_hours(48);
const MAX_PAGE_COUNT: usize = 200;

/// The sync state of a ticket's issue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IssueSyncState {
    issue: Option<Issue>,
    /// The ticket's `(open_count, is_open)` at the last successful sync.
    synced_revision: Option<(u32, bool)>,
    /// Whether an attempt started and its success was not recorded.
    is_unconfirmed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Issue {
    /// `number` is valid only in this repository.
    repository: String,
    number: u64,
    url: String,
}

impl IssueSyncState {
    pub(super) fn url(&self) -> Option<String> {
        self.issue.as_ref().map(|issue| issue.url.clone())
    }
}

impl Ticket {
    /// Returns `(open_count, is_open)`, which changes whenever the issue needs an update.
    fn get_revision(&self) -> (u32, bool) {
        (self.open_count, self.closed.is_none())
    }

    pub(super) fn needs_issue_sync(&self) -> bool {
        self.issue_sync.as_ref().is_some_and(|state| {
            state.is_unconfirmed || state.synced_revision != Some(self.get_revision())
        })
    }
}

impl Dispatcher {
    /// Marks an out-of-date ticket as being synced, and returns its key and its state before that.
    pub fn begin_next_issue_sync(&mut self) -> Option<(String, Ticket)> {
        // The issue of a flapping alert stays open, so that subscribers are not emailed on each
        // cycle.
        let is_deferred = |key: &str, ticket: &Ticket| {
            self.lifecycles.get(key).is_some_and(|lifecycle| lifecycle.is_flapping)
                && ticket.issue_sync.as_ref().is_some_and(|state| {
                    !state.is_unconfirmed && matches!(state.synced_revision, Some((_, true)))
                })
        };
        let outdated = self
            .tickets
            .iter()
            .filter(|(key, ticket)| ticket.needs_issue_sync() && !is_deferred(key, ticket));
        // A ticket that the tracker keeps rejecting must not block the others.
        let (key, ticket) = outdated.min_by_key(|(_, ticket)| {
            ticket.issue_sync.as_ref().is_some_and(|state| state.is_unconfirmed)
        })?;
        let key = key.clone();
        let ticket = ticket.clone();
        self.tickets.get_mut(&key)?.issue_sync.as_mut()?.is_unconfirmed = true;
        Some((key, ticket))
    }

    /// Stores the `sync_state` that `sync_issue` returned.
    pub fn record_issue_sync(&mut self, key: &str, sync_state: IssueSyncState) {
        if let Some(ticket) = self.tickets.get_mut(key) {
            ticket.issue_sync = Some(sync_state.into());
        }
    }
}

/// Verifies that the token can list the repository's issues.
pub async fn verify_access(config: &IssueTrackerConfig) -> Result<(), NotifyError> {
    IssueTrackerClient(config)
        .send_request::<Vec<Value>>(Method::GET, &[], &[], None)
        .await
        .map(drop)
}

/// Creates or updates the issue for `ticket`. Idempotent.
pub async fn sync_issue(
    config: &IssueTrackerConfig,
    key: &str,
    ticket: &Ticket,
    identity: &ExternalIdentity,
) -> Result<IssueSyncState, NotifyError> {
    let tracker = IssueTrackerClient(config);
    let repository = config.url.to_string();
    let IssueSyncState { issue, synced_revision, is_unconfirmed } =
        ticket.issue_sync.as_deref().cloned().unwrap_or_default();
    let id = identity.compute_fingerprint([key, &ticket.first_opened_at.to_string()]);
    let search_since =
        ticket.first_opened_at.checked_sub(MAX_CLOCK_SKEW).unwrap_or(Timestamp::UNIX_EPOCH);
    let build_synced_state = |issue| IssueSyncState {
        issue: Some(issue),
        synced_revision: Some(ticket.get_revision()),
        is_unconfirmed: false,
    };

    if let Some(issue) = issue.filter(|issue| issue.repository == repository) {
        match tracker
            .update_issue(&issue, &id, ticket, is_unconfirmed.then_some(search_since))
            .await
        {
            // The issue was deleted, so create it again.
            Err(NotifyError { status: Some(StatusCode::NOT_FOUND | StatusCode::GONE), .. }) => {}
            result => return result.map(|()| build_synced_state(issue)),
        }
    }
    let marker = format!("<!-- stackproof {id} -->");
    let existing = if is_unconfirmed {
        tracker.find_by_marker(&[], &marker, search_since).await?
    } else {
        None
    };
    let needs_update = ticket.closed.is_some()
        || (existing.is_some() && (synced_revision.is_some() || ticket.open_count > 1));
    let issue_json = match existing {
        Some(existing) => existing,
        None => {
            tracker
                .send_request(
                    Method::POST,
                    &[],
                    &[],
                    Some(build_issue_request(ticket, identity, &marker)),
                )
                .await?
        }
    };
    let number = issue_json["number"]
        .as_u64()
        .ok_or_else(|| "the issue tracker's response has no issue number".to_owned())?;
    let issue = Issue {
        repository,
        number,
        url: issue_json["html_url"].as_str().unwrap_or_default().to_owned(),
    };
    if needs_update {
        tracker.update_issue(&issue, &id, ticket, Some(search_since)).await?;
    }
    Ok(build_synced_state(issue))
}

fn build_issue_request(ticket: &Ticket, identity: &ExternalIdentity, marker: &str) -> Value {
    // A zero-width joiner prevents `@name` in the title from being a mention.
    let mut title = escape_control_chars(ticket.alert.title()).replace('@', "@\u{200d}");
    truncate_chars(&mut title, 200);
    let body = format!(
        "{}\n\nThis issue closes automatically when the alert resolves.\n\n{marker}",
        format_code_block(&format!(
            "{}\nOn: {}",
            ticket.alert.format_details(),
            identity.labels.get("instance")
        ))
    );
    json!({"title": title, "body": body})
}

/// Formats `text` as an indented code block, which has no closing fence for untrusted text to forge
/// and triggers no mentions.
fn format_code_block(text: &str) -> String {
    let mut text = text.to_owned();
    truncate_chars(&mut text, 10_000);
    text.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}

struct IssueTrackerClient<'a>(&'a IssueTrackerConfig);

impl IssueTrackerClient<'_> {
    /// Adds a comment, then opens or closes `issue`. If `dedup_since` is set, the comment is
    /// skipped when it has already been posted since then. `id` identifies the ticket in markers.
    async fn update_issue(
        &self,
        issue: &Issue,
        id: &str,
        ticket: &Ticket,
        dedup_since: Option<Timestamp>,
    ) -> Result<(), NotifyError> {
        let (state, comment) = match ticket.closed {
            Some(resolution_info) => (
                "closed",
                format!(
                    "{} at {}.",
                    resolution_info.resolution.as_title_prefix(),
                    format_local_time(resolution_info.at)
                ),
            ),
            None => (
                "open",
                format!(
                    "The alert is firing again (occurrence {}).\n\n{}",
                    ticket.open_count,
                    format_code_block(&ticket.alert.format_details())
                ),
            ),
        };
        let number = issue.number.to_string();
        let marker = format!("<!-- stackproof {id} {} {state} -->", ticket.open_count);
        let comments_path = [&*number, "comments"];
        let has_comment = match dedup_since {
            Some(since) => self.find_by_marker(&comments_path, &marker, since).await?.is_some(),
            None => false,
        };
        if !has_comment {
            self.send_request::<Value>(
                Method::POST,
                &comments_path,
                &[],
                Some(json!({"body": format!("{comment}\n\n{marker}")})),
            )
            .await?;
        }
        self.send_request::<Value>(Method::PATCH, &[&number], &[], Some(json!({"state": state})))
            .await
            .map(drop)
    }

    /// Finds the issue or comment that ends with `marker`. Uses the list API, because the search
    /// index lags behind recent writes.
    async fn find_by_marker(
        &self,
        path: &[&str],
        marker: &str,
        since: Timestamp,
    ) -> Result<Option<Value>, NotifyError> {
        let since = truncate_to_seconds(since).to_string();
        let mut previous_first_id = None;
        for page in 1..=MAX_PAGE_COUNT {
            let query = [
                ("state", "all"),
                ("since", &since),
                ("limit", "50"),
                ("per_page", "50"),
                ("page", &page.to_string()),
            ];
            let items: Vec<Value> = self.send_request(Method::GET, path, &query, None).await?;
            let first_id = items.first().map(|item| item["id"].clone());
            // Gitea returns all of an issue's comments on every page.
            if first_id.is_none() || first_id == previous_first_id {
                return Ok(None);
            }
            previous_first_id = first_id;
            let is_marked = |item: &Value| {
                item["body"].as_str().is_some_and(|body| body.trim_end().ends_with(marker))
            };
            if let Some(existing) = items.into_iter().find(is_marked) {
                return Ok(Some(existing));
            }
        }
        Err("the repository has too many recent issues to check for a duplicate".to_owned().into())
    }

    /// Sends an API request and parses its JSON response. `path` is relative to the repository's
    /// `issues` endpoint.
    async fn send_request<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<T, NotifyError> {
        let IssueTrackerConfig { kind, url, token, tls } = self.0;
        let api_url = url.with_edit(|url| {
            let repository_path =
                url.path().trim_end_matches('/').trim_end_matches(".git").to_owned();
            let split_index =
                repository_path.rmatch_indices('/').nth(1).map_or(0, |(index, _)| index);
            let (prefix, repository) = repository_path.split_at(split_index);
            let api_prefix = match kind {
                IssueTrackerKind::GitHub if url.host_str() == Some("github.com") => {
                    url.set_host(Some("api.github.com")).ok();
                    ""
                }
                IssueTrackerKind::GitHub => "/api/v3",
                IssueTrackerKind::Gitea => "/api/v1",
            };
            url.set_path(
                &[&[&*format!("{prefix}{api_prefix}/repos{repository}/issues")], path]
                    .concat()
                    .join("/"),
            );
            url.query_pairs_mut().clear().extend_pairs(query);
        });
        let request = OutboundRequest::new(method, api_url)
            .with_tls(tls.as_ref())
            .with_header(header::AUTHORIZATION, &format!("token {}", token.expose()))?;
        // GitHub requires a pause of a minute after any rate limit that names no time.
        let response = body.iter().fold(request, OutboundRequest::with_json).send().await.map_err(
            |error| NotifyError {
                is_permanent: error.is_permanent
                    || (error.status == Some(StatusCode::TOO_MANY_REQUESTS)
                        && error.retry_after.is_none()),
                ..error
            },
        )?;
        serde_json::from_str(&response).map_err(|_| {
            "unexpected response: the server is not an issue tracker API".to_owned().into()
        })
    }
}
