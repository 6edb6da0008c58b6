//! Selects the directories of a container to check.

use std::path::Path;

use crate::{
    checks::{
        PlanContext, ids,
        storage::{RemedyPath, Volume, database},
        target::service::ServiceTarget,
    },
    client::{
        docker::{ContainerMount, ExecClient},
        services::ServiceRole,
    },
    config::{DirectoryPath, HardLinkPair},
    model::FindingKey,
};

/// Paths that are mounted to expose the host system to a container, not to store its files.
const SYSTEM_PATHS: [&str; 10] = [
    "/dev",
    "/etc",
    "/lib",
    "/proc",
    "/run",
    "/sys",
    "/usr",
    "/var/lib/docker",
    "/var/log",
    "/var/run",
];
/// Extensions that identify a file. A dot alone does not, since a directory name can contain one.
const FILE_EXTENSIONS: [&str; 14] = [
    "cfg", "conf", "crt", "db", "env", "ini", "json", "key", "pem", "sock", "toml", "xml", "yaml",
    "yml",
];
const DOWNLOAD_KEYWORDS: [&str; 4] = ["download", "torrent", "usenet", "complete"];
const LIBRARY_KEYWORDS: [&str; 9] =
    ["tv", "series", "shows", "anime", "movie", "film", "music", "media", "library"];

/// A directory that a container uses.
#[derive(Clone)]
pub struct ContainerDirectory {
    pub service: ServiceTarget,
    /// The path inside the container.
    pub path: DirectoryPath,
    /// The host directory that is bind-mounted at `path`.
    pub source: Option<DirectoryPath>,
    /// Whether the service is assumed to write to the directory.
    pub is_written: bool,
    /// Whether the service is known to need write access.
    pub must_write: bool,
    /// Whether the configuration allows write probes.
    pub allows_write_probes: bool,
    /// The checked directory that contains this one, unless this one is checked itself.
    pub parent: Option<Box<ContainerDirectory>>,
    /// Whether the configuration names the directory.
    pub is_declared: bool,
    /// Whether stackproof can open `source`.
    can_access_host: bool,
    /// The host volume that contains `source`.
    volume: Option<DirectoryPath>,
}

/// A container's directories, and the host volumes that contain them.
pub struct ContainerMounts {
    pub service: ServiceTarget,
    volumes: Vec<Volume>,
    can_access_host: bool,
}

/// Two directories in a container between which hard links must work.
pub struct ContainerLinkPair {
    pub from: ContainerDirectory,
    pub to: ContainerDirectory,
}

impl ContainerMounts {
    pub fn new(service: &ServiceTarget, plan_context: &PlanContext) -> Self {
        Self {
            service: service.clone(),
            volumes: Volume::list_all(plan_context),
            can_access_host: plan_context.stack.runtime_location.sees_current_host_mounts(),
        }
    }

    pub fn list_all(plan_context: &PlanContext) -> impl Iterator<Item = Self> {
        ServiceTarget::list_all(plan_context).map(|service| Self::new(&service, plan_context))
    }

    fn list_configured_paths(&self) -> impl Iterator<Item = &DirectoryPath> {
        let config = &self.service.config;
        config
            .directories
            .iter()
            .flatten()
            .chain(config.links.iter().flat_map(|link| [&link.from, &link.to]))
    }

    /// Returns the directories to check.
    pub fn list_directories(&self) -> Vec<ContainerDirectory> {
        let service = &self.service;
        let mounts = service.container_record.iter().flat_map(|record| &record.mounts);
        let data_mounts = mounts
            .filter(|mount| service.config.directories.is_none() && is_data_mount(mount, service));
        let mut paths: Vec<DirectoryPath> = data_mounts
            .map(|mount| mount.target.as_path().into())
            .chain(self.list_configured_paths().cloned())
            .collect();
        paths.sort_by(|left, right| Path::cmp(left, right));
        paths.dedup();
        paths.into_iter().map(|path| self.build_directory(path)).collect()
    }

    /// Resolves a `path` that the service reported. It is safe to use only if the checked directory
    /// that contains it is.
    pub fn resolve_directory(&self, path: DirectoryPath) -> ContainerDirectory {
        let parent = self
            .list_directories()
            .into_iter()
            .rfind(|ancestor| ancestor.path != path && path.starts_with(&*ancestor.path));
        let is_listed = self.list_directories().iter().any(|directory| directory.path == path);
        ContainerDirectory {
            parent: parent.filter(|_| !is_listed).map(Box::new),
            ..self.build_directory(path)
        }
    }

    fn build_directory(&self, path: DirectoryPath) -> ContainerDirectory {
        let service = &self.service;
        let role = service.kind.map(|kind| kind.role);
        let mount = service.resolve_container_path(&path);
        let source = mount
            .as_ref()
            .filter(|(mount, _)| mount.is_bind)
            .map(|(_, host_path)| DirectoryPath::from(&**host_path));
        let containing_volumes = self.volumes.iter().filter(|volume| {
            source.as_ref().is_some_and(|source| source.starts_with(&*volume.path))
        });
        let volume = containing_volumes.max_by_key(|volume| volume.path.as_os_str().len());
        let is_declared =
            self.list_configured_paths().any(|configured_path| *configured_path == path);
        let must_write = is_declared
            || matches!(
                role,
                Some(
                    ServiceRole::LibraryManager
                        | ServiceRole::TorrentClient
                        | ServiceRole::UsenetClient
                )
            )
            || (role.is_some() && path.ends_with("config"));
        ContainerDirectory {
            is_written: mount.is_none_or(|(mount, _)| mount.is_writable)
                && (must_write || service.get_process_user().is_some())
                && !database::is_data_mount(service.image(), &path),
            allows_write_probes: service.config.write_probes
                && volume
                    .and_then(|volume| volume.config.as_ref())
                    .is_none_or(|storage| storage.write_probes),
            can_access_host: self.can_access_host,
            volume: volume.map(|volume| volume.path.clone()),
            service: service.clone(),
            parent: None,
            is_declared,
            must_write,
            source,
            path,
        }
    }

