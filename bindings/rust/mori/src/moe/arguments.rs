//! Optional buffers and flags, as the library's MoE structs take them.

use crate::span::Span;
use crate::work::Work;
use crate::{Result, sys};

/// Claims an optional input. The library takes null for an input that was not given, so one that is
/// only empty gets an address, and its size is checked.
pub(super) fn optional_input(
    work: &mut Work,
    name: &'static str,
    span: Option<&Span>,
) -> Result<sys::mori_const_buffer> {
    let Some(span) = span else { return Ok(Default::default()) };
    let input = work.reads(name, span)?;
    let nowhere = sys::mori_const_buffer { data: std::ptr::dangling::<u64>().cast(), bytes: 0 };
    Ok(if input.bytes == 0 { nowhere } else { input })
}

/// Claims an optional output. As with `optional_input`, one that is only empty gets an address.
pub(super) fn optional_output(
    work: &mut Work,
    name: &'static str,
    span: Option<&Span>,
) -> Result<sys::mori_buffer> {
    let Some(span) = span else { return Ok(Default::default()) };
    let output = work.writes(name, span)?;
    let nowhere = sys::mori_buffer { data: std::ptr::dangling_mut::<u64>().cast(), bytes: 0 };
    Ok(if output.bytes == 0 { nowhere } else { output })
}

pub(super) fn flag(set: bool, bit: i32) -> u32 {
    if set { bit as u32 } else { 0 }
}
