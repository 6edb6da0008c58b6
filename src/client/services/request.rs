//! Request, response and error types for service APIs.

use std::{fmt::Display, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::{HeaderMap, Method, StatusCode, body::Bytes, header};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::Credential;
use crate::client::http::HttpError;

/// Enough for 40,000 torrents from a client without pagination.
pub const MAX_RESPONSE_BYTES: usize = 16 << 20;

pub type ApiResult<T> = Result<T, ApiError>;

/// A failed API request. No variant contains the raw response, which may hold secrets.
#[derive(Clone, Debug)]
pub enum ApiError {
    /// The service requires a credential, and none is available.
    NoCredential,
    /// The service rejected the credential.
    Rejected,
    /// The credential was rejected earlier and is not retried, because the service bans clients
    /// after repeated failures.
    LockoutBackoff,
    /// The service denies access regardless of the credential.
    Forbidden {
        /// The cause, as a clause that follows "because".
        reason: &'static str,
        remedy: &'static str,
    },
    /// The request would consume API quota.
    ConsumesQuota,
    /// The service reports that it is starting.
    Starting,
    /// The service reports an error, with this message.
    ServerError(String),
    /// No complete response was received.
    Network(Arc<HttpError>),
    /// A redirect points to this other origin, to which the credential must not be sent.
    CrossOriginRedirect(String),
    /// The response is from another program or has an unknown format. The text is a noun phrase
    /// that describes the response.
    UnexpectedResponse(String),
    /// The response or the list exceeds the size limit.
    TooLarge,
    /// A list ended early, or changed while it was being read.
    Incomplete,
}

impl From<HttpError> for ApiError {
    fn from(error: HttpError) -> Self {
        Self::Network(error.into())
    }
}

/// An API request, relative to the service's base URL.
#[derive(Clone)]
pub(super) struct ApiRequest {
    pub method: Method,
    /// Stored as segments, so that an untrusted id cannot span several of them.
    pub path_segments: Vec<String>,
    pub query: Vec<(&'static str, String)>,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
}

impl ApiRequest {
    pub fn get(path: &str) -> Self {
        let path_segments =
            path.split('/').filter(|segment| !segment.is_empty()).map(String::from).collect();
        let headers = vec![("accept", "application/json".into())];
        Self { method: Method::GET, path_segments, query: Vec::new(), headers, body: Bytes::new() }
    }

    pub fn post(path: &str) -> Self {
        Self { method: Method::POST, ..Self::get(path) }
    }

    pub fn with_method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    pub fn with_segment(mut self, segment: &str) -> Self {
        self.path_segments.push(segment.into());
        self
    }

    pub fn with_query(mut self, name: &'static str, value: impl Display) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    /// Adds the header `name`, unless `value` is `None`.
    pub fn with_header(mut self, name: &'static str, value: Option<impl Display>) -> Self {
        self.headers.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub fn with_basic_auth(self, credential: Option<&Credential>) -> Self {
        let encoded = credential.map(|credential| {
            BASE64_STANDARD.encode(format!("{}:{}", credential.user(), credential.secret()))
        });
        self.with_header("authorization", encoded.map(|encoded| format!("Basic {encoded}")))
    }

    pub fn with_json(self, body: &Value) -> Self {
        Self { body: body.to_string().into(), ..self }
            .with_header("content-type", Some("application/json"))
    }

    pub fn with_form(self, fields: &[(&str, &str)]) -> Self {
        let body = Serializer::new(String::new()).extend_pairs(fields).finish().into();
        Self { body, ..self }.with_header("content-type", Some("application/x-www-form-urlencoded"))
    }
}

/// A fully buffered response.
pub(super) struct ApiResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl ApiResponse {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the `Set-Cookie` values in the format of a `Cookie` header.
    pub fn get_cookies(&self) -> Option<String> {
        let set_cookies = self.headers.get_all(header::SET_COOKIE).iter();
        let pairs: Vec<_> =
            set_cookies.filter_map(|line| line.to_str().ok()?.split(';').next()).collect();
        (!pairs.is_empty()).then(|| pairs.join("; "))
    }

    pub fn decode_text(&self) -> std::borrow::Cow<'_, str> {
        encoding_rs::UTF_8.decode(&self.body).0
    }

    /// Whether the body starts with `<`, as HTML and XML do.
    pub fn is_web_page(&self) -> bool {
        self.body.trim_ascii_start().starts_with(b"<")
    }

    /// Returns `self` for a 2xx status, or else the error that the status usually indicates.
    pub fn error_for_status(self) -> ApiResult<Self> {
        let is_challenge = self
            .get_header("www-authenticate")
            .is_some_and(|challenge| challenge.starts_with("Basic"));
        match self.status.as_u16() {
            200..300 => Ok(self),
            // A proxy's 401 does not show whether the service's credential is valid.
            401 if is_challenge => {
                Err(ApiError::UnexpectedResponse("a proxy's authentication challenge".into()))
            }
            401 | 403 if !self.is_web_page() => Err(ApiError::Rejected),
            503 => Err(ApiError::Starting),
            status @ 500.. => Err(ApiError::ServerError(format!("status {status}"))),
            status => Err(ApiError::UnexpectedResponse(format!("status {status}"))),
        }
    }

    /// Parses the body as JSON. Fails like `error_for_status` unless the status is 2xx.
    pub fn into_json<T: for<'a> Deserialize<'a>>(self) -> ApiResult<T> {
        self.error_for_status()?.parse()
    }

    /// Parses the body as JSON, regardless of the status.
    pub fn parse<T: for<'a> Deserialize<'a>>(&self) -> ApiResult<T> {
        serde_json::from_str(&self.decode_text()).map_err(|error| {
            if error.is_eof() && !self.body.is_empty() {
                ApiError::Incomplete
            } else {
                self.to_unexpected_error()
            }
        })
    }

    pub fn to_unexpected_error(&self) -> ApiError {
        ApiError::UnexpectedResponse(
            if self.is_web_page() { "a web page" } else { "an unexpected body" }.into(),
        )
    }
}

/// A JSON number, a numeric string, or a missing value.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LenientNumber(pub Option<f64>);

impl LenientNumber {
    pub fn from_json(value: &Value) -> Self {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        Self(number.filter(|number| number.is_finite()))
    }

    /// Returns 0 for a missing or negative value.
    pub fn as_u64(self) -> u64 {
        self.0.unwrap_or_default() as u64
    }

    /// Returns `None` for a missing or negative value.
    pub fn as_count(self) -> Option<u64> {
        self.0.filter(|&number| number >= 0.0).map(|number| number as u64)
    }

    /// Returns `None` unless the value is from 1 to 65535.
    pub fn as_port(self) -> Option<u16> {
        self.as_u64().try_into().ok().filter(|&port| port != 0)
    }

    /// Interprets the value as Unix seconds. Returns `None` for 0 or less, which means "never".
    pub fn to_timestamp(self) -> Option<Timestamp> {
        Timestamp::from_second(self.0.filter(|&seconds| seconds > 0.0)? as i64).ok()
    }
}

impl<'de> Deserialize<'de> for LenientNumber {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_json(&Value::deserialize(deserializer)?))
    }
}

/// A JSON string or number as text. Empty for any other or a missing value.
#[derive(Clone, Debug, Default)]
pub(super) struct LenientString(pub String);

impl LenientString {
    pub fn from_json(value: Value) -> Self {
        Self(match value {
            Value::String(text) => text,
            Value::Number(number) => number.to_string(),
            _ => String::new(),
        })
    }

    pub fn into_non_empty(self) -> Option<String> {
        Some(self.0).filter(|text| !text.is_empty())
    }

    /// Parses the text as an RFC 3339 timestamp.
    pub fn to_timestamp(&self) -> Option<Timestamp> {
        self.0.parse().ok()
    }
}

impl std::ops::Deref for LenientString {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for LenientString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::from_json)
    }
}
