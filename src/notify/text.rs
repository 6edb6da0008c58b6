//! The title and body of a notification, formatted for a small screen.

use std::collections::BTreeMap;

use super::{
    Notification,
    alert::{AlertData, NotifyReason, QueuedNotification, Resolution, is_bundled},
};
use crate::{
    model::Severity,
    util::{
        duration_between, escape_control_chars, format_duration, format_local_time, truncate_bytes,
    },
};

/// A title length that every supported service accepts.
const MAX_TITLE_BYTES: usize = 200;
const MAX_SHARED_ERROR_BYTES: usize = 300;

impl Notification {
    /// Returns a single line without control characters.
    pub fn format_title(&self) -> String {
        let entries = self.list_latest_entries();
        if entries.iter().any(|queued| queued.is_in_digest) {
            let ended_count =
                entries.iter().filter(|queued| queued.reason.resolution_info().is_some()).count();
            return format!("Digest: {} open, {ended_count} ended", entries.len() - ended_count);
        }
        let mut title = entries.first().map(|queued| queued.format_headline()).unwrap_or_default();
        let suffix = match entries.len() {
            0 | 1 => String::new(),
            count => format!(", and {} more", count - 1),
        };
        truncate_bytes(&mut title, MAX_TITLE_BYTES - suffix.len());
        title + &suffix
    }

    /// Returns the body, at most `max_bytes` long. Alerts that do not fit in full are listed by
    /// headline, or else counted.
    pub fn format_body(&self, max_bytes: usize) -> String {
        let footer = format!(
            "From {} {}",
            self.identity.labels.get("instance"),
            self.get_link().unwrap_or_default()
        );
        let footer = escape_control_chars(footer.trim_end());
        let available_bytes =
            max_bytes.saturating_sub(footer.len() + "\n\n…and 99999 more\n\n".len());
        let mut text = match &self.list_latest_entries()[..] {
            [queued] if !queued.is_in_digest => queued.format_details(),
            entries => format_group(entries, available_bytes),
        };
        truncate_bytes(&mut text, max_bytes.saturating_sub(footer.len() + 2));
        let mut text = [text.trim_end(), &footer].join("\n\n").trim_start().to_owned();
        truncate_bytes(&mut text, max_bytes);
        text
    }

    /// Returns the last entry of each alert, open alerts first. Only a digest has earlier entries.
    fn list_latest_entries(&self) -> Vec<&QueuedNotification> {
        let entries_by_alert = self.entries.chunk_by(|(key, _), (next_key, _)| key == next_key);
        let mut entries: Vec<_> =
            entries_by_alert.filter_map(|entries| Some(&entries.last()?.1)).collect();
        entries.sort_by_key(|queued| queued.reason.resolution_info().is_some());
        entries
    }
}

/// Formats any shared error, then every entry in full if that fits in `max_bytes`. Otherwise the
/// first entry is in full if it takes at most half of that, and the others are headlines.
fn format_group(entries: &[&QueuedNotification], max_bytes: usize) -> String {
    let mut text = format_shared_error(entries).unwrap_or_default();
    let format_full_text = |queued: &QueuedNotification| {
        format!("{}\n{}\n\n", queued.format_headline(), queued.format_details())
    };
    let append_in_full = |text: String, queued: &&QueuedNotification| {
        Some(text + &format_full_text(queued)).filter(|text| text.len() <= max_bytes)
    };
    if let Some(full_text) = entries.iter().try_fold(text.clone(), append_in_full) {
        return full_text;
    }
    for (index, queued) in entries.iter().enumerate() {
        let full_text = (index == 0)
            .then(|| format_full_text(queued))
            .filter(|text| text.len() <= max_bytes / 2);
        let entry_text = full_text.unwrap_or_else(|| queued.format_headline() + "\n");
        if text.len() + entry_text.len() > max_bytes {
            return format!("{text}…and {} more", entries.len() - index);
        }
        text += &entry_text;
    }
    text
}

