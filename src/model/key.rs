//! The identity and display names of a finding, and filters on findings.

use std::{fmt, path::Path, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::util::compute_fingerprint;

const WILDCARD: char = '*';

/// The identity of a finding. It contains no display text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FindingKey {
    /// The check's id, such as `storage.root`.
    pub check: Arc<str>,
    /// The service id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<Arc<str>>,
    /// Distinguishes the findings of one check and service: a path, a port or a proof id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Arc<str>>,
}

impl FindingKey {
    /// Creates a key with no service or subject.
    pub fn new(check: &str) -> Self {
        Self { check: check.into(), service: None, subject: None }
    }

    pub fn with_service(self, service: &str) -> Self {
        Self { service: Some(service.into()), ..self }
    }

    pub fn with_subject(self, subject: impl fmt::Display) -> Self {
        Self { subject: Some(subject.to_string().into()), ..self }
    }

    /// Returns the key of the item `name` in this listing. The listing's subject, if any, precedes
    /// `name` and a slash.
    pub fn get_item_key(&self, name: impl fmt::Display) -> Self {
        match &self.subject {
            Some(subject) => self.clone().with_subject(format_args!("{subject}/{name}")),
            None => self.clone().with_subject(name),
        }
    }

    /// Returns the keys of the listings that could contain this finding, most specific first.
    pub fn get_listing_keys(&self) -> impl Iterator<Item = Self> {
        let listing_subject =
            self.subject_text().split_once('/').map(|(listing, _)| Some(listing.into()));
        listing_subject.into_iter().chain([None]).map(|subject| Self { subject, ..self.clone() })
    }

    /// Returns a key that, as a possible cause, matches every item of this listing.
    pub fn get_wildcard_key(&self) -> Self {
        self.get_item_key(WILDCARD)
    }

    /// Whether `other` equals this key or matches its wildcard.
    pub fn matches(&self, other: &Self) -> bool {
        let has_item = |prefix: &str| {
            other.subject.as_ref().is_some_and(|subject| subject.starts_with(prefix))
        };
        self == other
            || (self.check == other.check && self.service == other.service)
                && self.subject_text().strip_suffix(WILDCARD).is_some_and(has_item)
    }

    /// Returns the smallest key that this key matches.
    pub fn get_lower_bound(&self) -> Self {
        match self.subject_text().strip_suffix(WILDCARD) {
            Some(prefix) => self.clone().with_subject(prefix),
            None => self.clone(),
        }
    }

    /// The part of the check id before the dot.
    pub fn category(&self) -> &str {
        get_category(&self.check)
    }

    /// Returns the plugin that defines this proof. A proof id never contains a slash.
    pub fn get_plugin_name(&self) -> Option<&str> {
        Some(self.subject_text().split_once('/').filter(|_| self.category() == "proofs")?.0)
    }

    /// Returns the id of the target that the finding belongs to: its service, or else its proof.
    pub fn get_target_id(&self) -> Option<&Arc<str>> {
        let is_proof = self.category() == "proofs" && *self.check != *"proofs.plugin";
        self.service.as_ref().or(self.subject.as_ref().filter(|_| is_proof))
    }

    /// Returns the values of a subject filter that match this key: the subject, the plugin name
    /// and, for a hard link, each ancestor directory of either path. The trailing slash that shell
    /// completion adds is removed.
    pub(super) fn get_subject_aliases(&self) -> impl Iterator<Item = &str> {
        let own_subject = self.subject.as_deref().map(|subject| subject.trim_end_matches('/'));
        let link_paths =
            self.subject_text().split_once(" -> ").into_iter().flat_map(<[_; 2]>::from);
        let directories =
            link_paths.flat_map(|path| Path::new(path).ancestors()).filter_map(Path::to_str);
        own_subject.into_iter().chain(self.get_plugin_name()).chain(
            directories.map(|path| path.trim_end_matches('/')).filter(|path| !path.is_empty()),
        )
    }

