//! `stackproof agent`: sends this machine's reports to a remote `serve`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use hyper::{HeaderMap, StatusCode, header};
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout};

use super::{context::CliContext, output, progress::Spinner};
use crate::{
    client::{
        http::{HttpRequest, MAX_BODY_BYTES},
        redact::{self, SecretSource},
    },
    config_types::{ConfigDuration, HttpUrl, Id, Redactor, yaml},
    daemon::RequestError,
    fleet::agent::Agent,
    util::truncate_chars,
};

const WINDOWS_AGENT: &str = include_str!("../../examples/stackproof-agent.ps1");
const TOKEN_VARIABLE: &str = "STACKPROOF_TOKEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(2);

#[derive(clap::Args)]
#[command(after_help = "Example:
  stackproof agent --server http://nas:10463 --token-file token.txt --once

The token is read from STACKPROOF_TOKEN, or from a file. `stackproof token` generates one.")]
pub struct Args {
    /// The URL at which `serve` accepts reports, such as http://nas:10463
    #[arg(
        long,
        value_name = "URL",
        env = "STACKPROOF_SERVER",
        required_unless_present = "powershell"
    )]
    server: Option<HttpUrl>,
    /// This machine's name on the server [default: its host name]
    #[arg(long, env = "STACKPROOF_NAME")]
    name: Option<Id>,
    /// The file that contains this machine's token
    #[arg(long, value_name = "FILE", env = "STACKPROOF_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// The time between reports
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    interval: ConfigDuration,
    /// Send one report, and print whether it was accepted
    #[arg(long)]
    once: bool,
    /// Print the agent for Windows instead
    #[arg(long)]
    powershell: bool,
}

/// The client for the server's telemetry endpoint.
struct ReportClient {
    address: HttpUrl,
    headers: HeaderMap,
}

pub async fn run(args: Args, context: &CliContext) -> anyhow::Result<()> {
    let Some(address) = args.server.filter(|_| !args.powershell) else {
        return Ok(output::print(WINDOWS_AGENT)?);
    };
    let report_client = ReportClient::new(&address, &read_token(args.token_file)?)?;
    let loaded_config = Arc::new(context.config_source.load(&context.list_check_names())?);
    let name = match args.name.as_ref().or(loaded_config.config.reliability.name.as_ref()) {
        Some(name) => name.to_string(),
        None => nix::unistd::gethostname()?.to_string_lossy().into(),
    };
    let mut agent = Agent::default();
    if args.once {
        let spinner = Spinner::start("Collecting and sending the report");
        report_client.send(&agent.collect_report(&name, &loaded_config).await).await?;
        drop(spinner);
        return output::print_line(format_args!("Reported to {address} as {name}."));
    }
    tracing::info!("reporting to {address} as {name}");
    loop {
        let next_report_at = Instant::now() + args.interval.0;
        report_client
            .send_with_retry(&agent.collect_report(&name, &loaded_config).await, next_report_at)
            .await;
        sleep_until(next_report_at).await;
    }
}

/// Reads the token from `file` or the environment. It is not a flag, because other users can see
/// command lines.
fn read_token(file: Option<PathBuf>) -> anyhow::Result<String> {
    let token = match file {
        Some(file) => yaml::read(&file)?,
        None => std::env::var(TOKEN_VARIABLE).unwrap_or_default(),
    };
    match token.trim() {
        "" => Err(RequestError::Invalid(format!(
            "set the host's token in {TOKEN_VARIABLE}, or pass --token-file"
        ))
        .into()),
        token => Ok(token.into()),
    }
}

impl ReportClient {
    fn new(base_url: &HttpUrl, token: &str) -> Result<Self, RequestError> {
        redact::register_secrets(SecretSource::Configured, Redactor::new([token]));
        let bearer = format!("Bearer {token}").try_into();
        let bearer =
            bearer.map_err(|_| RequestError::Invalid("the token must be one line".into()))?;
        let path = format!("{}/api/v1/telemetry", base_url.expose().path().trim_end_matches('/'));
        let json = header::HeaderValue::from_static("application/json");
        Ok(Self {
            address: base_url.with_edit(|url| url.set_path(&path)),
            headers: [(header::AUTHORIZATION, bearer), (header::CONTENT_TYPE, json)]
                .into_iter()
                .collect(),
        })
    }

    /// Retries until `deadline`, when the next report is due. That report includes this one's data,
    /// so nothing is lost.
    async fn send_with_retry(&self, report: &Value, deadline: Instant) {
        let mut retry_delay = Duration::from_secs(1);
        let mut has_failed = false;
        while let Err(error) = self.send(report).await {
            if !std::mem::replace(&mut has_failed, true) {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "the report was not accepted; retrying"
                );
            }
            sleep_until((Instant::now() + retry_delay).min(deadline)).await;
            if Instant::now() >= deadline {
                return;
            }
            retry_delay = (retry_delay * 2).min(MAX_RETRY_DELAY);
        }
        if has_failed {
            tracing::info!("the report was accepted");
        }
    }

    async fn send(&self, report: &Value) -> anyhow::Result<()> {
        let request = HttpRequest::post_outbound(
            &self.address,
            &self.headers,
            report.to_string(),
            CONNECT_TIMEOUT,
        );
        let exchange = async {
            let mut response = request.send().await?;
            response.read_body(MAX_BODY_BYTES).await.map(|body| (response.status, body.bytes))
        };
        let result = timeout(REQUEST_TIMEOUT, exchange).await.ok();
        let result = result.with_context(|| format!("no response from {}", self.address))?;
        let (status, body) = result.map_err(|error| anyhow!("{error}"))?;
        let response_json: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (status, response_json["new"].as_bool(), response_json["error"].as_str()) {
            (StatusCode::OK, Some(is_new), _) => {
                if !is_new {
                    tracing::warn!(
                        "the server already has a report at least this recent; if this persists, check this machine's clock"
                    );
                }
                Ok(())
            }
            (.., Some(message)) => {
                let mut message = redact::redact_secrets(message, []);
                truncate_chars(&mut message, 200);
                bail!("{} rejected the report: {message}", self.address)
            }
            _ => bail!("{} returned {status}, which is not a stackproof response", self.address),
        }
    }
}
