//! Parses the mount table, and finds the mount of a directory.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags, StatVfsMountFlags};

use super::host_root;

/// One line of the kernel's mount table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// Distinguishes two mounts of one filesystem.
    pub id: u64,
    /// The filesystem's device number.
    pub device: String,
    /// The directory of the filesystem that is mounted.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub filesystem_type: String,
    /// The disk or share.
    pub source: String,
    /// Whether the filesystem itself is read-only, as opposed to only this mount of it.
    pub is_superblock_read_only: bool,
    /// Whether it receives the mounts and unmounts of another mount.
    pub receives_propagation: bool,
}

impl Mount {
    /// Whether this mount holds user data and can fill up.
    fn is_data_filesystem(&self) -> bool {
        const DEVICELESS_FILESYSTEM_TYPES: [&str; 12] = [
            "9p",
            "ceph",
            "cifs",
            "drvfs",
            "fuse.glusterfs",
            "fuse.mergerfs",
            "fuse.shfs",
            "nfs",
            "nfs4",
            "smb3",
            "virtiofs",
            "zfs",
        ];

        const SYSTEM_DIRECTORIES: [&str; 11] = [
            "/dev",
            "/etc",
            "/proc",
            "/run/secrets",
            "/snap",
            "/sys",
            "/usr/lib/wsl",
            "/var/lib/containers/storage",
            "/var/lib/docker",
            "/var/lib/kubelet",
            "/var/snap",
        ];
        let filesystem_type = self.filesystem_type.as_str();
        let has_disk = self.source.starts_with("/dev/") && self.source != "/dev/fuse";
        let is_system_mount = self.mount_point.ancestors().skip(1).any(|ancestor| {
            SYSTEM_DIRECTORIES.iter().any(|directory| ancestor == Path::new(directory))
        });
        // Docker's ZFS driver mounts one dataset for each running container, under any data root.
        let is_container_layer =
            self.mount_point.parent().is_some_and(|parent| parent.ends_with("zfs/graph"));
        // log2ram and Unraid keep logs in a small tmpfs, and logging stops when that fills.
        let is_log_tmpfs = filesystem_type == "tmpfs" && self.mount_point.ends_with("var/log");
        (has_disk
            || DEVICELESS_FILESYSTEM_TYPES.contains(&filesystem_type)
            || self.mount_point == Path::new("/")
            || is_log_tmpfs)
            && !self.is_superblock_read_only
            && !is_system_mount
            && !is_container_layer
    }
}

/// Returns all mounts in this process's mount namespace.
pub fn read_mount_table() -> io::Result<Vec<Mount>> {
    Ok(parse_mount_table(&fs::read("/proc/self/mountinfo")?))
}

/// Like `read_mount_table`, but in a container with `/host` returns the host's mounts at their host
/// paths.
pub fn read_host_mount_table() -> io::Result<Vec<Mount>> {
    let to_host_mount = |mount: Mount| {
        Some(Mount { mount_point: host_root::to_host_path(&mount.mount_point)?, ..mount })
    };
    Ok(read_mount_table()?.into_iter().filter_map(to_host_mount).collect())
}

/// Returns the mount whose mount point is the longest prefix of `path`, without accessing a disk.
pub fn find_mount_by_prefix<'a>(table: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let candidates = table.iter().filter(|mount| path.starts_with(&mount.mount_point));
    candidates.max_by_key(|mount| mount.mount_point.as_os_str().len())
}

/// Returns one mount point for each data filesystem, without accessing any of them.
pub fn list_data_filesystems(table: &[Mount]) -> Vec<PathBuf> {
    // A later mount hides an earlier one on the same point.
    let mut mount_points = HashSet::new();
    let visible = table.iter().rev().filter(|mount| mount_points.insert(&mount.mount_point));
    let mut data_mounts: Vec<_> = visible.filter(|mount| mount.is_data_filesystem()).collect();
    data_mounts
        .sort_by_key(|mount| (mount.root != Path::new("/"), mount.mount_point.as_os_str().len()));
    let mut devices = HashSet::new();
    data_mounts.retain(|mount| devices.insert(&mount.device));
    data_mounts.into_iter().map(|mount| mount.mount_point.clone()).collect()
}

