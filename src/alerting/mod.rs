//! Alert state, tickets, the outbox and notification channels.
//!
//! Rules produce alerts. The `Dispatcher` tracks each as an `AlertLifecycle`, which holds the sent
//! and pending notifications of every channel. Only the channels and the issue sync send requests.

mod alertmanager;
mod announcements;
mod dispatcher;
mod evaluation;
pub mod issue_sync;
mod lifecycle;
mod listing;
mod outbox;
mod routing;
mod ticket;

pub use self::{
    dispatcher::Dispatcher,
    evaluation::EvaluationResult,
    listing::{AlertEntry, AlertEntryState},
    ticket::{Ticket, TicketEntry},
};

#[cfg(test)]
mod tests;
