//! Renders the page of one service or proof, and the page of one finding.

use std::time::Duration;

use jiff::tz::TimeZone;
use maud::{Markup, html};

use super::{
    Page, build_url,
    charts::{self, BAR_DAY_COUNT, BarDays},
    render_maintenance_notices,
    targets::{get_group_name, get_status_label, get_status_style},
};
use crate::{
    history::{Summary, list_chart_boundaries},
    model::FindingFilter,
    report::format_uptime,
    util::{escape_control_chars, format_whole_seconds},
};

const DEFAULT_AGE: Duration = Duration::from_hours(24);
/// The incidents and events that a page lists, whatever the period of its chart.
const MIN_LIST_AGE: Duration = Duration::from_hours(30 * 24);

impl Page<'_> {
    /// Returns `None` if there is no target `id`.
    pub(super) fn render_service(&self, id: &str) -> Option<Markup> {
        let target = self.snapshot.list_targets().into_iter().find(|target| **target.id == *id)?;
        let now = self.history.taken_at;
        let age = self.age.unwrap_or(DEFAULT_AGE);
        let bar_days = BarDays::new(now);

        let boundaries = list_chart_boundaries(age, &TimeZone::system(), now);
        let whole_period = [self.history.get_start(age), self.history.taken_at];
        let [days, periods, mut totals] =
            self.history.summarize_target(id, [&bar_days.boundaries, &boundaries, &whole_period]);
        let total = totals.pop()?;
        let filter = FindingFilter { service: Some(id.into()), ..FindingFilter::default() };
        let list_age = age.max(MIN_LIST_AGE);
        let (class, symbol) = get_status_style(target.status);
        Some(html! {
            header .(class) {
                span .mark aria-hidden="true" { (symbol) }
                div {
                    h1 { (escape_control_chars(target.name)) }
                    p { strong .status { (get_status_label(target.status)) } span .dim { " · " (escape_control_chars(get_group_name(&target))) " · " code { (id) } } }
                }
                (self.render_maintenance_button(Some(id), target.name))
            }
            (render_maintenance_notices(self.snapshot, |period| period.covers(Some(id)), self.allows_actions))
            (self.render_problems())
            section {
                h2 { "Last " (BAR_DAY_COUNT) " days " span .dim { (format_uptime(Summary::from_iter(&days).get_uptime_ratio())) } }
                div .card .padded { (bar_days.render_bars(&days)) (charts::render_legend()) }
            }
            section #latency {
                div .heading { h2 { "Uptime and latency" } (render_range_links(&build_url("service", id), age)) }
                div .card .padded { (render_totals(&total, age)) (charts::render_latency_chart(&periods, &boundaries)) }
            }
            (self.render_incidents(&self.history.list_incidents(&filter, list_age), list_age))
            (self.render_events(&self.history.list_events(Some(id), list_age)))
            (self.render_all_findings())
        })
    }

    /// Returns `None` if neither the findings nor the history has the finding `id`.
    pub(super) fn render_finding(&self, id: &str) -> Option<Markup> {
        let finding = self.snapshot.findings.iter().find(|finding| finding.record.key.id() == id);
        let age = self.age.unwrap_or(MIN_LIST_AGE);
        let mut incidents = self.history.list_incidents(&FindingFilter::default(), age);
        incidents.retain(|incident| incident.finding_id == id);
        let key = finding
            .map(|finding| finding.record.key.clone())
            .or_else(|| Some(incidents.first()?.get_finding_key()))?;
        let symptoms = self
            .snapshot
            .findings
            .iter()
            .filter(|symptom| symptom.cause.as_ref().is_some_and(|cause| cause.key == key));
        Some(html! {
            @match finding {
                Some(finding) => {
                    h1 .plain { (escape_control_chars(&finding.record.display_names.title)) }
                    (self.render_problem(finding, &Vec::from_iter(symptoms)))
                    @if let Some(target_id) = key.get_target_id() { p { a href=(build_url("service", target_id)) { "Uptime and all findings of " (target_id) } } }
                }
                None => { h1 .plain { (key.check) } p { "This finding no longer exists." } }
            }
            (self.render_incidents(&incidents, age))
        })
    }
}

/// Renders a link from `base_url` to each usual period.
pub(super) fn render_range_links(base_url: &str, selected_age: Duration) -> Markup {
    let ranges = [
        ("1h", 1),
        ("24h", 24),
        ("7d", 7 * 24),
        ("30d", 30 * 24),
        ("90d", 90 * 24),
        ("400d", 400 * 24),
    ];
    html! {
        nav .ranges aria-label="Period" {
            @for (label, hours) in ranges {
                a href={(base_url) "&since=" (label)} aria-current=[(Duration::from_hours(hours) == selected_age).then_some("true")] { (label) }
            }
        }
    }
}

fn render_totals(total: &Summary, age: Duration) -> Markup {
    let format_seconds = |seconds| {
        if seconds == 0 {
            "none".into()
        } else {
            format_whole_seconds(Duration::from_secs(seconds))
        }
    };
    let totals = [
        ("Uptime", format_uptime(total.get_uptime_ratio())),
        ("Downtime", format_seconds(total.down_seconds.into())),
        ("Maintenance", format_seconds(total.maintenance_seconds.into())),
        (
            "Not observed",
            format_seconds(age.as_secs().saturating_sub(total.get_known_seconds().into())),
        ),
        ("Median", charts::format_latency(total.get_latency_quantile(0.5))),
        ("95th percentile", charts::format_latency(total.get_latency_quantile(0.95))),
    ];
    html! { dl .totals { @for (label, value) in totals { div { dt { (label) } dd { (value) } } } } }
}
