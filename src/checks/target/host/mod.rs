//! A host as the target of a check: the local one, or one that sends reports.

pub mod devices;
pub mod missing;
pub mod sections;

use std::sync::Arc;

use crate::{
    checks::{Job, PlanContext, RunContext},
    config::{LoadedConfig, ReportingHost},
    model::{CheckResult, FindingKey},
    util::is_same_host,
};

/// The local host, or a remote host that sends reports.
pub struct HostTarget {
    pub name: Arc<str>,
    pub loaded_config: Arc<LoadedConfig>,
}

impl HostTarget {
    /// Returns the local host and the declared hosts. A declared host with the same name replaces
    /// the local one.
    pub fn list_all(plan_context: &PlanContext) -> impl Iterator<Item = Self> {
        let config = &plan_context.loaded_config.config.reliability;
        let name = config.name.as_deref().map_or(plan_context.hostname.clone(), Arc::from);
        let is_monitored =
            config.local && !config.hosts.keys().any(|host_name| is_same_host(host_name, &name));
        let local =
            is_monitored.then(|| Self { name, loaded_config: plan_context.loaded_config.clone() });
        local.into_iter().chain(Self::list_declared(plan_context))
    }

    pub fn list_declared(plan_context: &PlanContext) -> impl Iterator<Item = Self> {
        let names = plan_context.loaded_config.config.reliability.hosts.keys();
        names.map(|name| Self {
            name: (**name).into(),
            loaded_config: plan_context.loaded_config.clone(),
        })
    }

    /// Returns the remote host's configuration, or `None` for the local host.
    pub fn get_remote_config(&self) -> Option<&ReportingHost> {
        self.loaded_config.config.reliability.hosts.get(&*self.name)
    }

    /// Whether the volume, disk, array, unit or UPS `name` is listed under `ignore`.
    pub fn is_ignored(&self, name: &str) -> bool {
        let normalize = |name: &str| name.trim().trim_end_matches(['/', '\\', ':']).to_lowercase();
        let ignored = self
            .get_remote_config()
            .map_or(&self.loaded_config.config.reliability.ignore, |config| &config.ignore);
        ignored.iter().any(|ignored_name| normalize(ignored_name) == normalize(name))
    }

    pub fn build_key(&self, check_id: &'static str) -> FindingKey {
        FindingKey { check: check_id.into(), service: None, subject: Some(self.name.clone()) }
    }

    /// Creates a job whose title is `title` followed by the host's name.
    pub fn into_job<F>(
        self,
        check_id: &'static str,
        title: &str,
        run: fn(Arc<Self>, RunContext) -> F,
    ) -> Job
    where
        F: Future<Output = CheckResult> + Send + 'static,
    {
        let max_result_age =
            self.get_remote_config().map(|config| config.away_after.0).unwrap_or_default();
        Job::new(self.build_key(check_id), format!("{title} {}", self.name), self, run)
            .with_max_result_age(max_result_age)
    }
}
