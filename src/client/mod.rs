//! Clients for the network, Docker and service APIs. They collect data and do not evaluate it.

pub mod backup;
pub mod compose;
pub mod dns;
pub mod docker;
pub mod egress;
pub mod http;
pub mod icmp;
pub mod liveness;
pub mod net;
pub mod redact;
pub mod resolve;
pub mod services;
mod single_flight;
pub mod tls;

pub use self::single_flight::SingleFlightCache;
