//! The handlers of the operator's actions, which need the API token.

use axum::{
    Json,
    body::Bytes,
    extract::{Path, State},
    http::StatusCode,
    response::IntoResponse,
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::{
    routes::REQUEST_TIMEOUT,
    state::{AppState, HandlerResult, build_shutdown_error},
};
use crate::{
    config_types::ConfigDuration,
    daemon::{self, EngineResponse, RepairRequest, RequestError, RunChecksRequest, StateRequest},
    model::{EventFilter, FindingFilter, MaintenancePeriod, Suppression},
    report::SuppressionEntry,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FindingFilterParams {
    check: Option<String>,
    service: Option<String>,
    subject: Option<String>,
}

/// Responds with the report, or with 202 if the checks are slow. The checks continue in either
/// case.
pub(super) async fn handle_run_checks(State(state): State<AppState>, body: Bytes) -> HandlerResult {
    let FindingFilterParams { check, service, subject } = parse_json_body(&body)?;
    let filter = FindingFilter { checks: Vec::from_iter(check), service, subject };
    let request =
        RunChecksRequest { filter, allow_disruptive: false, is_from_repair: false, config: None };
    respond_within_timeout(&state, daemon::Request::RunChecks(request)).await
}

/// Responds with the repair's outcome, or with 202 if it is slow. The repair continues in either case.
pub(super) async fn handle_repair(State(state): State<AppState>, body: Bytes) -> HandlerResult {
    respond_within_timeout(
        &state,
        daemon::Request::Repair(RepairRequest::Run(parse_json_body(&body)?)),
    )
    .await
}

async fn respond_within_timeout(state: &AppState, request: daemon::Request) -> HandlerResult {
    let mut responses = state.engine.send_request(request);
    let wait_for_response = async {
        loop {
            match responses.recv().await.ok_or_else(build_shutdown_error)? {
                EngineResponse::Report(report) => {
                    return state.render(move |_| Json(report).into_response()).await;
                }
                EngineResponse::Repairs(entries) => return Ok(Json(entries).into_response()),
                EngineResponse::Error(error) => return Err(error),
                _ => {}
            }
        }
    };
    let build_accepted_response =
        |_| Ok((StatusCode::ACCEPTED, Json(json!({"status": "running"}))).into_response());
    tokio::time::timeout(REQUEST_TIMEOUT * 3 / 4, wait_for_response)
        .await
        .unwrap_or_else(build_accepted_response)
}

fn parse_json_body<T: serde::de::DeserializeOwned>(body: &[u8]) -> HandlerResult<T> {
    serde_json::from_str(&encoding_rs::UTF_8.decode(body).0)
        .map_err(|error| RequestError::Invalid(error.to_string()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSuppression {
    check: Option<String>,
    service: Option<String>,
    #[serde(alias = "host")]
    subject: Option<String>,
    event_id: Option<u32>,
    source: Option<String>,
    pattern: Option<String>,
    reason: String,
    #[serde(rename = "for")]
    duration: Option<ConfigDuration>,
}

pub(super) async fn handle_add_suppression(
    State(state): State<AppState>,
    body: Bytes,
) -> HandlerResult {
    let NewSuppression { check, service, subject, event_id, source, pattern, reason, duration } =
        parse_json_body(&body)?;
    let events = EventFilter { event_id, source, pattern };
    let check = check.or(events.describe().map(|_| EventFilter::CHECK.into()));
    let suppression = Suppression {
        service,
        subject,
        events,
        ..Suppression::new(check, reason, Timestamp::now(), duration.map(|duration| duration.0))
    };
    state.send_state_request(StateRequest::Suppress(suppression.clone())).await?;
    Ok((StatusCode::CREATED, Json(SuppressionEntry::from(&suppression))).into_response())
}

pub(super) async fn handle_remove_suppression(
    State(state): State<AppState>,
    Path(id): Path<String>,
) -> HandlerResult<StatusCode> {
    state.send_state_request(StateRequest::Unsuppress(id)).await.map(|_| StatusCode::NO_CONTENT)
}

pub(super) async fn handle_acknowledge(
    State(state): State<AppState>,
    body: Bytes,
) -> HandlerResult {
    let request = StateRequest::Acknowledge(parse_json_body(&body)?);
    let EngineResponse::Acknowledged(findings) = state.send_state_request(request).await? else {
        return Err(build_shutdown_error());
    };
    Ok((StatusCode::CREATED, Json(findings)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewMaintenance {
    service: Option<String>,
    #[serde(rename = "for")]
    duration: ConfigDuration,
    at: Option<String>,
    reason: Option<String>,
}

pub(super) async fn handle_start_maintenance(
    State(state): State<AppState>,
    body: Bytes,
) -> HandlerResult {
    let NewMaintenance { service, duration, at, reason } = parse_json_body(&body)?;
    let period =
        MaintenancePeriod::new(service, at.as_deref(), duration.0, reason, Timestamp::now())
            .map_err(RequestError::Invalid)?;
    state.send_state_request(StateRequest::StartMaintenance(period.clone())).await?;
    Ok((StatusCode::CREATED, Json(period)).into_response())
}

pub(super) async fn handle_stop_maintenance(
    State(state): State<AppState>,
    Path(id): Path<String>,
) -> HandlerResult<StatusCode> {
    state
        .send_state_request(StateRequest::StopMaintenance(id))
        .await
        .map(|_| StatusCode::NO_CONTENT)
}
