//! Ending a wait for other ranks.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use crate::ffi::Panic;
use crate::sys;

struct Check<'a> {
    check: &'a dyn Fn() -> bool,
    panic: Panic,
}

thread_local! {
    /// The `Check` that the library has for this thread, or null.
    static CURRENT: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// Runs `body`, and calls `check` about every 50 ms while `body` waits for other ranks on this
/// thread.
///
/// If `check` gives true, the communicator is aborted and the call fails as
/// [`Interrupted`](crate::ErrorKind::Interrupted). If `check` panics, the same happens, and the
/// panic goes on when `body` has returned.
pub fn with_interrupt_check<T>(check: impl Fn() -> bool, body: impl FnOnce() -> T) -> T {
    struct Restore(*mut c_void);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: The pointer is null, or the check of an enclosing call, which has not
            // returned.
            unsafe { install(self.0) };
        }
    }

    let check = Check { check: &check, panic: Panic::default() };
    let restore = Restore(CURRENT.get());
    // SAFETY: `restore` is dropped before `check`, also in a panic.
    unsafe { install((&raw const check).cast_mut().cast()) };
    let result = body();
    drop(restore);
    check.panic.resume();
    result
}

/// # Safety
///
/// `user` is null, or a `Check` that lives until this thread installs another.
unsafe fn install(user: *mut c_void) {
    unsafe extern "C" fn call(user: *mut c_void) -> i32 {
        // SAFETY: The caller of `install` guarantees that `user` is a live `Check`.
        let Check { check, panic } = unsafe { &*user.cast::<Check>() };
        panic.catch(check).unwrap_or(true).into()
    }

    CURRENT.set(user);
    // SAFETY: The caller guarantees that `user` lives until this thread installs another.
    unsafe { sys::mori_set_interrupt_check(if user.is_null() { None } else { Some(call) }, user) };
}
