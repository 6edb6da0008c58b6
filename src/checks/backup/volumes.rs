//! Decides which of the containers' volumes a backup is expected to contain.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::{
    client::{docker::ContainerMount, services::ServiceRole},
    discovery::Stack,
};

/// Host paths that are mounted to expose the system.
const SYSTEM_PATHS: [&str; 13] = [
    "/dev",
    "/etc/group",
    "/etc/localtime",
    "/etc/machine-id",
    "/etc/passwd",
    "/etc/ssl",
    "/etc/timezone",
    "/lib",
    "/proc",
    "/run",
    "/sys",
    "/usr",
    "/var/run",
];
const DISPOSABLE_NAMES: [&str; 5] = ["log", "logs", "temp", "tmp", "incomplete"];
const DISPOSABLE_NAME_PARTS: [&str; 2] = ["cache", "transcode"];
/// Photos and documents are not listed, because they cannot be downloaded again.
const MEDIA_NAMES: [&str; 15] = [
    "anime",
    "audiobooks",
    "books",
    "comics",
    "downloads",
    "films",
    "media",
    "movies",
    "music",
    "podcasts",
    "series",
    "shows",
    "torrents",
    "tv",
    "usenet",
];
/// How deep in the container a directory named like media is taken for a library, as in /data/media.
const MAX_MEDIA_DEPTH: usize = 2;
/// A volume with more directories than this is assumed to have a file.
const MAX_SEARCHED_DIRECTORY_COUNT: usize = 100;

/// Returns the host path of each expected volume, with the names of the services that use it.
pub fn list_expected(stack: &Stack) -> BTreeMap<PathBuf, BTreeSet<String>> {
    let mut volumes = BTreeMap::<_, BTreeSet<_>>::new();
    for service in stack.services.values().filter(|service| !service.is_removed) {
        let handles_media = service.kind.is_some_and(|kind| kind.role != ServiceRole::VpnGateway);
        let mounts = service.container_record.iter().flat_map(|record| &record.mounts);
        for mount in mounts.filter(|mount| is_expected(mount, handles_media)) {
            volumes.entry(mount.source.clone()).or_default().insert(service.name.clone());
        }
    }
    volumes
}

/// If the service `handles_media`, only its configuration is expected.
fn is_expected(mount: &ContainerMount, handles_media: bool) -> bool {
    let list_names = |path: &Path| {
        Vec::from_iter(path.iter().skip(1).map(|name| name.to_string_lossy().to_lowercase()))
    };
    let (source_names, target_names) = (list_names(&mount.source), list_names(&mount.target));
    let is_system = source_names.is_empty()
        || SYSTEM_PATHS.iter().any(|path| mount.source.starts_with(path))
        || (mount.is_bind
            && ["/var/lib/docker", "/var/log"].iter().any(|path| mount.source.starts_with(path)));
    // Only the last name of the source counts, because Unraid keeps application data in /mnt/cache.
    let is_disposable = target_names.iter().chain(source_names.last()).any(|name| {
        DISPOSABLE_NAMES.contains(&name.as_str())
            || DISPOSABLE_NAME_PARTS.iter().any(|part| name.contains(part))
    });
    let is_media = if handles_media {
        !target_names.iter().any(|name| name.contains("config"))
    } else {
        target_names.iter().take(MAX_MEDIA_DEPTH).any(|name| MEDIA_NAMES.contains(&name.as_str()))
    };
    !(is_system || is_disposable || is_media)
}

/// Returns `false` only if `path` is known to be, and to contain, no regular file. Does blocking I/O.
pub fn may_contain_file(path: &Path) -> bool {
    if let Ok(metadata) = path.metadata()
        && !metadata.is_dir()
    {
        return metadata.is_file();
    }
    let mut directories = vec![path.to_owned()];
    for _ in 0..MAX_SEARCHED_DIRECTORY_COUNT {
        let Some(directory) = directories.pop() else { return false };
        let Ok(entries) = directory.read_dir() else { return true };
        for entry in entries {
            match entry.and_then(|entry| Ok((entry.file_type()?, entry.path()))) {
                Ok((kind, path)) if kind.is_dir() => directories.push(path),
                Ok((kind, _)) if !kind.is_file() => {}
                _ => return true,
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_expected_excludes_system_paths_caches_and_media() {
        for (source, target, handles_media, expected) in [
            ("/mnt/cache/appdata/sonarr", "/config", true, true),
            ("/mnt/pool", "/data", true, false),
            ("/srv/vaultwarden", "/data", false, true),
            ("/srv/paperless/media", "/usr/src/paperless/media", false, true),
            ("/srv/Caddyfile", "/etc/caddy/Caddyfile", false, true),
            ("/mnt/pool/music", "/Music", false, false),
            ("/srv/immich/model-cache", "/models", false, false),
            ("/srv/app/out", "/var/log/app", false, false),
            ("/var/run/docker.sock", "/docker.sock", false, false),
            ("/", "/host", false, false),
        ] {
            let mount = ContainerMount {
                source: source.into(),
                target: target.into(),
                is_bind: true,
                is_writable: true,
            };
            assert_eq!(is_expected(&mount, handles_media), expected, "{source}");
        }
    }
}
