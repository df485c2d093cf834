//! The log's callback. It is the whole process's, so one test has it.

use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use mori::*;

use crate::support::*;

#[test]
fn a_callback_gets_lines_outlives_its_panic_and_is_dropped() {
    // Other tests log meanwhile, but only this one has seven ranks.
    const MADE: &str = "made a communicator of size 7 ";
    let (sender, receiver) = mpsc::channel();
    let start = SystemTime::now() - Duration::from_secs(60);
    let callback = move |record: &LogRecord<'_>| {
        if record.message.starts_with(MADE) {
            assert!(record.level == LogLevel::Info && record.time > start);
            assert!(record.device == Some("cpu") && record.line.ends_with(record.message));
            invalid(log_to_stderr(None), "cannot set");
            assert_ne!(record.rank, Some(3), "this panic is meant");
            sender.send(record.rank.unwrap()).unwrap();
        }
    };
    set_log_callback(Some(LogLevel::Info), callback).unwrap();
    ranks(7, |_, _| Ok(()));
    log_to_stderr(None).unwrap();
    let mut seen: Vec<_> = receiver.try_iter().collect();
    seen.sort();
    assert_eq!(seen, [0, 1, 2, 4, 5, 6]);
    assert_eq!(receiver.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}
