//! Renders the problem sections and the list of all findings by category and service.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use maud::{Markup, html};
use serde_json::json;

use super::{Page, View, build_url, render_badge, render_inline_code};
use crate::{
    findings::{Finding, FindingRecord},
    model::CheckState,
    repair::RepairPlan,
    util::{escape_control_chars, format_count, format_local_time},
};

/// Maximum number of problems, or symptoms of one problem, shown in detail. The rest appear only in
/// the full list.
const MAX_DETAILED_COUNT: usize = 50;
/// A list of up to this many symptoms is expanded by default.
const MAX_EXPANDED_SYMPTOM_COUNT: usize = 5;
/// Maximum number of rows per category. The page is fetched every ten seconds, and a row is nearly
/// a kilobyte.
const MAX_ROW_COUNT: usize = 2000;
/// The lower limit for the `reliability` category, because each host has its own page.
const MAX_HOST_ROW_COUNT: usize = 500;

impl Page<'_> {
    /// Renders the root causes, each with its symptoms: first the warnings and failures, then the
    /// findings that could not be checked.
    pub(super) fn render_problems(&self) -> Markup {
        let mut symptoms = HashMap::<_, Vec<_>>::new();
        let mut roots = Vec::new();
        let problems: Vec<_> = self
            .selected_findings()
            .filter(|finding| finding.state() < CheckState::Skipped)
            .collect();
        let listed_keys: HashSet<_> = problems.iter().map(|finding| &finding.record.key).collect();
        for &finding in &problems {
            // The view or the filter may exclude the cause.
            match finding.cause.as_ref().filter(|cause| listed_keys.contains(&cause.key)) {
                Some(cause) => symptoms.entry(&cause.key).or_default().push(finding),
                None => roots.push(finding),
            }
        }
        // A suppressed finding may still be the cause of unsuppressed ones.
        let has_unsuppressed_symptom = |finding: &Finding| {
            symptoms
                .get(&finding.record.key)
                .is_some_and(|findings| findings.iter().any(|symptom| !symptom.suppressed))
        };
        roots.retain(|finding| !finding.suppressed || has_unsuppressed_symptom(finding));
        let is_unresponsive = |finding: &Finding| finding.record.confirmation.is_unresponsive();
        roots.sort_by_key(|finding| {
            (
                if is_unresponsive(finding) { CheckState::Fail } else { finding.state() },
                Reverse(finding.record.confirmation.onset()),
            )
        });
        let (failing, unverified): (Vec<_>, Vec<_>) = roots
            .into_iter()
            .partition(|finding| finding.state().is_warn_or_fail() || is_unresponsive(finding));
        html! {
            @for (id, heading, findings) in [("wrong", "What is wrong", failing), ("unknown", "What could not be checked", unverified)] {
                @if !findings.is_empty() {
                    section #(id) {
                        h2 { (heading) }
                        @for finding in findings.iter().take(MAX_DETAILED_COUNT) {
                            (self.render_problem(finding, symptoms.get(&finding.record.key).map_or(&[], Vec::as_slice)))
                        }
                        (render_omitted_count(findings.len()))
                    }
                }
            }
        }
    }

    pub(super) fn render_problem(&self, finding: &Finding, symptoms: &[&Finding]) -> Markup {
        html! {
            article .(finding.state().as_str()) data-onset=[get_onset_seconds(finding)] {
                h3 { a href=(build_url("finding", &finding.record.key.id())) { (self.render_title(finding)) } }
                (self.render_details(finding))
                @if !symptoms.is_empty() {
                    details .symptoms #(format!("symptoms-{}", finding.record.key.id())) open[symptoms.len() <= MAX_EXPANDED_SYMPTOM_COUNT] {
                        summary { "Root cause of " (format_count(symptoms.len(), "other finding")) }
                        ul { @for symptom in symptoms.iter().take(MAX_DETAILED_COUNT) { li { (self.render_title(symptom)) } } }
                        (render_omitted_count(symptoms.len()))
                    }
                }
            }
        }
    }

    fn render_title(&self, finding: &Finding) -> Markup {
        html! {
            (render_badge(finding.state(), finding.state().as_str())) " " span .title { (escape_control_chars(&finding.record.display_names.title)) }
            @if finding.suppressed { " " span .tag { "suppressed" } }
            @if finding.record.acknowledgement.is_some() { " " span .tag { "acknowledged" } }
            @if finding.is_in_maintenance && finding.state() < CheckState::Skipped { " " span .tag { "maintenance" } }
        }
    }

    /// Renders the onset, diagnosis and action buttons of `finding`.
    fn render_details(&self, finding: &Finding) -> Markup {
        let FindingRecord { key, result, confirmation, checked_at, acknowledgement, .. } =
            &*finding.record;
        let repair = self.allows_actions.then(|| RepairPlan::from_finding(finding)).flatten();
        let scope = json!({"check": key.check, "service": key.service, "subject": key.subject});
        html! {
            dl {
                @if let Some(onset) = confirmation.onset() { dt { "Since" } dd { (self.render_age(onset)) span .dim { ", " (format_local_time(onset)) } } }
                dt { "Seen" } dd { (render_inline_code(&result.format_observed_with_log())) }
                @if let Some(cause) = &finding.cause { dt { "Cause" } dd { a href=(build_url("finding", &cause.key.id())) { (escape_control_chars(cause.get_problem())) } } }
                @if let Some(sentence) = &finding.preceded_by { dt { "Before" } dd { (escape_control_chars(sentence)) } }
                @if let Some(meaning) = &result.meaning { dt { "Means" } dd { (render_inline_code(meaning)) } }
                @if let Some(remedy) = &result.remedy { dt { "Do" } dd .remedy { (render_inline_code(remedy)) } }
                @if let Some(acknowledgement) = acknowledgement {
                    dt { "Noted" }
                    dd { "Acknowledged " (self.render_age(acknowledgement.at)) @if let Some(comment) = &acknowledgement.comment { ": " (escape_control_chars(comment)) } }
                }
            }
            div .actions data-scope=[self.allows_actions.then_some(scope)] data-id=[self.allows_actions.then(|| key.id())] data-plan=[repair.as_ref().map(RepairPlan::compute_id)] data-effect=[repair.as_ref().map(RepairPlan::describe)] {
                span .dim { (key.check) ", checked " (self.render_age(*checked_at)) }
                @if self.allows_actions {
                    button data-action="run" { "Check again" }
                    @if repair.is_some() { button data-action="repair" { "Repair" } }
                    @if acknowledgement.is_none() && finding.record.can_be_acknowledged() { button data-action="acknowledge" { "Acknowledge" } }
                    @if !finding.suppressed && finding.state() != CheckState::Pass { button data-action="suppress" { "Suppress" } }
                }
            }
        }
    }

    pub(super) fn render_all_findings(&self) -> Markup {
        let mut categories = BTreeMap::<_, Vec<_>>::new();
        for finding in self.selected_findings() {
            categories.entry(finding.record.key.category()).or_default().push(finding);
        }
        html! {
            section #everything {
                h2 { @match self.view { View::Host(host) => (escape_control_chars(host)), View::Service(_) => "All findings", _ => "Everything" } }
                @for (category, findings) in categories { (self.render_category(category, findings)) }
            }
        }
    }

    fn render_category(&self, name: &str, mut findings: Vec<&Finding>) -> Markup {
        let mut counts = BTreeMap::<_, usize>::new();
        findings
            .iter()
            .filter(|finding| !finding.suppressed)
            .for_each(|finding| *counts.entry(finding.state()).or_default() += 1);
        let suppressed_count = findings.iter().filter(|finding| finding.suppressed).count();
        // `findings` is sorted by state and this sort is stable, so the least urgent are omitted.
        findings.sort_by_key(|finding| finding.suppressed);
        let is_host_category = name == "reliability";
        let max_row_count = if is_host_category { MAX_HOST_ROW_COUNT } else { MAX_ROW_COUNT };
        let omitted_count = findings.drain(max_row_count.min(findings.len())..).count();
        let get_service_name =
            |finding: &Finding| finding.record.display_names.service_name.clone();
        findings.sort_by_cached_key(|finding| {
            get_service_name(finding).map(|name| name.to_lowercase())
        });
        html! {
            details .group #(format!("category-{name}")) open[self.expands_lists()] {
                summary {
                    span .title { (name) }
                    @for (state, count) in counts { " " (render_badge(state, &format!("{count} {}", state.as_str()))) }
                    @if suppressed_count > 0 { " " span .tag { (suppressed_count) " suppressed" } }
                }
                @for service_findings in findings.chunk_by(|a, b| get_service_name(a) == get_service_name(b)) {
                    @if let Some(name) = get_service_name(service_findings[0]).filter(|_| !matches!(self.view, View::Service(_))) { h3 { (escape_control_chars(&name)) } }
                    @for finding in service_findings {
                        details .row #(format!("finding-{}", finding.record.key.id())) data-onset=[get_onset_seconds(finding)] {
                            summary {
                                (self.render_title(finding))
                                span .brief .dim { (escape_control_chars(&finding.record.result.observed)) }
                                span .age .dim { (self.render_age(finding.record.checked_at)) }
                            }
                            (self.render_details(finding))
                        }
                    }
                }
                @if omitted_count > 0 { p .dim { (omitted_count) " less urgent findings are listed only in " a href="api/v1/report" { "the JSON" } @if is_host_category { " and on each " a href="#hosts" { "host's page" } } "." } }
            }
        }
    }
}

fn get_onset_seconds(finding: &Finding) -> Option<i64> {
    finding.record.confirmation.onset().map(|onset| onset.as_second())
}

/// Renders by how much `total_count` exceeds `MAX_DETAILED_COUNT`, or nothing if it does not.
fn render_omitted_count(total_count: usize) -> Markup {
    html! { @if total_count > MAX_DETAILED_COUNT { p .dim { "And " (total_count - MAX_DETAILED_COUNT) " more, under " a href="#everything" { "Everything" } "." } } }
}
