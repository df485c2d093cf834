//! Which rank has which experts.

use crate::{Buffer, Error, Result};

/// Each rank's list of its local experts, in device memory. All ranks use the same placement in a
/// call.
#[derive(Debug)]
pub struct Placement(pub(super) Buffer<u8>);

/// Pads the lists to `[ranks, each]`.
pub(super) fn table(lists: &[impl AsRef<[i32]>], ranks: usize, each: usize) -> Result<Vec<i32>> {
    if lists.len() != ranks {
        let message = format!("experts has {} lists, but there are {ranks} ranks", lists.len());
        return Err(Error::invalid(message));
    }
    let mut table = vec![-1; ranks * each];
    for (rank, (list, row)) in lists.iter().zip(table.chunks_mut(each)).enumerate() {
        let list = list.as_ref();
        let Some(row) = row.get_mut(..list.len()) else {
            let message =
                format!("rank {rank} is given {} experts, but local_experts is {each}", list.len());
            return Err(Error::invalid(message));
        };
        row.copy_from_slice(list);
    }
    Ok(table)
}
