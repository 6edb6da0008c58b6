//! The targets of checks: services, their containers and their APIs. Every category may use them.

pub mod api;
pub mod container_state;
pub mod endpoint;
pub mod host;
pub mod service;
#[cfg(test)]
pub mod test_support;
