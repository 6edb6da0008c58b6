//! The HTTP routers and their handlers.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{DefaultBodyLimit, Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use tokio::sync::watch;
use tower_http::{CompressionLevel, compression::CompressionLayer};

use super::{
    IngestState, actions,
    auth::{self, Authenticator, IsAuthenticated},
    gatus, history, metrics, pages, query,
    state::{AppState, HandlerResult, build_error_response, build_shutdown_error},
};
use crate::{
    daemon::{EngineResponse, RequestError, ServerConfig, StateRequest},
    model::FindingFilter,
    report::{Report, StatusSnapshot, SuppressionEntry},
    util::duration_between,
};

const MAX_BODY_BYTES: usize = 64 << 10;
/// The buffer capacity reserved for each finding of a JSON report. It exceeds the average size in a
/// fleet, whose log findings are the largest.
const REPORT_BYTES_PER_FINDING: usize = 4 << 10;
/// The time limit from a request's headers to the start of its response.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The same limit for the ingestion routes.
const INGEST_TIMEOUT: Duration = Duration::from_secs(55);
/// The maximum time for which an unfinished first run keeps `/-/ready` failing.
const READINESS_TIMEOUT: Duration = Duration::from_secs(15);

/// Builds the router with only the ingestion routes.
pub fn build_ingest_router(
    ingest_state: Arc<IngestState>,
    server_config: watch::Receiver<ServerConfig>,
) -> Router {
    ingest_state
        .build_router()
        .layer(from_fn_with_state((server_config, INGEST_TIMEOUT), apply_timeout_and_headers))
}

/// Builds the router with only the public status page and its badges.
pub fn build_public_status_router(state: AppState) -> Router {
    let common_layer = from_fn_with_state(
        (state.server_config.clone(), REQUEST_TIMEOUT),
        apply_timeout_and_headers,
    );
    Router::new()
        .route("/", get(pages::handle_public_page))
        .route("/badge/{id}/{file_name}", get(history::handle_public_badge))
        .layer(create_compression_layer())
        .layer(common_layer)
        .with_state(state)
}

