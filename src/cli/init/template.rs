//! The text of the initial configuration.

use std::{collections::BTreeMap, fmt};

use serde_json::json;

use crate::util::escape_control_chars;

/// A service, with the configuration keys of its missing credential.
pub struct DiscoveredService<'a> {
    pub name: &'a str,
    pub missing_keys: &'static [&'static str],
}

/// What `init` found and was told. Its `Display` output is the configuration file.
pub struct InitialConfig<'a> {
    /// Keyed by service id.
    pub services: BTreeMap<&'a str, DiscoveredService<'a>>,
    /// The mount points to declare.
    pub disks: Vec<&'a str>,
    pub channel_url: Option<String>,
}

/// Returns the kind of channel that `url` belongs to. ntfy can run on any host.
fn infer_channel_kind(url: &str) -> &'static str {
    match url::Url::parse(url).ok().as_ref().and_then(url::Url::host_str) {
        Some("discord.com" | "discordapp.com" | "canary.discord.com" | "ptb.discord.com") => {
            "discord"
        }
        Some("hooks.slack.com") => "slack",
        _ => "ntfy",
    }
}

impl InitialConfig<'_> {
    fn write_channels(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "\n## Where alerts go. Anyone who knows an ntfy topic can read it.")?;
        // A JSON string is a YAML string on one line.
        match &self.channel_url {
            Some(url) => writeln!(
                f,
                "alerting:\n  channels:\n    - {}: {{url: {}}}",
                infer_channel_kind(url),
                json!(url)
            ),
            None => writeln!(
                f,
                "# alerting:\n#   channels:\n#     - ntfy: {{url: \"https://ntfy.sh/choose-a-long-topic\"}}"
            ),
        }
    }

    fn write_services(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let services = self.services.iter().filter(|(_, service)| !service.missing_keys.is_empty());
        for (index, (id, service)) in services.enumerate() {
            if index == 0 {
                writeln!(
                    f,
                    "\n## These services keep their credentials where stackproof cannot read them.\n# services:"
                )?;
            }
            let variable_prefix = id
                .to_uppercase()
                .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            let format_key = |key: &&str| match *key {
                "username" => "username: admin".into(),
                key => format!("{key}: \"${{{variable_prefix}_{}}}\"", key.to_uppercase()),
            };
            let keys = Vec::from_iter(service.missing_keys.iter().map(format_key)).join(", ");
            writeln!(f, "#   {}: {{{keys}}}", escape_control_chars(id))?;
        }
        Ok(())
    }

    fn write_storage(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.disks.is_empty() {
            writeln!(
                f,
                "\n## Only these disks are monitored. Without this section, every mounted disk is."
            )?;
            writeln!(
                f,
                "## `write_probes: true` also tests writes, which keeps a disk from sleeping.\nstorage:"
            )?;
        }
        self.disks.iter().map(|disk| json!(disk)).try_for_each(|path| {
            writeln!(f, "  - {{path: {path}, mount: {path}, write_probes: false}}")
        })
    }
}

impl fmt::Display for InitialConfig<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(
            "# stackproof discovers your stack automatically. To use a section below, remove the `# ` from its lines.\n\
             # A running `serve` reloads this file on each save, and `stackproof config check` reports any error.\n\
             # A secret is a literal value, \"${VARIABLE}\" or \"${file:PATH}\".\n",
        )?;
        self.write_channels(f)?;
        self.write_services(f)?;
        self.write_storage(f)?;
        f.write_str(
            "\n## Anything else that should work.\n\
             # proofs:\n\
             #   - {id: blog, http: {url: \"https://blog.example/\", expect: {body_contains: Welcome}}}\n\n\
             ## Lets you suppress findings, run checks and repair from the page.\n\
             # api_token: \"${STACKPROOF_API_TOKEN}\"\n",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infer_channel_kind_uses_only_the_host() {
        for (url, expected) in [
            ("https://discord.com/api/webhooks/1/token", "discord"),
            ("https://hooks.slack.com/services/T/B/token", "slack"),
            ("https://ntfy.example/discord.com", "ntfy"),
        ] {
            assert_eq!(infer_channel_kind(url), expected);
        }
    }
}
