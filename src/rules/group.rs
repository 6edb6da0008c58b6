//! Evaluates one rule group and holds its state between evaluations.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use jiff::Timestamp;

use super::{
    ALERT_NAME_LABEL, Alert, Annotations, RuleSettings,
    compile::{AlertingRuleOptions, Group, Rule},
    template::{self, Template},
};
use crate::promql::{
    Error, EvalOptions, Labels, METRIC_NAME_LABEL, Query, SeriesStore, StalenessTracker,
};

pub struct GroupState {
    pub group: Arc<Group>,
    pub rules: Vec<RuleState>,
    pub due_at: Timestamp,
    pub evaluation_count: u64,
    pub failure_count: u64,
    pub last_evaluation: Option<EvaluationTiming>,
}

pub struct RuleState {
    pub rule: Arc<Rule>,
    pub alerts: BTreeMap<Labels, Alert>,
    /// Tracks the series written: the recorded metric, or this rule's part of `ALERTS`.
    pub staleness_tracker: StalenessTracker,
    pub last_evaluation: Option<EvaluationTiming>,
    /// The error of the last evaluation.
    pub error: Option<String>,
}

/// The time and duration of an evaluation.
#[derive(Clone, Copy)]
pub struct EvaluationTiming {
    pub at: Timestamp,
    pub duration: Duration,
}

/// The value and expanded annotations of one result series of an alerting rule.
struct AlertSample {
    value: f64,
    annotations: Annotations,
}

impl GroupState {
    pub fn new(group: &Arc<Group>, due_at: Timestamp) -> Self {
        let rules = group.rules.iter().map(|rule| RuleState {
            rule: Arc::clone(rule),
            alerts: BTreeMap::new(),
            staleness_tracker: StalenessTracker::default(),
            last_evaluation: None,
            error: None,
        });
        Self {
            group: Arc::clone(group),
            rules: rules.collect(),
            due_at,
            evaluation_count: 0,
            failure_count: 0,
            last_evaluation: None,
        }
    }

    pub fn get_interval(&self, settings: &RuleSettings) -> Duration {
        self.group.options.interval.unwrap_or(settings.interval)
    }

    /// Returns `now` minus `query_offset`, the timestamp of the group's queries and output samples.
    pub fn get_query_time(&self, now: Timestamp) -> Timestamp {
        now.checked_sub(self.group.options.query_offset).unwrap_or(now)
    }

    pub fn evaluate(&mut self, store: &mut SeriesStore, settings: &RuleSettings, now: Timestamp) {
        let started = Instant::now();
        let options = EvalOptions::new(self.get_query_time(now), settings.interval);
        for state in &mut self.rules {
            let rule_started = Instant::now();
            let rule = Arc::clone(&state.rule);
            let Ok(compiled) = &rule.compiled else {
                state.write_alert_series(store, options.timestamp);
                continue;
            };
            let limit = self.group.options.limit;
            let result = match &compiled.alerting {
                None => {
                    let output = (&*rule.name, &rule.labels);
                    store.record_query(
                        &compiled.query,
                        options,
                        output,
                        limit,
                        &mut state.staleness_tracker,
                    )
                }
                Some(alerting) => {
                    let evaluation = AlertingRuleEvaluation {
                        name: &rule.name,
                        alerting,
                        settings,
                        options,
                        limit,
                    };
                    let alert_samples = evaluation.query_samples(&compiled.query, store);
                    alert_samples.map(|alert_samples| {
                        state.update_alerts(alert_samples, &self.group.name, now)
                    })
                }
            };
            state.write_alert_series(store, options.timestamp);
            self.evaluation_count += 1;
            self.failure_count += u64::from(result.is_err());
            state.error = result.err().map(|error| error.to_string());
            state.last_evaluation =
                Some(EvaluationTiming { at: now, duration: rule_started.elapsed() });
        }
        self.last_evaluation = Some(EvaluationTiming { at: now, duration: started.elapsed() });
    }
}