/// A directory with its mount and current usage.
#[derive(Clone, Debug)]
pub struct MountedPath {
    /// The path with symbolic links resolved.
    pub path: PathBuf,
    pub mount: Mount,
    pub usage: FilesystemUsage,
}

/// The capacity of a filesystem, for a user other than root.
#[derive(Clone, Copy, Debug, Default)]
pub struct FilesystemUsage {
    /// Excludes the blocks reserved for root.
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// 0 if the filesystem has no fixed number of inodes.
    pub total_inodes: u64,
    pub free_inodes: u64,
    pub is_read_only: bool,
}

#[derive(Debug)]
pub enum MountLookupError {
    /// The directory could not be opened or queried.
    Directory(io::Error),
    /// The mount table could not be read.
    MountTable(io::Error),
}

/// Returns the mount and usage of `directory`. Blocks if the mount is unresponsive.
pub fn inspect_directory(directory: &Path) -> Result<MountedPath, MountLookupError> {
    let to_lookup_error = |errno: rustix::io::Errno| MountLookupError::Directory(errno.into());
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let handle =
        File::from(rustix::fs::open(directory, flags, Mode::empty()).map_err(to_lookup_error)?);
    let stats = rustix::fs::fstatvfs(&handle).map_err(to_lookup_error)?;
    let used_block_count = stats.f_blocks.saturating_sub(stats.f_bfree);
    let usage = FilesystemUsage {
        total_bytes: used_block_count.saturating_add(stats.f_bavail).saturating_mul(stats.f_frsize),
        free_bytes: stats.f_bavail.saturating_mul(stats.f_frsize),
        total_inodes: stats.f_files,
        free_inodes: stats.f_favail,
        is_read_only: stats.f_flag.contains(StatVfsMountFlags::RDONLY),
    };
    let (path, mount) = find_mount_by_handle(&handle).map_err(MountLookupError::MountTable)?;
    Ok(MountedPath { path, mount, usage })
}

/// Like `inspect_directory`, but `directory` and the returned paths are the host's.
pub fn inspect_host_directory(directory: &Path) -> Result<MountedPath, MountLookupError> {
    let mut mounted_path = inspect_directory(&host_root::resolve(directory))?;
    for path in [&mut mounted_path.path, &mut mounted_path.mount.mount_point] {
        *path = host_root::to_host_path(path).unwrap_or_else(|| path.clone());
    }
    Ok(mounted_path)
}

/// Returns the resolved path and the mount of `handle`. Uses the kernel's mount id, since neither a
/// path prefix nor a device number distinguishes bind mounts.
fn find_mount_by_handle(handle: &File) -> io::Result<(PathBuf, Mount)> {
    let descriptor = handle.as_raw_fd();
    let path = fs::read_link(format!("/proc/self/fd/{descriptor}"))?;
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}"))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    let mount = read_mount_table()?.into_iter().find(|mount| Some(mount.id) == id);
    Ok((path, mount.ok_or_else(|| io::Error::other("the mount is not in /proc/self/mountinfo"))?))
}

/// Returns a mount point in `/etc/fstab` that lies between `mounted_path` and its actual mount.
pub fn find_missing_mount(mounted_path: &MountedPath) -> Option<PathBuf> {
    read_fstab_mount_points().into_iter().find(|point| {
        mounted_path.path.starts_with(point)
            && point.starts_with(&mounted_path.mount.mount_point)
            && *point != mounted_path.mount.mount_point
    })
}

fn read_fstab_mount_points() -> Vec<PathBuf> {
    let fstab = fs::read(host_root::resolve("/etc/fstab")).unwrap_or_default();
    let entries =
        fstab.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().starts_with(b"#"));
    entries.filter_map(|line| split_fields(line).nth(1)).map(unescape).collect()
}

