//! Taking the library's log.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use crate::error::{Error, Result, check};
use crate::sys;

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LogLevel {
    /// Nothing.
    Off,
    /// What makes a program slow, or is likely a mistake.
    Warning,
    /// Also what the library has chosen: devices, links and algorithms.
    Info,
}

/// One line of the log. Its strings have no control characters.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LogRecord<'a> {
    /// The lowest level at which the line is logged.
    pub level: LogLevel,
    /// When it was logged.
    pub time: SystemTime,
    /// The rank that it is about, if that is known.
    pub rank: Option<usize>,
    /// The device that it is about, such as `"cuda:3"`, if that is known.
    pub device: Option<&'a str>,
    /// What has happened.
    pub message: &'a str,
    /// All of the above with the host and the process, as standard error would get it.
    pub line: &'a str,
}

type Callback = Box<dyn FnMut(&LogRecord<'_>) + Send>;

/// Owns the callback that the library has.
struct Installed(*mut Callback);

// SAFETY: The callback is `Send`.
unsafe impl Send for Installed {}

impl Drop for Installed {
    fn drop(&mut self) {
        // SAFETY: The pointer is from `Box::into_raw`, and the library does not have it.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

static INSTALLED: Mutex<Option<Installed>> = Mutex::new(None);

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Gives the log to `callback`, in place of standard error. Without a `level`, `MORI_LOG` says.
///
/// The callback runs on any thread, one call at a time, and often under the library's locks. So it
/// must return soon, and must not call mori or wait for a thread that does. If it panics, that line
/// is lost. A forked child starts without a callback.
pub fn set_log_callback(
    level: Option<LogLevel>,
    callback: impl FnMut(&LogRecord<'_>) + Send + 'static,
) -> Result<()> {
    install(level, Some(Box::new(callback)))
}

/// Sends the log to standard error, and drops any callback. Without a `level`, `MORI_LOG` says.
pub fn log_to_stderr(level: Option<LogLevel>) -> Result<()> {
    install(level, None)
}

fn install(level: Option<LogLevel>, callback: Option<Callback>) -> Result<()> {
    // Another thread may hold `INSTALLED` while it waits for the callback to return.
    if IN_CALLBACK.get() {
        return Err(Error::invalid("the log's callback cannot set the log's callback"));
    }
    let level = match level {
        None => sys::MORI_LOG_DEFAULT,
        Some(LogLevel::Off) => sys::MORI_LOG_OFF,
        Some(LogLevel::Warning) => sys::MORI_LOG_WARNING,
        Some(LogLevel::Info) => sys::MORI_LOG_INFO,
    };
    let new = callback.map(|callback| Installed(Box::into_raw(Box::new(callback))));
    let (function, user): (sys::mori_log_callback, *mut c_void) = match &new {
        Some(new) => (Some(call), new.0.cast()),
        None => (None, ptr::null_mut()),
    };
    let mut installed = INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `user` lives in `INSTALLED` until a later call has replaced it in the library.
    check(unsafe { sys::mori_set_log_callback(function, user, level) })?;
    let earlier = std::mem::replace(&mut *installed, new);
    // Dropping a callback runs the program's code, which may come back here.
    drop(installed);
    drop(earlier);
    Ok(())
}

unsafe extern "C" fn call(user: *mut c_void, record: *const sys::mori_log_record) {
    // SAFETY: `user` is the installed callback, which the library calls on one thread at a time.
    // The record is valid for this call.
    let (callback, raw) = unsafe { (&mut *user.cast::<Callback>(), &*record) };
    // SAFETY: The record's strings are valid for this call.
    let text = |text: *const c_char| unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default();
    let record = LogRecord {
        level: if raw.level == sys::MORI_LOG_WARNING { LogLevel::Warning } else { LogLevel::Info },
        time: SystemTime::UNIX_EPOCH + Duration::from_nanos(raw.time_ns.try_into().unwrap_or(0)),
        rank: raw.rank.try_into().ok(),
        device: Some(text(raw.device)).filter(|device| !device.is_empty()),
        message: text(raw.message),
        line: text(raw.line),
    };
    IN_CALLBACK.set(true);
    // The panic hook has reported a panic, and no caller is there to resume it.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| callback(&record)));
    IN_CALLBACK.set(false);
}