impl RuleState {
    fn update_alerts(
        &mut self,
        mut alert_samples: HashMap<Labels, AlertSample>,
        group_name: &Arc<str>,
        now: Timestamp,
    ) {
        let timing = self.rule.timing();
        let apply_sample = |alert: &mut Alert, AlertSample { value, annotations }| {
            alert.record_match(now, timing);
            alert.value = value;
            // Keep the old value if equal: the dispatcher shares its allocation.
            if alert.annotations != annotations {
                alert.annotations = annotations;
            }
            alert.group = Arc::clone(group_name);
            alert.expr = Arc::clone(&self.rule.expr);
        };
        self.alerts.retain(|labels, alert| match alert_samples.remove(labels) {
            Some(sample) => {
                apply_sample(alert, sample);
                true
            }
            None => alert.record_miss(now, timing),
        });
        for (labels, sample) in alert_samples {
            let mut alert = Alert::new_pending(labels.clone(), now);
            apply_sample(&mut alert, sample);
            self.alerts.insert(labels, alert);
        }
    }

    pub fn active_alerts(&self) -> impl Iterator<Item = &Alert> {
        self.alerts.values().filter(|alert| alert.is_active())
    }

    /// Writes an alerting rule's part of `ALERTS` and `ALERTS_FOR_STATE`.
    pub fn write_alert_series(&mut self, store: &mut SeriesStore, at: Timestamp) {
        if !self.rule.is_alert {
            return;
        }
        let active: Vec<_> = self.alerts.values().filter(|alert| alert.is_active()).collect();
        let mut appender = store.start_batch(at, &mut self.staleness_tracker, &Labels::default());
        if active.is_empty() {
            return;
        }
        let mut labels = Vec::new();
        let mut alerts_appender = appender.start_metric("ALERTS");
        for alert in &active {
            labels.clear();
            labels.extend(alert.labels.iter().filter(|label| label.0 != "alertstate"));
            labels.push(("alertstate", alert.state.as_str()));
            alerts_appender.append(&labels, 1.0);
        }
        let mut for_state_appender = appender.start_metric("ALERTS_FOR_STATE");
        for alert in &active {
            labels.clear();
            labels.extend(alert.labels.iter());
            for_state_appender.append(&labels, alert.active_at.as_second() as f64);
        }
    }
}

/// The part of an alerting rule's evaluation that changes no alert state.
struct AlertingRuleEvaluation<'a> {
    name: &'a str,
    alerting: &'a AlertingRuleOptions,
    settings: &'a RuleSettings,
    options: EvalOptions,
    limit: Option<usize>,
}

impl<'a> AlertingRuleEvaluation<'a> {
    /// Evaluates `query` and expands the templates. Returns the samples by their alerts' labels.
    fn query_samples(
        &self,
        query: &Query,
        store: &mut SeriesStore,
    ) -> Result<HashMap<Labels, AlertSample>, Error> {
        let samples = store.evaluate_query(query, self.options)?.into_vector()?;
        Error::check_limit(samples.len(), self.limit)?;
        template::with_series_store(store, self.options, self.settings, |context| {
            let mut alert_samples =
                HashMap::with_capacity_and_hasher(samples.len(), <_>::default());
            for (series, value) in samples {
                let data = context.build_template_data(&series, value)?;
                let expand = |(name, template): &'a (String, Template)| {
                    (name.as_str(), template.expand(&data))
                };
                let rule_labels: Vec<_> = self.alerting.labels.iter().map(expand).collect();
                let labels: Labels = (series.iter())
                    .chain(rule_labels.iter().map(|(name, value)| (*name, &**value)))
                    .chain([(METRIC_NAME_LABEL, ""), (ALERT_NAME_LABEL, self.name)])
                    .collect();
                let annotations =
                    BTreeMap::from_iter(self.alerting.annotations.iter().map(expand)).into();
                if alert_samples
                    .insert(labels.clone(), AlertSample { value, annotations })
                    .is_some()
                {
                    return Err(Error::DuplicateLabelSet(labels));
                }
            }
            Ok(alert_samples)
        })
    }
}