/// Whether `mount` is removable media: the kernel marks its device as removable or a desktop
/// mounted it, and `/etc/fstab` does not list it.
pub fn is_removable(mount: &Mount) -> bool {
    let is_automounted =
        ["/media", "/run/media"].iter().any(|parent| mount.mount_point.starts_with(parent));
    // A partition's attribute is on its parent device.
    let has_removable_device = ["removable", "../removable"].iter().any(|attribute| {
        fs::read(format!("/sys/dev/block/{}/{attribute}", mount.device))
            .is_ok_and(|flag| flag.starts_with(b"1"))
    });
    mount.source.starts_with("/dev/")
        && (is_automounted || has_removable_device)
        && !read_fstab_mount_points().contains(&mount.mount_point)
}

/// Parses the `mountinfo` of this process or of a container.
pub fn parse_mount_table(table: &[u8]) -> Vec<Mount> {
    let decode_field = |field: &[u8]| unescape(field).to_string_lossy().into_owned();
    let parse_line = |line| {
        let mut fields = split_fields(line);
        let id = decode_field(fields.next()?).parse().ok()?;
        let device = decode_field(fields.nth(1)?);
        let root = unescape(fields.next()?);
        let mount_point = unescape(fields.next()?);
        let options: Vec<_> = fields.by_ref().take_while(|&field| field != b"-").collect();
        let mut tail = fields;
        Some(Mount {
            id,
            device,
            root,
            mount_point,
            receives_propagation: options
                .iter()
                .any(|option| option.starts_with(b"master:") || option.starts_with(b"shared:")),
            filesystem_type: decode_field(tail.next()?),
            source: decode_field(tail.next()?),
            // After an error, recent kernels leave ext4 `rw` and add `emergency_ro`.
            is_superblock_read_only: tail
                .next()?
                .split(|&byte| byte == b',')
                .any(|option| option == b"ro" || option == b"emergency_ro"),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn split_fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b' ' || byte == b'\t').filter(|field| !field.is_empty())
}

/// Decodes octal escapes. `mountinfo` and `fstab` both write a space as `\040`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn list_data_filesystems_lists_each_once() {
        let table = parse_mount_table(
            br"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 0:5 / /proc rw - proc proc rw
3 1 8:17 /media /tv rw - xfs /dev/sdb1 rw
4 1 8:17 / /mnt/big\040disk rw shared:2 master:3 - xfs /dev/sdb1 rw
5 1 7:0 / /opt/app ro - squashfs /dev/loop0 ro
6 1 0:40 / /mnt/nas rw - nfs4 nas:/media rw
7 1 0:41 / /var/lib/docker/zfs/graph/1f rw - zfs tank/1f rw
8 1 8:33 / /var/lib/docker rw - ext4 /dev/sdc1 rw
9 1 8:49 / /mnt/hidden rw - ext4 /dev/sdd1 rw
10 9 0:42 / /mnt/hidden rw - tmpfs tmpfs rw
11 1 8:65 /c/hosts /etc/hosts rw - ext4 /dev/sde1 rw
",
        );
        let expected = ["/", "/mnt/nas", "/mnt/big disk", "/var/lib/docker"];
        assert_eq!(list_data_filesystems(&table), expected.map(PathBuf::from));
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn parse_mount_table_unescapes_any_mount_point(name in prop::collection::vec(1_u8.., 1..24)) {
            let mut line = b"7 1 8:1 / /".to_vec();
            for &byte in &name {
                match byte {
                    b' ' | b'\t' | b'\n' | b'\\' => line.extend(format!("\\{byte:03o}").bytes()),
                    _ => line.push(byte),
                }
            }
            line.extend(b" rw - ext4 /dev/sda1 rw");
            let point = parse_mount_table(&line).remove(0).mount_point.into_os_string().into_vec();
            prop_assert_eq!(&point[1..], name);
        }
    }
}
