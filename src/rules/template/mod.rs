//! Go templates in labels and annotations, with Prometheus's variables and functions.

mod context;
mod functions;
mod humanize;
mod rewrite;
mod time;

use std::{borrow::Cow, cell::LazyCell, sync::LazyLock};

use gotmpl::Value;

use crate::{promql::Query, template};

pub use self::context::with_series_store;

/// Maximum size of a template's output, and of the result of one function call.
const MAX_OUTPUT_BYTES: usize = 256 << 10;
/// Prometheus's variables, each with the field of the template data that it holds.
const VARIABLES: [(&str, &str); 4] = [
    ("$labels", "Labels"),
    ("$externalLabels", "ExternalLabels"),
    ("$externalURL", "ExternalURL"),
    ("$value", "Value"),
];

/// A parsed template. `Literal` contains no actions.
pub enum Template {
    Literal(String),
    Dynamic { program: Box<gotmpl::Template>, likely_queries: Vec<Query> },
}

impl Template {
    pub fn parse(text: &str) -> Result<Self, String> {
        // Clones share the function map.
        static BASE_TEMPLATE: LazyLock<gotmpl::Template> =
            LazyLock::new(|| gotmpl::Template::new("").funcs(functions::build_function_map()));

        if !text.contains("{{") {
            return Ok(Self::Literal(text.to_owned()));
        }
        let mut likely_queries = Vec::new();
        let program = template::parse(
            BASE_TEMPLATE.clone(),
            &format!("{}{text}", declare_variables(text)),
            |body| {
                let strings = rewrite::rewrite_template(body)?;
                likely_queries
                    .extend(strings.iter().filter_map(|string| parse_lookback_query(string)));
                Ok(())
            },
        )?;
        Ok(Self::Dynamic { program: program.into(), likely_queries })
    }

    /// Returns the string literals that parse as range or offset queries, whose samples must be
    /// retained.
    pub fn likely_queries(&self) -> &[Query] {
        match self {
            Self::Literal(_) => &[],
            Self::Dynamic { likely_queries, .. } => likely_queries,
        }
    }

    /// Expands the template with `data`. As in Prometheus, an error becomes the output text, so
    /// that the alert still fires.
    pub fn expand(&self, data: &LazyCell<Value, impl FnOnce() -> Value>) -> Cow<'_, str> {
        match self {
            Self::Literal(text) => text.into(),
            Self::Dynamic { program, .. } => template::run(program, data, MAX_OUTPUT_BYTES)
                .unwrap_or_else(|error| format!("<error expanding template: {error}>"))
                .into(),
        }
    }
}

/// Returns the declarations of the variables that `text` names. Each costs time at every expansion.
fn declare_variables(text: &str) -> String {
    let used_variables = VARIABLES.iter().filter(|(variable, _)| text.contains(variable));
    used_variables.map(|(variable, field)| format!("{{{{{variable} := .{field}}}}}")).collect()
}

/// Parses `string` as a range or offset query, substituting placeholders for `printf` verbs.
fn parse_lookback_query(string: &str) -> Option<Query> {
    if !string.contains('[') && !string.contains("offset") {
        return None;
    }
    let placeholders = [("%q", "'x'"), ("%s", "x"), ("%v", "x")];
    let substitute = |text: String, (verb, placeholder)| text.replace(verb, placeholder);
    Query::parse(&placeholders.into_iter().fold(string.to_owned(), substitute)).ok()
}