/// Returns a paragraph with the error that most of the firing `entries` have, apart from addresses.
fn format_shared_error(entries: &[&QueuedNotification]) -> Option<String> {
    let firing = entries.iter().filter(|queued| queued.reason.resolution_info().is_none());
    let mut errors_by_shape = BTreeMap::<_, Vec<_>>::new();
    for observed in firing.filter_map(|queued| queued.alert.annotations.get("observed")) {
        let shape: Vec<_> =
            observed.split(' ').map(|word| if is_address(word) { "…" } else { word }).collect();
        errors_by_shape.entry(shape).or_default().push(observed);
    }
    let (shape, errors) = errors_by_shape.into_iter().max_by_key(|(_, errors)| errors.len())?;
    let is_identical = errors.iter().all(|error| *error == errors[0]);
    let error = if is_identical { errors[0].to_owned() } else { shape.join(" ") };
    let mut error = escape_control_chars(&error).into_owned();
    truncate_bytes(&mut error, MAX_SHARED_ERROR_BYTES);
    (errors.len() > 1 && 2 * errors.len() >= entries.len())
        .then(|| format!("{} of {} have the same error: {error}\n\n", errors.len(), entries.len()))
}

/// Whether `word` is a URL, or a host with a port.
fn is_address(word: &str) -> bool {
    word.contains("://")
        || word
            .trim_end_matches([':', ','])
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

impl QueuedNotification {
    fn format_headline(&self) -> String {
        let prefix = match (self.reason, self.alert.severity()) {
            (NotifyReason::Resolved(resolution_info), _) => {
                resolution_info.resolution.as_title_prefix()
            }
            (NotifyReason::Heartbeat, _) => "Heartbeat",
            (NotifyReason::Test, _) => "Test",
            (NotifyReason::Summary, _) => "Weekly summary",
            (NotifyReason::Repair { .. }, _) => "Repair",
            (NotifyReason::Flapping, _) => "Flapping",
            (NotifyReason::Repeat, _) => "Still firing",
            (NotifyReason::Escalated, Severity::Critical) => "Now critical",
            (NotifyReason::Firing, Severity::Critical) => "Critical",
            (NotifyReason::Firing | NotifyReason::Escalated, Severity::Warning) => "Warning",
            (NotifyReason::Firing | NotifyReason::Escalated, Severity::Info) => "Info",
        };
        format!("{prefix}: {}", escape_control_chars(self.alert.title()))
    }

    fn format_details(&self) -> String {
        match self.reason {
            NotifyReason::Heartbeat | NotifyReason::Test => String::new(),
            NotifyReason::Summary | NotifyReason::Repair { .. } => {
                self.alert.annotations.get("description").unwrap_or_default().into()
            }
            NotifyReason::Resolved(resolution_info) => format!(
                "The alert began at {}, and lasted {}.{}",
                format_local_time(self.alert.started_at),
                format_duration(duration_between(self.alert.started_at, resolution_info.at)),
                if resolution_info.resolution == Resolution::Recovered {
                    ""
                } else {
                    " No recovery was observed."
                }
            ),
            NotifyReason::Flapping => format!(
                "The alert is firing and resolving repeatedly. Notifications are paused until it is stable.\n{}",
                self.alert.format_details()
            ),
            NotifyReason::Firing | NotifyReason::Escalated | NotifyReason::Repeat => {
                self.alert.format_details()
            }
        }
    }
}

impl AlertData {
    /// Formats the annotations, labels and start time, one per line.
    pub fn format_details(&self) -> String {
        // Pairs of row prefix and annotation name.
        const ROWS: [(&str, &str); 7] = [
            ("", "description"),
            ("Seen: ", "observed"),
            ("Before: ", "preceded_by"),
            ("Means: ", "meaning"),
            ("Do: ", "remedy"),
            ("Runbook: ", "runbook_url"),
            ("Symptoms: ", "symptoms"),
        ];
        // A user-defined description may have several lines.
        let format_row = |(label, name)| {
            let annotation = self.annotations.get(name)?;
            let lines: Vec<_> = if name == "description" {
                annotation.lines().map(escape_control_chars).collect()
            } else {
                vec![escape_control_chars(annotation)]
            };
            Some(format!("{label}{}", lines.join("\n")))
        };
        let mut rows: Vec<_> = ROWS.into_iter().filter_map(format_row).collect();
        if !is_bundled(&self.labels) {
            let custom_labels = self
                .labels
                .iter()
                .filter(|(name, _)| !["alertname", "severity", "job"].contains(name));
            let custom_labels: Vec<_> = custom_labels
                .map(|(name, value)| format!("{name}={}", escape_control_chars(value)))
                .collect();
            rows.extend(
                (!custom_labels.is_empty())
                    .then(|| format!("Labels: {}", custom_labels.join(", "))),
            );
        }
        rows.push(format!("Since: {}", format_local_time(self.started_at)));
        rows.join("\n")
    }
}
