//! Service discovery: combines Docker's containers, the stored registry and the configuration.

mod container_record;
mod protocol;
mod proxy_routes;
mod registry;
mod scan;
mod stack;
mod vpn;

pub use self::{
    container_record::PROOF_LABEL_PREFIX,
    container_record::{ContainerRecord, NetworkMode, VpnCapability},
    protocol::LivenessProtocol,
    proxy_routes::list_proxy_routes,
    proxy_routes::{ProxyKind, ProxyRoute, RouteSecurity},
    registry::ServiceRegistry,
    scan::{ContainerRun, DiscoveryResult, RuntimeLocation, discover_services},
    stack::{Service, Stack},
    vpn::VpnTopology,
};