    /// A stable, opaque id for this key.
    pub fn id(&self) -> String {
        compute_fingerprint([&*self.check, self.service_id(), self.subject_text()])
    }

    /// The service id as a label value, which is empty if there is none.
    pub fn service_id(&self) -> &str {
        self.service.as_deref().unwrap_or_default()
    }

    /// The subject as a label value, which is empty if there is none.
    pub fn subject_text(&self) -> &str {
        self.subject.as_deref().unwrap_or_default()
    }
}

fn get_category(check: &str) -> &str {
    check.split_once('.').map_or(check, |(category, _)| category)
}

/// The display names of a finding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DisplayNames {
    /// A short noun phrase for what is checked.
    pub title: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_name: Option<Arc<str>>,
}

/// A filter on findings. An empty field matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindingFilter {
    /// Categories or check ids, of which one must match.
    pub checks: Vec<String>,
    /// A service id.
    pub service: Option<String>,
    pub subject: Option<String>,
}

impl FindingFilter {
    /// Returns the narrowest filter that matches `key`.
    pub fn from_key(key: &FindingKey) -> Self {
        Self {
            checks: vec![key.check.to_string()],
            service: key.service.as_deref().map(String::from),
            subject: key.subject.as_deref().map(String::from),
        }
    }

    pub fn matches(&self, key: &FindingKey) -> bool {
        self.includes_check(&key.check)
            && Self::matches_service_and_subject(&self.service, &self.subject, key)
    }

    /// Like `matches`, but `service` may also be the id of a proof without a service.
    pub fn matches_target(&self, key: &FindingKey) -> bool {
        let target_id = key.get_target_id().map(|id| &**id);
        self.includes_check(&key.check)
            && self.service.as_deref().is_none_or(|id| target_id == Some(id))
            && Self::matches_service_and_subject(&None, &self.subject, key)
    }

    /// Whether any finding of `check` could match.
    pub fn includes_check(&self, check: &str) -> bool {
        self.checks.is_empty()
            || self.checks.iter().any(|name| Self::matches_check_name(name, check))
    }

    /// Whether `name` is `check` or its category.
    pub fn matches_check_name(name: &str, check: &str) -> bool {
        name == check || name == get_category(check)
    }

    pub(super) fn matches_service_and_subject(
        service: &Option<String>,
        subject: &Option<String>,
        key: &FindingKey,
    ) -> bool {
        let matches_subject = |subject: &str| {
            key.get_subject_aliases().any(|alias| alias == subject.trim_end_matches('/'))
        };
        service.as_deref().is_none_or(|service| service == key.service_id())
            && subject.as_deref().is_none_or(matches_subject)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn id_is_stable_and_distinguishes_fields() {
        let key = FindingKey::new("proofs.http");
        assert_ne!(key.clone().with_service("a").id(), key.clone().with_subject("a").id());
        assert_ne!(
            key.clone().with_service("ab").with_subject("c").id(),
            key.clone().with_service("a").with_subject("bc").id()
        );
        assert_eq!(key.with_subject("blog").id(), "9c9a59a285241e04");
    }

    #[test]
    fn filter_matches_only_complete_names() {
        let key = FindingKey::new("storage.root").with_subject("/data");
        let by_check =
            |name: &str| FindingFilter { checks: vec![name.into()], ..FindingFilter::default() };
        let by_subject =
            |path: &str| FindingFilter { subject: Some(path.into()), ..FindingFilter::default() };
        assert!(by_check("storage").matches(&key) && by_check("storage.root").matches(&key));
        assert!(!by_check("stor").matches(&key) && !by_check("storage.hardlink").matches(&key));
        assert!(by_subject("/data/").matches(&key) && !by_subject("/dat").matches(&key));
        assert!(!by_subject("/").matches(&FindingKey::new("storage.root")));
        let link = key.with_subject("/data/a -> /data/b");
        assert!(by_subject("/data").matches(&link) && !by_subject("/").matches(&link));
    }
}
