//! The engine task that owns all mutable state, its control socket, and configuration reload.

pub mod control_socket;
mod delivery;
mod engine;
mod fleet_tables;
mod handle;
mod import;
mod log_buffer;
mod machine_state;
mod operator_actions;
mod protocol;
mod reload;
mod repair_task;
mod rule_manager;
mod state;

pub use self::{
    engine::{Engine, Mode},
    handle::{EngineHandle, IngestRecord},
    log_buffer::LogBuffer,
    protocol::{
        AcknowledgeRequest, AcknowledgedFinding, EngineResponse, RepairRequest, Request,
        RequestError, RunChecksRequest, RunRepairRequest, StateRequest,
    },
    reload::{Principal, ReloadHandle, Reloader, ServerConfig},
    rule_manager::SharedEvaluator,
    state::PersistentState,
};