    /// Returns the pairs declared under the service's `links`.
    pub fn list_declared_pairs(&self) -> Vec<ContainerLinkPair> {
        let build_pair = |link: &HardLinkPair| ContainerLinkPair {
            from: self.build_directory(link.from.clone()),
            to: self.build_directory(link.to.clone()),
        };
        self.service.config.links.iter().map(build_pair).collect()
    }

    /// Pairs each directory named like a download directory with each one named like a library.
    pub fn guess_pairs(&self) -> Vec<ContainerLinkPair> {
        let (downloads, others): (Vec<_>, Vec<_>) = self
            .list_directories()
            .into_iter()
            .partition(ContainerDirectory::is_download_directory);
        let libraries = others.iter().filter(|directory| {
            directory.is_written && directory.name_contains_any(&LIBRARY_KEYWORDS)
        });
        libraries
            .flat_map(|to| {
                downloads
                    .iter()
                    .map(|from| ContainerLinkPair { from: from.clone(), to: to.clone() })
            })
            .collect()
    }
}

impl ContainerDirectory {
    pub fn list_all(plan_context: &PlanContext) -> impl Iterator<Item = Self> {
        ContainerMounts::list_all(plan_context)
            .flat_map(|container_mounts| container_mounts.list_directories())
    }

    pub fn build_key(&self, check_id: &'static str) -> FindingKey {
        self.service.build_key(check_id).with_subject(&self.path)
    }

    /// Returns the findings that report whether the container runs and the directory is mounted.
    pub fn list_prerequisites(&self) -> Vec<FindingKey> {
        let checked_directory = self.parent.as_deref().unwrap_or(self);
        self.service
            .get_health_key()
            .into_iter()
            .chain([checked_directory.build_key(ids::STORAGE_ROOT)])
            .collect()
    }

    /// Returns the host findings that could cause a failure in this directory.
    pub fn list_host_causes(&self) -> Vec<FindingKey> {
        let build_keys = |volume| {
            [ids::STORAGE_ROOT, ids::STORAGE_FREE_SPACE]
                .map(|check_id| FindingKey::new(check_id).with_subject(volume))
        };
        self.volume.iter().filter(|_| self.can_access_host).flat_map(build_keys).collect()
    }

    /// The host volume that contains this directory.
    pub fn volume(&self) -> Option<&DirectoryPath> {
        self.volume.as_ref()
    }

    /// Returns the host directory if stackproof can access it.
    pub fn get_accessible_source(&self) -> Option<&DirectoryPath> {
        self.source.as_ref().filter(|_| self.can_access_host)
    }

    /// Returns the user that `exec_client` runs as in the container.
    pub fn format_user(&self, exec_client: &ExecClient) -> String {
        exec_client
            .get_user()
            .map(String::from)
            .or(self.service.get_process_user())
            .unwrap_or("root".into())
    }

    /// Describes the source of the directory for a message.
    pub fn describe_source(&self) -> String {
        self.source.as_ref().map_or("a volume or the image".into(), ToString::to_string)
    }

    pub(in crate::checks::storage) fn to_remedy_path(&self) -> RemedyPath<'_> {
        match &self.source {
            Some(source) => RemedyPath {
                path: &self.path,
                command_path: source,
                privilege_prefix: "sudo".into(),
            },
            None => RemedyPath {
                path: &self.path,
                command_path: &self.path,
                privilege_prefix: format!(
                    "docker exec -u 0 {}",
                    self.service.quote_container_name()
                ),
            },
        }
    }

    /// Whether the directory's name suggests that it holds downloads.
    pub fn is_download_directory(&self) -> bool {
        self.name_contains_any(&DOWNLOAD_KEYWORDS)
    }

    fn name_contains_any(&self, keywords: &[&str]) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        keywords.iter().any(|keyword| name.contains(keyword))
    }
}

/// Whether `mount` stores the service's files. Docker creates and owns named volumes, so they are
/// checked only for recognised services.
fn is_data_mount(mount: &ContainerMount, service: &ServiceTarget) -> bool {
    let is_system =
        |path: &Path| SYSTEM_PATHS.iter().any(|system_path| path.starts_with(system_path));
    let exposes_host_system =
        mount.is_bind && (is_system(&mount.source) || mount.source == Path::new("/"));
    let is_file = mount.target.extension().is_some_and(|extension| {
        FILE_EXTENSIONS.iter().any(|file_extension| extension == *file_extension)
    }) || is_system(&mount.target) && !mount.target.starts_with("/usr");
    (mount.is_bind || service.kind.is_some()) && !exposes_host_system && !is_file
}

impl ContainerLinkPair {
    pub fn format_title(&self, prefix: &str) -> String {
        format!("{prefix} from {} to {} in {}", self.from.path, self.to.path, self.to.service.name)
    }

    pub fn list_prerequisites(&self) -> Vec<FindingKey> {
        [self.from.list_prerequisites(), self.to.list_prerequisites()].concat()
    }

    pub fn to_link(&self) -> HardLinkPair {
        HardLinkPair { from: self.from.path.clone(), to: self.to.path.clone() }
    }

    pub fn build_key(&self, check_id: &'static str) -> FindingKey {
        self.to.service.build_key(check_id).with_subject(self.to_link())
    }
}
