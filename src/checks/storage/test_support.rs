//! Fixtures for the unit tests of the storage checks.

use std::path::Path;

use super::Volume;
use crate::{
    checks::test_support::build_plan_context,
    config::{DirectoryPath, StorageConfig},
    system::mounts::Mount,
};

pub const GIB: u64 = 1 << 30;

pub fn build_directory_path(path: &str) -> DirectoryPath {
    Path::new(path).into()
}

/// Returns the `storage` entry of `/data`, with the additional keys in `options_yaml`.
pub fn build_storage_config(options_yaml: &str) -> StorageConfig {
    let config_yaml = format!("storage: [{{path: /data, {options_yaml}}}]");
    build_plan_context(&config_yaml).loaded_config.config.storage[0].clone()
}

/// Returns the discovered filesystem `/data`.
pub fn build_volume() -> Volume {
    Volume { path: build_directory_path("/data"), config: None, is_container_root: false }
}

/// Returns a writable ext4 mount with id 1 on device 8:1.
pub fn build_mount(mount_point: &str) -> Mount {
    Mount {
        id: 1,
        device: "8:1".into(),
        root: "/".into(),
        mount_point: mount_point.into(),
        filesystem_type: "ext4".into(),
        source: "/dev/sda1".into(),
        is_superblock_read_only: false,
        receives_propagation: false,
    }
}
