//! The context of template expansion: the alert's series, and the series store for `query`.

use std::{
    cell::{LazyCell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gotmpl::Value;

use crate::{
    promql::{Error, EvalOptions, Labels, Query, SeriesStore},
    rules::RuleSettings,
};

/// Timeout for all templates of one rule in one evaluation.
const EXPANSION_TIMEOUT: Duration = Duration::from_secs(30);

thread_local! {
    /// `gotmpl` functions cannot borrow, so the series store is passed to them through this.
    static QUERY_CONTEXT: RefCell<Option<TemplateQueryContext>> = const { RefCell::new(None) };
}

pub struct TemplateQueryContext {
    store: SeriesStore,
    pub options: EvalOptions,
    pub external_url: Arc<str>,
    deadline: Instant,
    /// The last query and its result. The templates of one alert often repeat a query.
    last_query: RefCell<Option<(String, Value)>>,
}

/// Exists only while the query context is set, which template expansion requires.
pub struct ExpansionContext {
    /// The fields of the template data that all series share.
    external_fields: [(Arc<str>, Value); 2],
}

/// Runs `action` with `store` available to template queries.
pub fn with_series_store<T>(
    store: &mut SeriesStore,
    options: EvalOptions,
    settings: &RuleSettings,
    action: impl FnOnce(&ExpansionContext) -> T,
) -> T {
    QUERY_CONTEXT.set(Some(TemplateQueryContext {
        store: std::mem::take(store),
        options,
        external_url: settings.external_url.as_str().into(),
        deadline: Instant::now() + EXPANSION_TIMEOUT,
        last_query: RefCell::default(),
    }));
    let external_fields = [
        ("ExternalLabels".into(), labels_to_value(&settings.external_labels)),
        ("ExternalURL".into(), Value::String(settings.external_url.as_str().into())),
    ];
    let result = action(&ExpansionContext { external_fields });
    *store = QUERY_CONTEXT.take().map(|context| context.store).unwrap_or_default();
    result
}

/// Calls `read` with the current context. Returns `Error::Timeout` after the deadline.
pub fn read_context<T>(read: impl FnOnce(&TemplateQueryContext) -> T) -> Result<T, Error> {
    QUERY_CONTEXT.with_borrow(|context| {
        context
            .as_ref()
            .filter(|context| Instant::now() < context.deadline)
            .map(read)
            .ok_or(Error::Timeout)
    })
}

impl ExpansionContext {
    /// Returns the template data (`.`) for one series, built lazily.
    pub fn build_template_data(
        &self,
        labels: &Labels,
        value: f64,
    ) -> Result<LazyCell<Value, impl FnOnce() -> Value>, Error> {
        read_context(|_| {
            LazyCell::new(move || {
                let sample_fields =
                    build_sample_fields(labels, value).map(|(name, value)| (name.into(), value));
                build_map(self.external_fields.clone().into_iter().chain(sample_fields))
            })
        })
    }
}

impl TemplateQueryContext {
    /// Runs the query `text` and returns its samples, each with `Labels` and `Value`.
    pub fn query(&self, text: &str) -> Result<Value, String> {
        let mut last_query = self.last_query.borrow_mut();
        if let Some((_, result)) = last_query.as_ref().filter(|(last_text, _)| last_text == text) {
            return Ok(result.clone());
        }
        let value = self.store.evaluate_query(&Query::parse(text)?, self.options);
        let samples =
            value.and_then(|value| value.into_vector()).map_err(|error| error.to_string())?;
        let result = Value::List(
            samples
                .iter()
                .map(|(labels, value)| build_map(build_sample_fields(labels, *value)))
                .collect(),
        );
        *last_query = Some((text.into(), result.clone()));
        Ok(result)
    }
}

fn build_sample_fields(labels: &Labels, value: f64) -> [(&'static str, Value); 2] {
    [("Labels", labels_to_value(labels)), ("Value", Value::Float(value))]
}

fn labels_to_value(labels: &Labels) -> Value {
    build_map(labels.iter().map(|(name, value)| (name, Value::String(value.into()))))
}

pub fn build_map(entries: impl IntoIterator<Item = (impl Into<Arc<str>>, Value)>) -> Value {
    let entries = entries.into_iter().map(|(key, value)| (key.into(), value));
    Value::Map(Arc::new(entries.collect::<BTreeMap<_, _>>()))
}
