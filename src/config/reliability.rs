//! The `reliability` section.

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use super::validate::ValidationError;
use crate::{
    config_types::{ConfigDuration, HttpUrl, Id, Secret, scalars::scalar, yaml::PathSegment},
    model::{CATEGORIES, Impact, ImpactAssessment},
    util::format_unknown_name,
};

/// Event log and disk monitoring of this host and of reporting hosts.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ReliabilityConfig {
    /// Whether to monitor this host. Default: true.
    pub local: bool,
    /// The name of this host in findings. Default: its host name.
    pub name: Option<Id>,
    /// The journal directory, for example its mount point in a container. Default: the standard
    /// journal directories.
    pub journal: Option<PathBuf>,
    /// What to ignore on this host: disks by device or model, and arrays, units and UPSes by name.
    pub ignore: Vec<String>,
    /// The hosts that send reports, by name.
    pub hosts: BTreeMap<Id, ReportingHost>,
    /// User-defined classification rules. The first match applies, and overrides the language
    /// model and the built-in rules.
    #[serde(rename = "verdicts")]
    pub classification_rules: Vec<ClassificationRule>,
    /// A language model that classifies log patterns. Default: none.
    pub model: Option<LlmConfig>,
}

impl Default for ReliabilityConfig {
    fn default() -> Self {
        Self {
            local: true,
            name: None,
            journal: None,
            ignore: Vec::new(),
            hosts: BTreeMap::new(),
            classification_rules: Vec::new(),
            model: None,
        }
    }
}

/// A host that sends reports.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReportingHost {
    /// The token that authorizes reports from this host only. Generate one with `stackproof token`.
    pub token: Secret,
    /// Whether the host is a server, so that missing reports are a failure. Default: false.
    #[serde(default)]
    pub always_on: bool,
    /// The time without a report after which the host is `away`. Default: 1h.
    #[serde(default = "default_away_after")]
    pub away_after: ConfigDuration,
    /// What to ignore: volumes and disks by mount point, device or model, and arrays, units and UPSes by name.
    #[serde(default)]
    pub ignore: Vec<String>,
}

fn default_away_after() -> ConfigDuration {
    ConfigDuration(Duration::from_hours(1))
}

/// A rule that assigns a user impact to matching log events.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClassificationRule {
    /// Matches events from this source.
    pub source: Option<String>,
    /// Matches Windows events with this id.
    pub event_id: Option<u32>,
    /// Matches events whose parameters or message match this case-insensitive regular expression.
    pub matches: Option<CaseInsensitiveRegex>,
    /// Matches the log pattern with this id.
    pub pattern: Option<String>,
    /// Matches events on this host.
    pub host: Option<String>,
    /// `none`, `degraded`, `crashed` or `data_at_risk`.
    #[serde(deserialize_with = "crate::config_types::scalars::deserialize_from_str")]
    #[schemars(with = "String")]
    pub impact: Impact,
    /// The symptom that a user would notice, in non-technical terms.
    pub symptom: Option<String>,
    /// The category of the events.
    pub category: Option<String>,
    /// The severity, for display only.
    pub severity: Option<String>,
    /// The cause, for display only.
    pub cause: Option<String>,
}

impl ClassificationRule {
    /// Returns the rule's assessment, with the defaults of its `impact` for unset fields.
    pub fn to_assessment(&self) -> ImpactAssessment {
        let defaults = ImpactAssessment::from_impact(self.impact);
        ImpactAssessment {
            impact: self.impact,
            symptom: self.symptom.clone().unwrap_or(defaults.symptom),
            category: self.category.as_deref().map_or(defaults.category, str::to_lowercase),
            severity: self.severity.clone().unwrap_or(defaults.severity),
            cause: self.cause.clone().unwrap_or(defaults.cause),
        }
    }
}

#[derive(Clone, Debug)]
pub struct CaseInsensitiveRegex(pub Regex);

impl FromStr for CaseInsensitiveRegex {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the pattern is empty, so every event would match".into());
        }
        let regex = RegexBuilder::new(text).case_insensitive(true).build();
        regex.map(Self).map_err(|error| {
            format!(
                "invalid regular expression ({})",
                error.to_string().lines().last().unwrap_or_default()
            )
        })
    }
}

scalar!(CaseInsensitiveRegex, text);

/// A language model endpoint. It receives a sample of each pattern, without usernames, addresses or secrets.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LlmConfig {
    /// `anthropic`, or `openai` for any OpenAI-compatible server, such as llama.cpp or Ollama.
    pub api: LlmApi,
    /// The model name in the API.
    pub name: String,
    /// The base URL of the API. Default for `anthropic`: Anthropic's public API.
    pub url: Option<HttpUrl>,
    /// The API key, if the server requires one.
    pub api_key: Option<Secret>,
    /// The timeout of one request. Default: 2m.
    #[serde(default = "default_timeout")]
    pub timeout: ConfigDuration,
    /// The maximum number of requests per day, each with up to 10 patterns. Default: 50.
    #[serde(default = "default_daily_limit")]
    pub daily_limit: u32,
}

fn default_timeout() -> ConfigDuration {
    ConfigDuration(Duration::from_mins(2))
}

fn default_daily_limit() -> u32 {
    50
}

impl LlmConfig {
    /// Returns the base URL. `openai` has no default, because most compatible servers are not OpenAI's.
    pub fn get_base_url(&self) -> Option<HttpUrl> {
        let default_url = (self.api == LlmApi::Anthropic).then_some("https://api.anthropic.com/v1");
        self.url.clone().or_else(|| default_url?.parse().ok())
    }
}

/// The request format of a language model API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LlmApi {
    /// Anthropic's Messages.
    Anthropic,
    /// OpenAI's Chat Completions.
    Openai,
}

impl FromStr for LlmApi {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "anthropic" => Ok(Self::Anthropic),
            "openai" => Ok(Self::Openai),
            _ => Err("expected `anthropic`, or `openai` for llama.cpp, Ollama and the like"),
        }
    }
}

scalar!(LlmApi, text);

impl ReliabilityConfig {
    pub(super) fn validate(&self) -> Result<(), ValidationError> {
        let error_at = |yaml_path: &[PathSegment], message: &str| {
            Err(([&["reliability".into()], yaml_path].concat(), message.to_owned()))
        };
        if self.journal.as_ref().is_some_and(|directory| directory.is_relative()) {
            return error_at(&["journal".into()], "expected an absolute directory path");
        }
        let mut names = HashSet::new();
        if let Some(name) = self.hosts.keys().find(|name| !names.insert(name.to_lowercase())) {
            return error_at(
                &["hosts".into(), (**name).into()],
                "another host has the same name, ignoring case",
            );
        }
        for (index, rule) in self.classification_rules.iter().enumerate() {
            let rule_path = ["verdicts".into(), PathSegment::Index(index)];
            let ClassificationRule { source, event_id, matches, pattern, .. } = rule;
            let category = rule.to_assessment().category;
            if source.is_none() && event_id.is_none() && matches.is_none() && pattern.is_none() {
                return error_at(
                    &rule_path,
                    "specify which events the rule matches, with source, event_id, matches or pattern",
                );
            } else if !CATEGORIES.contains(&&*category) {
                return error_at(
                    &rule_path,
                    &format_unknown_name("category", &category, CATEGORIES),
                );
            }
        }
        match &self.model {
            Some(model) if model.get_base_url().is_none() => error_at(
                &["model".into()],
                "set the server's `url`, such as http://localhost:11434/v1",
            ),
            _ => Ok(()),
        }
    }
}
