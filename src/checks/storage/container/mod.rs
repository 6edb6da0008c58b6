//! Storage checks that run inside a container, as the user of its main process. The results are
//! evaluated by the same functions as those of the host checks.

mod directories;
mod import_paths;
mod mount_check;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use self::{
    directories::{ContainerDirectory, ContainerLinkPair, ContainerMounts},
    mount_check::directory_exec_error_to_result,
};
use super::{database, hardlink, permissions, root, single_filesystem};
use crate::{
    checks::{Job, PlanContext, RunContext, ids},
    model::{CheckResult, CheckState},
    system::{
        host_root,
        mergerfs::MergerfsPool,
        mounts::{self, Mount},
    },
    util::shell_quote,
};

pub(super) use self::mount_check::ContainerRootState;

/// A container's mounts do not change while it runs, and each inspection costs a `docker exec`.
const MIN_INSPECTION_INTERVAL: Duration = Duration::from_mins(15);

pub(super) fn plan_root_jobs(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |directory: ContainerDirectory| {
        let title = format!("{} in {}", directory.path, directory.service.name);
        let health_key = directory.service.get_health_key();
        Job::new(directory.build_key(ids::STORAGE_ROOT), title, directory, check_root)
            .with_prerequisites(health_key)
            .with_min_interval(MIN_INSPECTION_INTERVAL)
    };
    ContainerDirectory::list_all(plan_context).map(build_job).collect()
}

pub(super) fn plan_permission_jobs(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |directory: ContainerDirectory| {
        let title = format!("Permissions of {} in {}", directory.service.name, directory.path);
        let prerequisites = directory.list_prerequisites();
        Job::new(directory.build_key(ids::STORAGE_PERMISSIONS), title, directory, check_permissions)
            .with_prerequisites(prerequisites)
    };
    ContainerDirectory::list_all(plan_context)
        .filter(|directory| directory.is_written)
        .map(build_job)
        .collect()
}

pub(super) fn plan_mount_jobs(plan_context: &PlanContext) -> Vec<Job> {
    plan_pair_jobs(plan_context, ids::STORAGE_SINGLE_FILESYSTEM, "Shared mount", compare_mounts)
}

pub(super) fn plan_link_jobs(plan_context: &PlanContext) -> Vec<Job> {
    plan_pair_jobs(plan_context, ids::STORAGE_HARDLINK, "Hard links", check_hard_link)
}

fn plan_pair_jobs<F>(
    plan_context: &PlanContext,
    check_id: &'static str,
    title: &'static str,
    run: fn(Arc<ContainerLinkPair>, RunContext) -> F,
) -> Vec<Job>
where
    F: Future<Output = CheckResult> + Send + 'static,
{
    let build_job = |pair: ContainerLinkPair| {
        let title = pair.format_title(title);
        let prerequisites = pair.list_prerequisites();
        Job::new(pair.build_key(check_id), title, pair, run).with_prerequisites(prerequisites)
    };
    let declared_jobs = ContainerMounts::list_all(plan_context)
        .flat_map(|container_mounts| container_mounts.list_declared_pairs())
        .map(build_job);
    declared_jobs
        .chain(import_paths::plan_jobs(plan_context, check_id, title, run))
        .map(|job| job.with_min_interval(MIN_INSPECTION_INTERVAL))
        .collect()
}

async fn check_root(directory: Arc<ContainerDirectory>, context: RunContext) -> CheckResult {
    let state: Option<ContainerRootState> = context.load_state();
    let (exec_client, path_info) = match directory.inspect(state.as_ref(), &context).await {
        Ok(inspection) => inspection,
        Err(result) => {
            return state
                .iter()
                .fold(*result, |result, state| result.with_state(&state.without_write_time()));
        }
    };
    let recent_write_at = state
        .and_then(|state| state.written_at)
        .filter(|&written_at| !context.is_on_demand && root::is_recent(written_at, context.now));
    let write_result = match recent_write_at {
        _ if !(directory.is_written && directory.allows_write_probes && path_info.is_directory)
            || path_info.is_database =>
        {
            root::WriteTestResult::NotAttempted
        }
        Some(written_at) => root::WriteTestResult::Succeeded(written_at),
        None => match exec_client
            .write_and_read_back(&directory.path, &context.build_temp_file_name())
            .await
        {
            Ok(read_back_matches) => root::WriteTestResult::new(read_back_matches, context.now),
            Err(error) => return directory_exec_error_to_result(error, &directory),
        },
    };
    let result = evaluate_write_test(&directory, &path_info.mount, &write_result, context.now);
    result.with_state(&ContainerRootState::new(
        &directory,
        &path_info,
        write_result.get_written_at(),
    ))
}

