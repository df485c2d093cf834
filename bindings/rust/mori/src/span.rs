//! Device memory with no element type.

use std::ffi::c_void;
use std::sync::Arc;

use crate::access::Access;
use crate::claims::{Resource, Use};
use crate::{Device, sys};

/// Bytes of a resource, with no type.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub resource: Arc<Resource>,
    pub device: Device,
    pub data: *mut c_void,
    pub bytes: usize,
}

// SAFETY: Only the library follows the pointer, under a claim.
unsafe impl Send for Span {}
// SAFETY: Only the library follows the pointer, under a claim.
unsafe impl Sync for Span {}

impl Span {
    pub fn new(resource: Arc<Resource>, device: Device, raw: sys::mori_buffer) -> Self {
        Self { resource, device, data: raw.data, bytes: raw.bytes as usize }
    }

    pub fn used(&self, name: &'static str, access: Access) -> Use {
        let range = self.data.addr()..self.data.addr() + self.bytes;
        Use { name, resource: self.resource.clone(), range, access }
    }

    pub fn input(&self) -> sys::mori_const_buffer {
        sys::mori_const_buffer { data: self.data, bytes: self.bytes as i64 }
    }

    pub fn output(&self) -> sys::mori_buffer {
        sys::mori_buffer { data: self.data, bytes: self.bytes as i64 }
    }
}