/// Builds the router with every route.
pub fn build_main_router(state: AppState, ingest_router: Router) -> Router {
    let server_config = &state.server_config;
    let authenticator = Arc::new(Authenticator::new(server_config.clone()));
    let read_routes = Router::new()
        .route("/", get(pages::handle_page))
        .route("/badge/{id}/{file_name}", get(history::handle_badge))
        .route("/metrics", get(handle_metrics))
        .route("/-/healthy", get(handle_healthy))
        .route("/-/ready", get(handle_ready))
        .route("/api/v1/report", get(handle_report))
        .route("/api/v1/suppressions", get(handle_list_suppressions))
        .route("/api/v1/maintenance", get(handle_list_maintenance))
        .route("/api/v1/history", get(history::handle_history))
        .route("/api/v1/uptime", get(history::handle_uptime))
        .route("/api/v1/endpoints/statuses", get(gatus::handle_statuses))
        .route("/api/v1/tickets", get(handle_list_tickets))
        .merge(query::build_router(state.engine.evaluator.clone()))
        .route_layer(from_fn_with_state(authenticator.clone(), auth::authenticate_read));
    let write_routes = Router::new()
        .route("/-/reload", post(handle_reload).put(handle_reload))
        .route("/api/v1/checks", post(actions::handle_run_checks))
        .route("/api/v1/repairs", post(actions::handle_repair))
        .route("/api/v1/suppressions", post(actions::handle_add_suppression))
        .route("/api/v1/suppressions/{id}", delete(actions::handle_remove_suppression))
        .route("/api/v1/acknowledgements", post(actions::handle_acknowledge))
        .route("/api/v1/maintenance", post(actions::handle_start_maintenance))
        .route("/api/v1/maintenance/{id}", delete(actions::handle_stop_maintenance))
        .route_layer(from_fn_with_state(authenticator, auth::authenticate_write));
    read_routes
        .merge(write_routes)
        .fallback(async || {
            build_error_response(StatusCode::NOT_FOUND, "there is no such path; try / or /metrics")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(create_compression_layer())
        .layer(from_fn_with_state(
            (server_config.clone(), REQUEST_TIMEOUT),
            apply_timeout_and_headers,
        ))
        .with_state(state)
        .merge(ingest_router)
}

fn create_compression_layer() -> CompressionLayer {
    CompressionLayer::new().quality(CompressionLevel::Fastest)
}

/// Middleware that applies `timeout` to the request, and adds the common response headers.
async fn apply_timeout_and_headers(
    State((server_config, timeout)): State<(watch::Receiver<ServerConfig>, Duration)>,
    request: Request,
    next: Next,
) -> Response {
    let result = tokio::time::timeout(timeout, next.run(request)).await;
    let mut response = result.unwrap_or_else(|_| {
        build_error_response(StatusCode::REQUEST_TIMEOUT, "the request timed out")
    });
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.extend(server_config.borrow().web.headers.clone());
    response
}

async fn handle_metrics(State(state): State<AppState>, headers: HeaderMap) -> HandlerResult {
    state.render(move |status_snapshot| metrics::render_metrics(status_snapshot, &headers)).await
}

async fn handle_report(
    State(state): State<AppState>,
    Extension(IsAuthenticated(is_authenticated)): Extension<IsAuthenticated>,
) -> HandlerResult {
    state
        .render(move |mut status_snapshot| {
            if !is_authenticated {
                status_snapshot.remove_log_text();
            }
            // Unused capacity is never resident, whereas growing the buffer would double its peak.
            let mut body = Vec::with_capacity(
                status_snapshot.snapshot.findings.len() * REPORT_BYTES_PER_FINDING,
            );
            match serde_json::to_writer(
                &mut body,
                &Report::new_lazy(&status_snapshot, &FindingFilter::default()),
            ) {
                Ok(()) => ([(header::CONTENT_TYPE, "application/json")], body).into_response(),
                Err(error) => RequestError::Failed(error.to_string()).into_response(),
            }
        })
        .await
}

async fn handle_healthy(State(state): State<AppState>) -> HandlerResult<&'static str> {
    state.get_status().await.map(|_| "stackproof is healthy.\n")
}

async fn handle_ready(State(state): State<AppState>) -> HandlerResult<(StatusCode, &'static str)> {
    let StatusSnapshot { snapshot, status, .. } = state.get_status().await?;
    let is_warming_up = duration_between(status.started_at, snapshot.taken_at) < READINESS_TIMEOUT
        && snapshot.findings.iter().any(|finding| finding.record.is_pending());
    Ok(if is_warming_up {
        (StatusCode::SERVICE_UNAVAILABLE, "stackproof is running its checks for the first time.\n")
    } else {
        (StatusCode::OK, "stackproof is ready.\n")
    })
}

async fn handle_reload(State(state): State<AppState>) -> HandlerResult<&'static str> {
    state.reload.force_reload().await.map(|()| "Reloaded.\n").map_err(RequestError::Failed)
}

async fn handle_list_suppressions(State(state): State<AppState>) -> HandlerResult {
    let suppressions = state.get_status().await?.snapshot.suppressions;
    Ok(Json(suppressions.iter().map(SuppressionEntry::from).collect::<Vec<_>>()).into_response())
}

async fn handle_list_maintenance(State(state): State<AppState>) -> HandlerResult {
    Ok(Json(state.get_status().await?.snapshot.maintenance).into_response())
}

async fn handle_list_tickets(State(state): State<AppState>) -> HandlerResult {
    let EngineResponse::Tickets(tickets) =
        state.send_state_request(StateRequest::ListTickets).await?
    else {
        return Err(build_shutdown_error());
    };
    Ok(Json(tickets).into_response())
}
