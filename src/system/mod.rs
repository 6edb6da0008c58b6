//! Access to the operating system: mounts, processes, ports, files, disks and the clock. The checks
//! interpret the results.

pub mod apt;
pub mod arrays;
pub mod clock;
pub mod clock_sync;
pub mod collect;
pub mod command;
pub mod hardlink;
pub mod host;
pub mod host_process;
pub mod host_root;
pub mod impersonate;
pub mod interfaces;
pub mod mergerfs;
pub mod mounts;
pub mod newest_files;
pub mod per_path_executor;
pub mod port;
pub mod process;
pub mod smart;
pub mod units;
pub mod ups;
pub mod watchdog;
pub mod write_test;

pub use per_path_executor::PerPathExecutor;
