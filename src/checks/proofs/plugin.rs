//! `proofs.plugin`: reports whether each plugin file loads, and each invalid proof label.

use super::labels::plan_invalid_labels;
use crate::{
    checks::{Check, Job, PlanContext, StoredFinding, common::results::docker_error_to_result},
    config::Plugin,
    discovery::Stack,
    model::{CheckResult, Diagnosis, FindingKey, StateReason},
    util::{format_count, join_truncated},
};

pub const CHECK: Check =
    Check::new("proofs.plugin", "Each plugin's file loads, and each proof label is valid", plan);

/// Returns the ids of the services that `plugin` matches. A plugin that needs no service runs once.
pub(super) fn find_service_ids<'a>(plugin: &'a Plugin, stack: &'a Stack) -> Vec<Option<&'a str>> {
    let matching =
        stack.services.values().filter(|service| plugin.applies_to(&service.id, service.image()));
    let ids: Vec<_> = matching.map(|service| Some(&*service.id)).collect();
    if ids.is_empty() && !plugin.requires_service() { vec![plugin.service.as_deref()] } else { ids }
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let plugins = &plan_context.loaded_config.plugins;
    let build_job = |name: &str, result: CheckResult| {
        Job::from_result(build_file_key(name), format!("The plugin {name}"), result)
    };
    // Broken plugins come first, because one may have the same name as a loaded plugin.
    let broken = plugins.load_errors.iter().map(|(name, error)| {
        let diagnosis = Diagnosis {
            observed: error.to_string(),
            meaning: format!("This is an error in the plugin {name}, and its file is not in use"),
            remedy: format!("Fix or remove {}", error.file.display()),
        };
        build_job(name, CheckResult::errored(diagnosis))
    });
    broken
        .chain(
            plugins.loaded.iter().map(|plugin| {
                build_job(&plugin.name, evaluate_plugin(plugin, &plan_context.stack))
            }),
        )
        .chain(plan_invalid_labels(&plan_context.stack, CHECK.id))
        .collect()
}

fn build_file_key(plugin_name: &str) -> FindingKey {
    FindingKey::new(CHECK.id).with_subject(format_args!("{plugin_name}/file"))
}

/// Keeps the open findings of `check` whose plugin may be in a file that failed to load. Dropping
/// them from the plan would end their alerts.
pub(super) fn plan_unloaded_proofs(plan_context: &PlanContext, check: &Check) -> Vec<Job> {
    let plugins = &plan_context.loaded_config.plugins;
    let Some(error) = plugins.load_errors.values().next() else { return Vec::new() };
    let build_job = |finding: &StoredFinding| {
        let plugin_name =
            finding.key.get_plugin_name().filter(|_| *finding.key.check == *check.id)?;
        if plugins.loaded.iter().any(|plugin| *plugin.name == *plugin_name) {
            return None;
        }
        let file = &plugins.load_errors.get(plugin_name).unwrap_or(error).file;
        let diagnosis = Diagnosis {
            observed: format!("Not run, because the plugin {plugin_name} is not loaded"),
            meaning: "The last result of this proof may still apply".into(),
            remedy: format!("Correct or remove {}", file.display()),
        };
        let result = CheckResult::unverified(StateReason::Unavailable, diagnosis);
        Some(Job::from_result(finding.key.clone(), &*finding.title, result))
    };
    plan_context.stored_findings.iter().filter_map(build_job).collect()
}

fn evaluate_plugin(plugin: &Plugin, stack: &Stack) -> CheckResult {
    let proofs = format_count(plugin.proofs.len(), "proof");
    match (&find_service_ids(plugin, stack)[..], &stack.discovery_result) {
        ([], Some(Err(error))) => docker_error_to_result(error.clone()),
        ([], _) => CheckResult::skipped(
            StateReason::NotConfigured,
            Diagnosis {
                observed: "The plugin matches no service".into(),
                meaning: "None of its proofs runs".into(),
                remedy: format!(
                    "If you run it, declare `{}` with its `url` under `services`",
                    plugin.service.as_ref().unwrap_or(&plugin.name)
                ),
            },
        ),
        ([None], _) => CheckResult::pass(format!("The plugin has {proofs}")),
        (ids, _) => CheckResult::pass(format!(
            "The plugin has {proofs} for {}",
            join_truncated(ids.iter().flatten().copied())
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{assert_result, build_plan_context};

    #[test]
    fn evaluate_plugin_passes_unless_its_service_is_absent() {
        let declared = "services: {acme: {url: 'http://127.0.0.1:1'}}";
        for (url, config_yaml, state, text) in [
            ("/health", declared, "pass", "1 proof for acme"),
            ("/health", "{}", "skipped/not_configured", "matches no service"),
            ("http://acme.test/", "{}", "pass", "has 1 proof"),
        ] {
            let plugin_yaml = format!(
                "{{name: acme, proofs: [{{id: up, http: {{url: '{url}'}}, remedy: Restart it}}]}}"
            );
            let plugin = Plugin::parse("/acme.yml".as_ref(), &plugin_yaml).unwrap();
            assert_result(
                &evaluate_plugin(&plugin, &build_plan_context(config_yaml).stack),
                state,
                text,
            );
        }
    }
}
