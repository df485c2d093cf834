//! What a plan is made for.

use super::arguments::flag;
use crate::ffi::{self, int, sized};
use crate::setters::setters;
use crate::{DType, Result, sys};

/// How received rows are arranged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Layout {
    /// A token arrives once at each rank that has any of its experts, which apply the weights.
    #[default]
    Token = sys::MORI_MOE_LAYOUT_TOKEN,
    /// A row arrives for each used top-k slot, grouped by local expert. Combine applies the weights.
    Expert = sys::MORI_MOE_LAYOUT_EXPERT,
}

/// How a [`Plan`](super::Plan) is made. All ranks give the same options, except for `blocks`.
///
/// Zero stands for the default of a number that [`new`](Self::new) does not take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct PlanOptions {
    /// The number of experts on all ranks together.
    pub num_experts: usize,
    /// The most experts that a token names.
    pub top_k: usize,
    /// The most tokens that one rank dispatches in one call.
    pub max_tokens: usize,
    /// The elements of a row. A call may use any width and type whose rows fit in as many bytes.
    pub hidden: usize,
    /// The type of rows as they arrive.
    pub dtype: DType,
    /// The type of rows that return. By default `dtype`, or bfloat16 if that is no 16- or 32-bit
    /// float.
    pub combine_dtype: Option<DType>,
    /// The bytes of scales beside each row.
    pub scale_bytes: usize,
    /// The number of independent sets of buffers. By default one.
    pub slots: usize,
    /// The most thread blocks of a call, or threads on the CPU.
    pub blocks: usize,
    /// How received rows are arranged.
    pub layout: Layout,
    /// The most experts that a placement gives a rank. By default an even share.
    pub local_experts: usize,
    /// The rows that a rank has room for. By default the worst case.
    pub max_received: usize,
    /// In the expert layout, each expert's first row is a multiple of this.
    pub alignment: usize,
    /// In the expert layout, a fixed number of rows for each expert.
    pub expert_capacity: usize,
    /// Whether calls can be made as a send and a receive.
    pub split: bool,
    /// Whether the rows that pad an expert's rows to the alignment are zeros, and not stale.
    pub zero_padding: bool,
    /// Whether a token's slots that name the same expert share one row, in the expert layout.
    pub merge_repeats: bool,
}

impl PlanOptions {
    /// Takes the options that have no default, and leaves the others at their defaults.
    pub fn new(
        num_experts: usize,
        top_k: usize,
        max_tokens: usize,
        hidden: usize,
        dtype: DType,
    ) -> Self {
        Self {
            num_experts,
            top_k,
            max_tokens,
            hidden,
            dtype,
            combine_dtype: None,
            scale_bytes: 0,
            slots: 0,
            blocks: 0,
            layout: Layout::Token,
            local_experts: 0,
            max_received: 0,
            alignment: 0,
            expert_capacity: 0,
            split: false,
            zero_padding: false,
            merge_repeats: false,
        }
    }

    setters! {
        combine_dtype: DType,
        scale_bytes: usize,
        slots: usize,
        blocks: usize,
        layout: Layout,
        local_experts: usize,
        max_received: usize,
        alignment: usize,
        expert_capacity: usize,
        split: bool,
        zero_padding: bool,
        merge_repeats: bool,
    }

    /// The device memory that each slot of a plan with these options would take on each of `ranks`
    /// ranks of one node.
    pub fn slot_bytes(&self, ranks: usize) -> Result<usize> {
        let (options, ranks) = (self.raw()?, int("ranks", ranks)?);
        // SAFETY: Both pointers are valid.
        Ok(ffi::get(|bytes| unsafe { sys::mori_moe_slot_bytes(&options, ranks, bytes) })? as usize)
    }

    /// Like [`slot_bytes`](Self::slot_bytes), for nodes of `ranks_per_node` ranks, of which the
    /// last has the rest.
    pub fn slot_bytes_on_nodes(&self, ranks: usize, ranks_per_node: usize) -> Result<usize> {
        let (options, ranks) = (self.raw()?, int("ranks", ranks)?);
        let per_node = int("ranks_per_node", ranks_per_node)?;
        // SAFETY: Both pointers are valid.
        let bytes = ffi::get(|bytes| unsafe {
            sys::mori_moe_slot_bytes_on_nodes(&options, ranks, per_node, bytes)
        })?;
        Ok(bytes as usize)
    }

    pub(super) fn raw(&self) -> Result<sys::mori_moe_options> {
        let flags = flag(self.split, sys::MORI_MOE_SPLIT)
            | flag(self.zero_padding, sys::MORI_MOE_ZERO_PADDING)
            | flag(self.merge_repeats, sys::MORI_MOE_MERGE_REPEATS);
        Ok(sized!(mori_moe_options {
            num_experts: int("num_experts", self.num_experts)?,
            top_k: int("top_k", self.top_k)?,
            max_tokens: int("max_tokens", self.max_tokens)?,
            hidden: int("hidden", self.hidden)?,
            dtype: self.dtype.raw(),
            combine_dtype: self.combine_dtype.map_or(0, DType::raw),
            scale_bytes: int("scale_bytes", self.scale_bytes)?,
            slots: int("slots", self.slots)?,
            blocks: int("blocks", self.blocks)?,
            layout: self.layout as i32,
            local_experts: int("local_experts", self.local_experts)?,
            max_received: int("max_received", self.max_received)?,
            alignment: int("alignment", self.alignment)?,
            expert_capacity: int("expert_capacity", self.expert_capacity)?,
            flags: flags.into(),
        }))
    }

    /// These options, with the defaults that the library has filled in.
    pub(super) fn completed(&self, raw: &sys::mori_moe_options) -> Result<Self> {
        Ok(Self {
            combine_dtype: Some(DType::from_raw(raw.combine_dtype)?),
            slots: raw.slots as usize,
            blocks: raw.blocks as usize,
            local_experts: raw.local_experts as usize,
            max_received: raw.max_received as usize,
            alignment: raw.alignment as usize,
            ..self.clone()
        })
    }
}
