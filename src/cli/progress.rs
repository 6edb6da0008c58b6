//! Shows on a terminal that slow work is still running.

use std::{
    convert::Infallible,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish};

/// Work that finishes within this time shows nothing.
const DISPLAY_DELAY: Duration = Duration::from_secs(1);
const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// A spinner that is cleared when this is dropped. It has its own thread, because the work may block.
#[must_use]
pub struct Spinner(Option<(mpsc::Sender<Infallible>, JoinHandle<()>)>);

impl Spinner {
    pub fn start(activity: &'static str) -> Self {
        let spawn_thread = || {
            let (sender, receiver) = mpsc::channel();
            let draw_spinner = move || {
                if receiver.recv_timeout(DISPLAY_DELAY) == Err(RecvTimeoutError::Timeout) {
                    let bar = ProgressBar::new_spinner()
                        .with_finish(ProgressFinish::AndClear)
                        .with_message(activity);
                    while receiver.recv_timeout(TICK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                        bar.tick();
                    }
                }
            };
            Some((sender, thread::Builder::new().spawn(draw_spinner).ok()?))
        };
        Self(super::is_interactive().then(spawn_thread).flatten())
    }

    /// Shows `activity` while `work` runs.
    pub fn run_with<T>(activity: &'static str, work: impl FnOnce() -> T) -> T {
        let _spinner = Self::start(activity);
        work()
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}