fn evaluate_write_test(
    directory: &ContainerDirectory,
    mount: &Mount,
    write_result: &root::WriteTestResult,
    now: Timestamp,
) -> CheckResult {
    let result = match write_result {
        root::WriteTestResult::NotAttempted => CheckResult::pass(format!(
            "Mounted from {} ({})",
            directory.describe_source(),
            mount.filesystem_type
        )),
        // `storage.permissions` reports whether the service needs write access.
        root::WriteTestResult::Failed(error)
            if error.kind() == std::io::ErrorKind::PermissionDenied && !directory.must_write =>
        {
            CheckResult::pass(format!(
                "Mounted from {} ({}), and not writable",
                directory.describe_source(),
                mount.filesystem_type
            ))
        }
        write_result => {
            root::evaluate_write_test(&directory.to_remedy_path(), mount, write_result, now)
        }
    };
    match result.state {
        CheckState::Pass => result,
        _ => result
            .with_possible_causes([directory.build_key(ids::STORAGE_PERMISSIONS)])
            .with_possible_causes(directory.list_host_causes()),
    }
}

async fn check_permissions(directory: Arc<ContainerDirectory>, context: RunContext) -> CheckResult {
    if !directory.allows_write_probes {
        return super::write_probes_disabled_result(&directory.path);
    }
    let exec_client = match directory.inspect_as_prerequisite(&context).await {
        Ok((_, path_info)) if !path_info.is_directory => {
            return CheckResult::pass("The path is a file, so no test file is created");
        }
        Ok((_, path_info)) if path_info.is_database => {
            return database::build_skipped_result(&directory.path);
        }
        Ok((exec_client, _)) => exec_client,
        Err(result) => return *result,
    };
    let outcome = match exec_client
        .create_rename_delete(&directory.path, &context.build_temp_file_name())
        .await
    {
        Ok(outcome) => outcome,
        Err(error) => return directory_exec_error_to_result(error, &directory),
    };
    let user = directory.format_user(&exec_client);
    // Rootless Docker and userns-remap give a container's user another id on the host.
    let is_remedy_on_host = outcome.is_err() && directory.source.is_some();
    let host_owner = if is_remedy_on_host { exec_client.find_remapped_owner().await } else { None };
    let owner = host_owner.as_ref().unwrap_or(&user);
    let result =
        permissions::evaluate_permissions(&directory.to_remedy_path(), &user, owner, outcome)
            .with_ttl(directory.service.get_remaining_entrypoint_time(&context).await);
    adjust_permission_result(&directory, result)
}

/// Downgrades a failure to a warning unless the service is known to write to `directory`, and adds
/// the host's possible causes to an `unverified` result.
fn adjust_permission_result(
    directory: &ContainerDirectory,
    mut result: CheckResult,
) -> CheckResult {
    if result.state == CheckState::Fail && !directory.must_write {
        result = result.into_warning(
            &format!(
                "This is a problem only if {} needs to write to the directory",
                directory.service.name
            ),
            &format!(
                "If the service only reads, mount {} with `:ro`",
                shell_quote(&directory.path)
            ),
        );
    }
    if result.state == CheckState::Unverified {
        result.with_possible_causes(directory.list_host_causes())
    } else {
        result
    }
}

async fn compare_mounts(pair: Arc<ContainerLinkPair>, context: RunContext) -> CheckResult {
    match tokio::try_join!(
        pair.from.inspect_as_prerequisite(&context),
        pair.to.inspect_as_prerequisite(&context)
    ) {
        Ok(((_, from), (_, to))) => single_filesystem::evaluate_mounts(&from.mount, &to.mount),
        Err(result) => *result,
    }
}

