//! The location of the public test data. The fuzzer includes this file too.

use std::{env, path::Path};

use super::PROJECT_ROOT;

/// Returns the path of `relative_path` in the public test data directory, which is
/// `STACKPROOF_TEST_DATA` or else `../shared/data`. A relative directory starts at `PROJECT_ROOT`.
pub fn get_test_data_path(relative_path: &str) -> String {
    let directory = env::var("STACKPROOF_TEST_DATA").ok().filter(|value| !value.is_empty());
    let directory = Path::new(PROJECT_ROOT).join(directory.as_deref().unwrap_or("../shared/data"));
    directory.join(relative_path).display().to_string()
}

/// Returns the value of the environment variable `variable`, or `default_size` if it is not set.
pub fn get_test_size(variable: &str, default_size: u64) -> u64 {
    std::env::var(variable).map_or(default_size, |size| size.parse().expect(variable))
}
