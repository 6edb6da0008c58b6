//! The settings of a backup repository.

use std::{collections::BTreeMap, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use crate::config_types::{Secret, is_sensitive_name, scalars::scalar};

/// A restic or Borg repository.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RepositoryConfig {
    /// An absolute path, or a location in the program's own syntax.
    pub repository: RepositoryLocation,
    /// The repository's password, unless it is not encrypted.
    pub password: Option<Secret>,
    /// More environment variables for the program, such as `AWS_SECRET_ACCESS_KEY` or `BORG_RSH`.
    #[serde(default, deserialize_with = "deserialize_variables")]
    pub env: BTreeMap<String, Secret>,
}

/// The location of a repository, which may contain a password.
#[derive(Clone, Debug)]
pub struct RepositoryLocation(Secret);

impl RepositoryLocation {
    pub(super) fn expose(&self) -> &str {
        self.0.expose()
    }

    /// Returns the location without any user name and password.
    pub fn to_public_text(&self) -> &str {
        self.expose().rsplit('@').next().unwrap_or_default()
    }

    /// Returns the directory of a repository on a local filesystem.
    pub(super) fn get_local_path(&self) -> Option<&str> {
        Some(self.expose()).filter(|location| location.starts_with('/'))
    }
}

impl FromStr for RepositoryLocation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let location = Secret::from_public_text(text)?;
        if !location.expose().starts_with('/') && !location.expose().contains(':') {
            return Err(
                "expected an absolute path, or a remote location such as sftp:user@host:/path"
                    .into(),
            );
        }
        let user_info = text.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
        if let Some((_, password)) = user_info.and_then(|(user_info, _)| user_info.split_once(':'))
        {
            // Parsing records it for redaction.
            password.parse::<Secret>()?;
        }
        Ok(Self(location))
    }
}

scalar!(RepositoryLocation, text);

/// A literal value is a secret only if its name suggests one.
fn deserialize_variables<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Secret>, D::Error> {
    let parse_variable = |(name, text): (String, String)| {
        let value =
            if is_sensitive_name(&name) { text.parse() } else { Secret::from_public_text(&text) };
        Ok((name, value.map_err(D::Error::custom)?))
    };
    BTreeMap::deserialize(deserializer)?.into_iter().map(parse_variable).collect()
}
