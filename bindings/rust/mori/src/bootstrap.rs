//! The ways in which ranks meet to make a communicator.

use std::ffi::{CStr, c_void};
use std::time::Duration;
use std::{fmt, ptr, slice};

use crate::error::{Result, check};
use crate::ffi::{self, Panic, sized};
use crate::{Communicator, Device, sys};

/// How a [`Communicator`] is made.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CommunicatorOptions {
    device: Option<Device>,
    timeout: Option<Duration>,
}

impl CommunicatorOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets this rank's device. By default it is the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Sets the longest that any one wait for a peer lasts. By default `MORI_TIMEOUT`, or else 120
    /// s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    fn raw(&self) -> Result<sys::mori_comm_options> {
        Ok(sized!(mori_comm_options {
            device: self.device.map_or(ptr::null_mut(), Device::raw),
            timeout_ms: self.timeout.map_or(Ok(0), ffi::milliseconds)?,
        }))
    }
}

/// What the launcher has told this process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobInfo {
    /// This process's rank in the job.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// This process's rank on its machine, for choosing a GPU.
    pub local_rank: usize,
    /// A communicator's default timeout, for your own waits before the communicator is made.
    pub timeout: Duration,
}

impl JobInfo {
    /// Reads what `mori run`, mpirun, srun or torchrun has set. Without a launcher, there is one
    /// rank.
    pub fn from_env() -> Result<Self> {
        let mut info = sized!(mori_job_info {});
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_get_job_info(&mut info) })?;
        let [rank, size, local_rank] = [info.rank, info.size, info.local_rank].map(|n| n as usize);
        Ok(Self { rank, size, local_rank, timeout: Duration::from_millis(info.timeout_ms as u64) })
    }
}

/// Names a rendezvous for [`Communicator::from_id`]. The id is a secret, so `Debug` does not show
/// it.
///
/// Send [`as_str`](Self::as_str) to other processes, and convert that back with `From`.
#[derive(Clone)]
pub struct UniqueId(String);

impl UniqueId {
    /// Starts a rendezvous, which serves once. This process need not be a rank, but must live until
    /// the ranks have met.
    pub fn new() -> Result<Self> {
        let mut id = [0; sys::MORI_UNIQUE_ID_BYTES as usize];
        // SAFETY: The array has that size, and gets a C string.
        let id = unsafe {
            check(sys::mori_unique_id(id.as_mut_ptr(), id.len() as i64))?;
            CStr::from_ptr(id.as_ptr())
        };
        Ok(Self(id.to_string_lossy().into()))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for UniqueId {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for UniqueId {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UniqueId").finish_non_exhaustive()
    }
}

type Gather<'a> = &'a mut dyn FnMut(*const u8, *mut u8, usize) -> bool;

impl Communicator {
    /// Joins the ranks of [this process's job](JobInfo::from_env). Collective.
    pub fn from_env(options: &CommunicatorOptions) -> Result<Self> {
        let options = options.raw()?;
        // SAFETY: Both pointers are valid.
        unsafe { Self::create(|comm| sys::mori_comm_from_env(&options, comm)) }
    }

    /// Joins the ranks that have the same id, which can be processes, threads or both. Collective.
    pub fn from_id(
        id: &UniqueId,
        rank: usize,
        size: usize,
        options: &CommunicatorOptions,
    ) -> Result<Self> {
        let (id, options) = (ffi::c_string("the id", &id.0)?, options.raw()?);
        let (rank, size) = (ffi::int("rank", rank)?, ffi::int("size", size)?);
        // SAFETY: All pointers are valid.
        unsafe {
            Self::create(|comm| sys::mori_comm_from_id(id.as_ptr(), rank, size, &options, comm))
        }
    }

    /// Joins ranks that have an all-gather of their own, such as MPI's. Collective.
    ///
    /// `all_gather(mine, all)` fills `all` with each rank's `mine`, in the order of ranks. It is
    /// called a few times, on this thread, and its error or panic is passed on. mori cannot
    /// interrupt it, so it should have a time limit.
    pub fn from_all_gather(
        mut all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<(), Box<dyn std::error::Error>>,
        rank: usize,
        size: usize,
        options: &CommunicatorOptions,
    ) -> Result<Self> {
        unsafe extern "C" fn call(
            user: *mut c_void,
            mine: *const c_void,
            all: *mut c_void,
            bytes: i64,
        ) -> i32 {
            // SAFETY: `user` is `gather` below, which only this call uses.
            let gather = unsafe { &mut *user.cast::<Gather>() };
            (!gather(mine.cast(), all.cast(), bytes as usize)).into()
        }

        let (panic, mut failure) = (Panic::default(), None);
        let mut gather: Gather = &mut |mine, all, bytes| {
            let done = panic.catch(|| {
                let mut gathered = vec![0; bytes * size];
                let mine = match bytes {
                    0 => &[],
                    // SAFETY: The library gives that many bytes.
                    _ => unsafe { slice::from_raw_parts(mine, bytes) },
                };
                failure = all_gather(mine, &mut gathered).err();
                // SAFETY: `all` has room for every rank's bytes.
                unsafe { all.copy_from_nonoverlapping(gathered.as_ptr(), gathered.len()) };
            });
            done.is_some() && failure.is_none()
        };
        let (user, options) = ((&raw mut gather).cast(), options.raw()?);
        let (rank, size) = (ffi::int("rank", rank)?, ffi::int("size", size)?);
        // SAFETY: The callback outlives the call, and does not unwind.
        let made = unsafe {
            Self::create(|comm| {
                sys::mori_comm_from_callback(Some(call), user, rank, size, &options, comm)
            })
        };
        panic.resume();
        made.map_err(|error| failure.into_iter().fold(error, |error, cause| error.because(cause)))
    }
}
