//! Validation rules that involve more than one configuration value.

use std::collections::HashSet;

use super::{AlertingConfig, Config, IssueTrackerConfig, proof};
use crate::{config_types::yaml::PathSegment, util::format_unknown_name};

/// The YAML path of an invalid value, and the error message.
pub(super) type ValidationError = (Vec<PathSegment>, String);

/// Returns the first error in `config`. `check_names` lists the valid categories and check ids.
pub fn validate(config: &Config, check_names: &[&str]) -> Result<(), ValidationError> {
    if let Some(name) = config.checks.keys().find(|name| !check_names.contains(&name.as_str())) {
        let message = format_unknown_name("check", name, check_names.iter().copied());
        return Err((vec!["checks".into(), name.as_str().into()], message));
    }
    validate_storage(config)?;
    validate_services(config)?;
    super::backup::validate(&config.backups)?;
    config.reliability.validate()?;
    config.repair.validate()?;
    validate_tokens(config)?;
    validate_alerting(&config.alerting)?;
    validate_proofs(config)
}

fn validate_storage(config: &Config) -> Result<(), ValidationError> {
    let mut paths = HashSet::new();
    let mut links = HashSet::new();
    for (index, storage) in config.storage.iter().enumerate() {
        let path_to = |key: &str| vec!["storage".into(), PathSegment::Index(index), key.into()];
        if !paths.insert(&storage.path) {
            return Err((path_to("path"), format!("{} is declared twice", storage.path)));
        }
        if let Some(link) = storage.links.iter().find(|&link| !links.insert(link)) {
            return Err((path_to("links"), format!("{link} is declared twice")));
        }
        if let Some(link) = storage.links.iter().find(|link| link.from == link.to) {
            return Err((path_to("links"), format!("{link} links a directory to itself")));
        }
        if let (Some(warn), Some(fail)) = (storage.warn_below, storage.fail_below)
            && fail.0 > warn.0
        {
            return Err((path_to("fail_below"), "fail_below is greater than warn_below".into()));
        }
    }
    Ok(())
}

fn validate_services(config: &Config) -> Result<(), ValidationError> {
    let mut containers = HashSet::new();
    for (id, service) in &config.services {
        let path_to = |key: &str| vec!["services".into(), (**id).into(), key.into()];
        if service.stopped && service.always_on {
            return Err((
                path_to("stopped"),
                "a service cannot be both `stopped` and `always_on`".into(),
            ));
        }
        if service.username.is_some() && service.password.is_none() {
            return Err((path_to("username"), "`username` requires a `password`".into()));
        }
        if let Some(container) =
            service.container.as_ref().filter(|&container| !containers.insert(container))
        {
            return Err((
                path_to("container"),
                format!("another service has the container `{container}`"),
            ));
        }
        if let Some(link) = service.links.iter().find(|link| link.from == link.to) {
            return Err((path_to("links"), format!("{link} links a directory to itself")));
        }
    }
    Ok(())
}

fn validate_proofs(config: &Config) -> Result<(), ValidationError> {
    proof::validate(&config.proofs, false, |id| config.services.contains_key(id))?;
    let shown_proofs =
        config.proofs.iter().filter(|proof| config.public_status_page.services.contains(&proof.id));
    if let Some(service) =
        shown_proofs.filter_map(|proof| proof.service.as_ref().filter(|&id| *id != proof.id)).next()
    {
        let message =
            format!("a proof is shown as part of its service, so list `{service}` instead");
        return Err((vec!["household".into(), "services".into()], message));
    }
    let is_known =
        |id| config.services.contains_key(id) || config.proofs.iter().any(|proof| proof.id == *id);
    for (id, service) in &config.services {
        if let Some(name) = service.depends_on.iter().find(|&name| !is_known(name)) {
            let message = format_unknown_name(
                "proof or declared service",
                name,
                config.proofs.iter().map(|proof| &*proof.id),
            );
            return Err((vec!["services".into(), (**id).into(), "depends_on".into()], message));
        }
    }
    Ok(())
}

/// Requires every token to be ASCII, and to identify its caller. Only heartbeats with different ids
/// may share a token.
fn validate_tokens(config: &Config) -> Result<(), ValidationError> {
    let api_token = config.api_token.iter().map(|token| (token, None, vec!["api_token".into()]));
    let host_tokens = config.reliability.hosts.iter().map(|(name, host)| {
        (&host.token, None, vec!["reliability".into(), "hosts".into(), (**name).into()])
    });
    let heartbeat_tokens = config.proofs.iter().enumerate().filter_map(|(index, proof)| {
        let yaml_path = vec!["proofs".into(), PathSegment::Index(index), "heartbeat".into()];
        Some((&proof.heartbeat.as_ref()?.token, Some(&proof.id), yaml_path))
    });
    let mut seen_callers = HashSet::new();
    for (token, job_id, yaml_path) in api_token.chain(host_tokens).chain(heartbeat_tokens) {
        let token = token.expose();
        if !token.is_ascii() {
            let message = "a token is sent in an HTTP header, so it must be ASCII";
            return Err((yaml_path, message.into()));
        } else if seen_callers.contains(&(token, None)) || !seen_callers.insert((token, job_id)) {
            let message = "the token must be unique: it equals api_token, or the token of a host or of a heartbeat with the same id";
            return Err((yaml_path, message.into()));
        }
    }
    Ok(())
}

fn validate_alerting(alerting: &AlertingConfig) -> Result<(), ValidationError> {
    let mut names: HashSet<_> =
        alerting.tickets.issue_tracker.iter().map(|_| IssueTrackerConfig::NAME).collect();
    for (index, channel) in alerting.channels.iter().enumerate() {
        let yaml_path = vec!["alerting".into(), "channels".into(), PathSegment::Index(index)];
        channel.validate().map_err(|message| (yaml_path.clone(), message))?;
        if !names.insert(channel.name()) {
            return Err((
                yaml_path,
                format!(
                    "another channel is named `{}`; give one of them a different `name`",
                    channel.name()
                ),
            ));
        }
    }
    let path_to = |keys: &[&str]| ["alerting"].iter().chain(keys).map(|&key| key.into()).collect();
    if alerting.instance.as_ref().is_some_and(String::is_empty) {
        return Err((path_to(&["instance"]), "the name is empty".into()));
    }
    if let Some(issue_tracker) = &alerting.tickets.issue_tracker
        && issue_tracker.url.expose().path().split('/').filter(|part| !part.is_empty()).count() < 2
    {
        return Err((
            path_to(&["tickets", "mirror", "url"]),
            "expected a repository URL that ends in OWNER/NAME".into(),
        ));
    }
    Ok(())
}