async fn check_hard_link(pair: Arc<ContainerLinkPair>, context: RunContext) -> CheckResult {
    let ContainerLinkPair { from, to } = &*pair;
    if let Some(disabled_directory) =
        [from, to].into_iter().find(|directory| !directory.allows_write_probes)
    {
        return super::write_probes_disabled_result(&disabled_directory.path);
    }
    let ((exec_client, from_info), (_, to_info)) = match tokio::try_join!(
        from.inspect_as_prerequisite(&context),
        to.inspect_as_prerequisite(&context)
    ) {
        Ok(inspections) => inspections,
        Err(result) => return *result,
    };
    let attempt = match exec_client
        .test_hard_link(&from.path, &to.path, &context.build_temp_file_name())
        .await
    {
        Ok(attempt) => attempt,
        Err(error) => return directory_exec_error_to_result(error, to),
    };
    let is_mergerfs = from_info.mount.id == to_info.mount.id
        && from_info.mount.filesystem_type == "fuse.mergerfs";
    let pool = if is_mergerfs { Some(read_host_pool(&pair, &context).await) } else { None };
    let user_description = format!("user {}", to.format_user(&exec_client));
    let link_test = hardlink::HardLinkTest { attempt, user_description, is_importer: true, pool };
    let result = hardlink::evaluate_link_test(
        &pair.to_link(),
        &link_test,
        pair.build_key(ids::STORAGE_SINGLE_FILESYSTEM),
    );
    match result.state {
        CheckState::Pass => result,
        CheckState::Unverified => result.with_possible_causes(to.list_host_causes()),
        _ if link_test.is_denied() => result.with_possible_causes(
            [to, from].map(|directory| directory.build_key(ids::STORAGE_PERMISSIONS)),
        ),
        _ => result,
    }
}

/// Reads the mergerfs settings on the host. mergerfs exposes them only at the pool's root, which a
/// container seldom mounts.
async fn read_host_pool(pair: &ContainerLinkPair, context: &RunContext) -> MergerfsPool {
    let Some((from, to)) = pair.from.get_accessible_source().zip(pair.to.get_accessible_source())
    else {
        return MergerfsPool::unknown();
    };
    let executor_path = from;
    let from = from.clone();
    let to = to.clone();
    let read_pool = move || {
        MergerfsPool::detect(
            &mounts::inspect_directory(&host_root::resolve(&*from)).ok()?,
            &mounts::inspect_directory(&host_root::resolve(&*to)).ok()?,
        )
    };
    context
        .resources
        .path_executor
        .run(executor_path, read_pool)
        .await
        .unwrap_or_else(MergerfsPool::unknown)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, StorageFull};

    use super::{root::WriteTestResult::*, *};
    use crate::checks::{
        storage::test_support::{build_directory_path, build_mount},
        test_support::{NOW, assert_result, build_plan_context, build_service_target},
    };

    /// Returns `/data` in a container, bind-mounted from `/srv`.
    fn build_directory(must_write: bool) -> ContainerDirectory {
        let mounts = ContainerMounts::new(&build_service_target("app"), &build_plan_context("{}"));
        let mut directory = mounts.resolve_directory(build_directory_path("/data"));
        directory.source = Some(build_directory_path("/srv"));
        directory.must_write = must_write;
        directory
    }

    #[test]
    fn evaluate_write_test_denied_write_passes_unless_required() {
        let mount = build_mount("/data");
        for (write_result, must_write, expected_state, expected_text) in [
            (NotAttempted, true, "pass", "Mounted from /srv (ext4)"),
            (Succeeded(NOW), true, "pass", "Mounted from /srv (ext4); wrote a file"),
            (Failed(PermissionDenied.into()), false, "pass", "not writable"),
            (Failed(PermissionDenied.into()), true, "unverified/permission", "denied"),
            (Failed(ReadOnlyFilesystem.into()), false, "fail", "read-only"),
        ] {
            let result =
                evaluate_write_test(&build_directory(must_write), &mount, &write_result, NOW);
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn adjust_permission_result_denied_write_warns_unless_required() {
        for (error_kind, must_write, expected_state) in [
            (PermissionDenied, true, "fail"),
            (PermissionDenied, false, "warn"),
            (StorageFull, false, "unverified/unavailable"),
        ] {
            let directory = build_directory(must_write);
            let outcome = Err(("create", error_kind.into()));
            let result =
                permissions::evaluate_permissions(&directory.to_remedy_path(), "1", "1", outcome);
            assert_result(&adjust_permission_result(&directory, result), expected_state, "/data");
        }
    }
}
