//! Posts Alertmanager's webhook payload, or a body rendered from a configured template.

use std::collections::BTreeMap;

use async_trait::async_trait;
use hyper::{HeaderMap, Method, header::HeaderName};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::{
    Notification, Notifier, NotifyError, alert::QueuedNotification, request::OutboundRequest,
};
use crate::{
    config_types::{Secret, SecretUrl, TlsConfig, deserialize_request_headers},
    template::BodyTemplate,
};

const DEFAULT_MAX_TEXT_BYTES: usize = 3500;
/// Keeps the payload below 1 MiB, the default limit of many servers.
const MAX_GROUP_SIZE: usize = 500;
/// Go's zero time, which Alertmanager sends as `endsAt` of a firing alert.
const GO_ZERO_TIME: &str = "0001-01-01T00:00:00Z";

/// A generic HTTP POST endpoint. It receives Alertmanager's webhook payload unless `body` is set.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    /// The URL to POST to.
    pub url: SecretUrl,
    /// Headers to send.
    #[serde(default, deserialize_with = "deserialize_request_headers")]
    #[schemars(with = "BTreeMap<String, Secret>", skip_serializing)]
    pub headers: HeaderMap,
    /// A Go template for the body.
    pub body: Option<BodyTemplate>,
    /// Secrets that the template can use, as `.Secrets.NAME`.
    #[serde(default)]
    pub secrets: BTreeMap<String, Secret>,
    /// The maximum length of the template's `.Text`, in bytes. Default: 3500.
    pub max_length: Option<usize>,
    /// TLS settings for the server.
    pub tls: Option<TlsConfig>,
}

#[async_trait]
impl Notifier for WebhookConfig {
    async fn send(
        &self,
        channel_name: &str,
        notification: &Notification,
    ) -> Result<(), NotifyError> {
        let payload = build_payload(channel_name, notification);
        let body = match &self.body {
            None => payload.to_string(),
            Some(template) => {
                let data = build_template_data(&payload, notification, self);
                let template = template.clone();
                let secrets = self.secrets.clone();
                // A slow template must not block the thread that runs checks and serves HTTP.
                let rendered = spawn_blocking(move || template.render(data, &secrets)).await;
                rendered
                    .unwrap_or_else(|error| Err(error.to_string()))
                    .map_err(NotifyError::from_render_error)?
            }
        };
        let request = OutboundRequest::new(Method::POST, (*self.url).clone())
            .with_tls(self.tls.as_ref())
            .with_body("application/json", body);
        request
            .with_header(HeaderName::from_static("idempotency-key"), &notification.key)?
            .with_headers(&self.headers)
            .send()
            .await
            .map(drop)
    }

    fn list_destinations(&self) -> Vec<String> {
        vec![self.url.expose().to_string()]
    }

    fn get_max_group_size(&self) -> usize {
        MAX_GROUP_SIZE
    }

    fn validate(&self) -> Result<(), String> {
        let Some(body) = &self.body else { return Ok(()) };
        let is_json = self
            .headers
            .get("content-type")
            .is_none_or(|content_type| content_type.to_str().unwrap_or_default().contains("json"));
        body.validate_output(&self.secrets, is_json).map_err(|message| format!("body: {message}"))
    }
}

fn build_payload(receiver: &str, notification: &Notification) -> Value {
    let identity = &notification.identity;
    let status = if notification.is_resolved() { "resolved" } else { "firing" };
    let to_json = |(lifecycle_key, QueuedNotification { reason, alert, .. }): &(
        String,
        QueuedNotification,
    )| {
        let mut annotations = json!(alert.annotations);
        if let Some(resolution_info) = reason.resolution_info() {
            annotations["resolution"] = json!(resolution_info.resolution);
        }
        json!({
            "status": if reason.resolution_info().is_some() { "resolved" } else { "firing" },
            "labels": identity.merge_labels(&alert.labels),
            "annotations": annotations,
            "startsAt": alert.started_at,
            "endsAt": reason.resolution_info().map_or(json!(GO_ZERO_TIME), |resolution_info| json!(resolution_info.at)),
            "generatorURL": alert.annotations.get("link").unwrap_or(&identity.url),
            "fingerprint": identity.compute_fingerprint([lifecycle_key.as_str()]),
        })
    };
    let alerts: Vec<_> = notification.entries.iter().map(to_json).collect();
    let group_labels: Vec<_> =
        identity.labels.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
    json!({
        "version": "4",
        "receiver": receiver,
        "status": status,
        "groupKey": format!("{{}}:{{{}}}", group_labels.join(", ")),
        "groupLabels": identity.labels,
        "commonLabels": find_common_entries(&alerts, "labels"),
        "commonAnnotations": find_common_entries(&alerts, "annotations"),
        "externalURL": identity.url,
        "truncatedAlerts": 0,
        "alerts": alerts,
    })
}

/// Returns the entries of the object `field` that are equal in all `alerts`.
fn find_common_entries<'a>(alerts: &'a [Value], field: &str) -> BTreeMap<&'a String, &'a Value> {
    let first_alert_entries =
        alerts.first().and_then(|alert| alert[field].as_object()).into_iter().flatten();
    first_alert_entries
        .filter(|(name, value)| alerts.iter().all(|alert| alert[field][name.as_str()] == **value))
        .collect()
}

/// Returns `payload` with the field names that Alertmanager's templates use, plus `Title`, `Text`,
/// `Severity` and `Key`.
fn build_template_data(
    payload: &Value,
    notification: &Notification,
    config: &WebhookConfig,
) -> Value {
    let capitalise_keys = |object: &Value| -> Value {
        let fields = object.as_object().into_iter().flatten();
        fields.map(|(name, value)| (name[..1].to_uppercase() + &name[1..], value.clone())).collect()
    };
    let mut data = capitalise_keys(payload);
    data["Alerts"] =
        payload["alerts"].as_array().into_iter().flatten().map(capitalise_keys).collect();
    data["Title"] = notification.format_title().into();
    data["Text"] =
        notification.format_body(config.max_length.unwrap_or(DEFAULT_MAX_TEXT_BYTES)).into();
    data["Severity"] = notification.severity().as_str().into();
    data["Key"] = notification.key.as_str().into();
    data
}
