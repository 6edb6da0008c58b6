//! The outage drill: which notifications are delivered for each common fault and each harmless event.
//!
//! One `serve` alerts by two routes, each to its own ntfy topic: the built-in engine, and the
//! example Prometheus and Alertmanager. `STACKPROOF_DRILL_TIMING=default` leaves every interval at
//! its default, and prints the time to each notification. `STACKPROOF_DRILL_LOCATION=container` runs
//! stackproof in its image.

mod phone;
mod scenarios;
mod stack;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use self::{
    phone::{Notification, Route},
    scenarios::{FAULTS, Fault, HARMLESS_EVENTS},
    stack::Stack,
};

/// The maximum notification delay for a dead or hung service, at default timing.
const MAX_OUTAGE_DELAY: Duration = Duration::from_mins(2);

/// The drill's timeouts, and the settings that scale the product's intervals down.
pub struct Timing {
    is_default: bool,
    stop_grace: Duration,
    /// How long a notification is waited for.
    notification_timeout: Duration,
    /// How long a fault stays injected after its notification, and each harmless event is observed.
    observation_period: Duration,
    /// How long the drill observes after the last harmless event. It exceeds `stop_grace`.
    final_period: Duration,
}

impl Timing {
    fn from_environment() -> Self {
        let is_default =
            std::env::var("STACKPROOF_DRILL_TIMING").is_ok_and(|timing| timing == "default");
        let select_seconds =
            |default, scaled| Duration::from_secs(if is_default { default } else { scaled });
        Self {
            is_default,
            stop_grace: select_seconds(300, 15),
            notification_timeout: select_seconds(600, 60),
            observation_period: select_seconds(45, 3),
            final_period: select_seconds(390, 25),
        }
    }
}

struct Drill {
    stack: Stack,
    timing: Timing,
    /// Each missed fault, false alarm and false recovery.
    errors: Vec<String>,
}

impl Drill {
    /// Waits for one notification on each route. Returns the time to each, or `None` if none came.
    fn wait_for_notifications(
        &mut self,
        fault: &Fault,
        is_recovery: bool,
        started_at: Instant,
    ) -> [Option<Duration>; 2] {
        let mut delays = [None; 2];
        while delays.contains(&None) && started_at.elapsed() < self.timing.notification_timeout {
            for (route, delay) in Route::ALL.into_iter().zip(&mut delays) {
                for notification in self.stack.subscriber.take_notifications(route) {
                    if delay.is_none()
                        && notification.is_only_about(fault.title_pattern, is_recovery)
                    {
                        *delay = Some(started_at.elapsed());
                        if let Some(path) = notification.find_linked_path() {
                            assert_eq!(
                                self.stack.server().get_status("GET", path, &[]),
                                200,
                                "{path}"
                            );
                        }
                    } else {
                        self.record_unexpected(fault.name, route, &notification);
                    }
                }
            }
            sleep(Duration::from_millis(250));
        }
        for (route, _) in Route::ALL.into_iter().zip(delays).filter(|(_, delay)| delay.is_none()) {
            let kind = if is_recovery { "recovery" } else { "alert" };
            let problems = self.stack.server().get_report().list_problems();
            self.errors
                .push(format!("{}: no {kind} by {route:?}; problems: {problems:?}", fault.name));
        }
        delays
    }

    fn record_unexpected_during(&mut self, step_name: &str, period: Duration) {
        sleep(period);
        for route in Route::ALL {
            for notification in self.stack.subscriber.take_notifications(route) {
                self.record_unexpected(step_name, route, &notification);
            }
        }
    }

    fn record_unexpected(&mut self, step_name: &str, route: Route, notification: &Notification) {
        self.errors.push(format!("{step_name}: unexpected by {route:?}: {notification:?}"));
    }

    fn run_fault(&mut self, fault: &Fault) {
        let injected_at = Instant::now();
        self.stack.perform(&fault.injection);
        let alert_delays = self.wait_for_notifications(fault, false, injected_at);
        self.record_unexpected_during(fault.name, self.timing.observation_period);
        self.stack.perform(&fault.repair);
        let recovery_delays = self.wait_for_notifications(fault, true, Instant::now());

        let is_late =
            alert_delays.iter().any(|delay| delay.is_some_and(|delay| delay > MAX_OUTAGE_DELAY));
        let is_early = alert_delays.iter().flatten().any(|delay| *delay < self.timing.stop_grace);
        if (self.timing.is_default && fault.is_dead_or_hung && is_late)
            || (fault.is_stop && is_early)
        {
            self.errors.push(format!("{}: notified after {alert_delays:?}", fault.name));
        }
        let format_delay = |delay: Option<Duration>| {
            delay.map_or("none".into(), |delay| format!("{} s", delay.as_secs()))
        };
        let columns = [alert_delays, recovery_delays].concat().into_iter().map(format_delay);
        println!("| {} | {} |", fault.name, Vec::from_iter(columns).join(" | "));
    }

    #[track_caller]
    fn assert_no_errors(&self) {
        assert!(
            self.errors.is_empty(),
            "{}\n\n{}",
            self.errors.join("\n"),
            self.stack.server().read_log()
        );
    }
}

#[test]
#[ignore = "needs root, Docker, Compose, nginx, qBittorrent, Postgres, dnsmasq, ntfy, Prometheus and Alertmanager"]
fn real_ntfy_gets_one_alert_per_fault_and_none_for_harmless_events() {
    let timing = Timing::from_environment();
    let mut drill = Drill { stack: Stack::start(&timing), timing, errors: Vec::new() };
    drill.record_unexpected_during("start", drill.timing.observation_period);
    drill.assert_no_errors();

    for (name, action) in &HARMLESS_EVENTS {
        drill.stack.perform(action);
        drill.record_unexpected_during(name, drill.timing.observation_period);
    }
    drill.record_unexpected_during("after the harmless events", drill.timing.final_period);
    println!("{} harmless events: {} notifications", HARMLESS_EVENTS.len(), drill.errors.len());

    println!(
        "| Fault | Alert, built in | Alert, Prometheus | Recovery, built in | Recovery, Prometheus |"
    );
    // Stopping the daemon stops every container, including stackproof's.
    let can_run = |fault: &&Fault| {
        !(stack::is_in_container() && matches!(fault.injection, stack::Action::StopDaemon))
    };
    for fault in FAULTS.iter().filter(can_run) {
        drill.run_fault(fault);
    }
    drill.record_unexpected_during("after the faults", 3 * drill.timing.observation_period);
    println!("Repeated messages from Alertmanager: {}", drill.stack.subscriber.repeat_count);
    drill.assert_no_errors();
}
