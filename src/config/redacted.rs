//! Dumps a configuration with every potentially secret value redacted.

use std::path::Path;

use percent_encoding::percent_decode_str;
use serde_yaml::Value;

use super::file_patterns::expand_glob;
use crate::config_types::{SecretRedactor, is_sensitive_name, yaml};

const REDACTED: &str = "[redacted]";

/// The keys whose string values are shown. All others are redacted, so a new key cannot leak a secret.
const PUBLIC_KEYS: &str = "api away_after bind check clients container cooldown days depends_on docker every \
    fail_below folders forget_after from gateway grace group_wait id ignore impact in interval ip_family journal kind \
    max_age max_latency max_loss method min_size mount name path plugins ports rcode reminder rule_files service services \
    at day escalate_after include max_duration sample_size automatic schedule retention severity stop_grace stuck_after time_zone timeout to type user vpn warn_below warn_within";
/// The keys under which any value may be a secret, regardless of nested key names.
const FREE_FORM_KEYS: &str = "args body body_contains body_excludes body_matches body_never_matches command contains email env \
    excludes greeting headers json matches secrets send";
/// Shorter tokens of redacted values are too common to redact in other text.
const MIN_TOKEN_BYTES: usize = 6;

/// Returns `file` and the files that it includes as redacted YAML, without comments because they may contain old keys. Also
/// returns a redactor for the removed free-form values, which a server or a program may have
/// echoed.
pub fn dump_redacted_config(file: &Path) -> (String, SecretRedactor) {
    let mut redacted_values = Vec::new();
    let read_tree =
        |file: &Path| yaml::read(file).and_then(|text| yaml::parse::<Value>(file, &text));
    let main_tree = read_tree(file);
    let patterns = main_tree.iter().flatten().filter_map(|tree| tree.get("include"));
    let included_files: Vec<_> = patterns
        .flat_map(|value| value.as_sequence().map_or(std::slice::from_ref(value), Vec::as_slice))
        .filter_map(|pattern| expand_glob(file.parent()?, pattern.as_str()?).ok())
        .flat_map(|matches| matches.files)
        .collect();
    let trees = [main_tree].into_iter().chain(included_files.iter().map(|file| read_tree(file)));
    let documents = trees.map(|tree| match tree {
        Ok(tree) => {
            let mut tree = tree.unwrap_or_default();
            redact_value(&mut tree, "", false, &mut redacted_values);
            serde_yaml::to_string(&tree).unwrap_or_default()
        }
        Err(error) => format!("{error}\n"),
    });
    let redacted_yaml = Vec::from_iter(documents).join("---\n");
    let tokens = redacted_values
        .iter()
        .flat_map(|value| value.split([' ', '\r', '\n', '=', '"', '\'', '&', ',', ';', ':']));
    let tokens = tokens.filter(|token| token.len() >= MIN_TOKEN_BYTES);
    (
        redacted_yaml,
        SecretRedactor::from_values(redacted_values.iter().map(|value| value.trim()).chain(tokens)),
    )
}

/// Redacts `value`, the value of `key`, recursively. `is_free_form` is true below one of
/// `FREE_FORM_KEYS`. Appends the removed free-form strings and URL tokens to `redacted_values`.
fn redact_value(
    value: &mut Value,
    key: &str,
    is_free_form: bool,
    redacted_values: &mut Vec<String>,
) {
    let is_free_form =
        is_free_form || FREE_FORM_KEYS.split_whitespace().any(|listed_key| listed_key == key);
    match value {
        Value::Mapping(map) => {
            // A missing space after a colon, or a comma inside braces, turns a secret into a key.
            let is_name = |key: &str| {
                key.chars()
                    .all(|character| character.is_alphanumeric() || "-_./".contains(character))
            };
            map.retain(|key, value| key.as_str().is_some_and(is_name) && !value.is_null());
            map.iter_mut().for_each(|(key, value)| {
                redact_value(value, key.as_str().unwrap_or_default(), is_free_form, redacted_values)
            });
        }
        Value::Sequence(list) => list
            .iter_mut()
            .for_each(|value| redact_value(value, key, is_free_form, redacted_values)),
        Value::String(text)
            if text.starts_with("${")
                && text.find('}') == Some(text.len() - 1)
                && !text.contains(":-") => {}
        Value::String(text) if !is_free_form && text.contains("://") => {
            redacted_values.extend(list_url_tokens(text));
            *text = url::Url::parse(text).ok().filter(|url| url.has_host()).map_or(
                REDACTED.into(),
                |url| {
                    let suffix =
                        if url.path().len() > 1 || url.query().is_some() { "/…" } else { "" };
                    format!(
                        "{}://{}{suffix}",
                        url.scheme(),
                        &url[url::Position::BeforeHost..url::Position::AfterPort]
                    )
                },
            );
        }
        Value::String(_)
            if !is_free_form
                && PUBLIC_KEYS.split_whitespace().any(|listed_key| listed_key == key) => {}
        Value::Bool(_) | Value::Null => {}
        Value::Number(_) if !is_free_form && !is_sensitive_name(key) && key != "bearer" => {}
        Value::String(text) if is_free_form => {
            redacted_values.push(std::mem::replace(text, REDACTED.into()))
        }
        Value::String(text) if key == "url" => {
            redacted_values.extend(list_url_tokens(&std::mem::replace(text, REDACTED.into())))
        }
        _ => *value = REDACTED.into(),
    }
}

/// Returns the path segments and query values of `url` that could be a token.
fn list_url_tokens(url: &str) -> Vec<String> {
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let parts = after_scheme.split(['/', '?', '&', ';', '#']).skip(1);
    parts
        .map(|part| part.split_once('=').map_or(part, |(_, value)| value))
        .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned())
        .filter(|part| part.len() >= MIN_TOKEN_BYTES)
        .collect()
}
