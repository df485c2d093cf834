//! Each collective's result.

use mori::*;

use crate::support::*;

#[test]
fn all_reduce_by_every_operation_and_algorithm() {
    use {Algorithm::*, ReduceOp::*};
    ranks(3, |comm, stream| {
        let collectives = Collectives::new(comm)?;
        let input = Buffer::from_slice(&[[2i64, 3, 7][comm.rank()]; 100], stream)?;
        let output = Symmetric::zeros(comm, 100)?;
        for algorithm in [Auto, OneShot, TwoShot, Ring, RecursiveDoubling] {
            for (op, wanted) in [(Sum, 12), (Prod, 42), (Min, 2), (Max, 7), (Avg, 4)] {
                collectives.all_reduce_with(&input, &output, op, algorithm, stream)?;
                assert_eq!(output.to_vec(stream)?, [wanted; 100], "{op:?} by {algorithm:?}");
            }
        }
        let halves = Buffer::from_slice(&[Bf16::from_f32(1.5)], stream)?;
        collectives.all_reduce(&halves, &halves, Sum, stream)?;
        assert_eq!(halves.to_vec(stream)?[0].to_f32(), 4.5);
        Ok(())
    });
}

#[test]
fn reduce_scatter_and_all_gather_in_place() {
    ranks(2, |comm, stream| {
        let (collectives, rank) = (Collectives::new(comm)?, comm.rank());
        let all = Buffer::from_slice(&[[1.0, 2.0, 3.0, 4.0], [10.0; 4]][rank], stream)?;
        let mine = all.slice(2 * rank..2 * rank + 2);
        collectives.reduce_scatter(&all, &mine, ReduceOp::Sum, stream)?;
        collectives.all_gather(&mine, &all, stream)?;
        collectives.barrier(stream)?;
        assert_eq!(all.to_vec(stream)?, [11.0, 12.0, 13.0, 14.0]);
        Ok(())
    });
}

#[test]
fn broadcast_and_all_to_all() {
    ranks(2, |comm, stream| {
        let (collectives, rank) = (Collectives::new(comm)?, comm.rank());
        let input = Buffer::from_slice(&[[1u8, 2], [3, 4]][rank], stream)?;
        let output = Buffer::zeros(2, stream)?;
        collectives.all_to_all(&input, &output, stream)?;
        assert_eq!(output.to_vec(stream)?, [[1, 3], [2, 4]][rank]);
        collectives.broadcast(&input, 1, stream)?;
        assert_eq!(input.to_vec(stream)?, [3, 4]);
        Ok(())
    });
}

#[test]
fn all_to_all_with_counts_and_offsets() {
    ranks(2, |comm, stream| {
        let (collectives, rank) = (Collectives::new(comm)?, comm.rank());
        let input = Buffer::from_slice(&[[1, 2, 3], [4, 5, 6]][rank], stream)?;
        let output = Buffer::zeros(5, stream)?;
        let (sent, received) = (Portions::new(&[1, 2]), Portions::new(&[rank + 1; 2]));
        let call = |received| collectives.all_to_all_v(&input, &sent, &output, &received, stream);
        invalid(call(received.clone().offsets(&[0])), "received has 2 counts, but 1 offsets");
        invalid(call(received.clone().offsets(&[usize::MAX, 0])), "");
        call(received.offsets(&[3, 0]))?;
        assert_eq!(output.to_vec(stream)?, [[4, 0, 0, 1, 0], [5, 6, 0, 2, 3]][rank]);
        Ok(())
    });
}

#[test]
fn options_are_taken_and_a_refused_call_can_be_made_again() {
    ranks(2, |comm, stream| {
        let options = CollectivesOptions::new().blocks(2).workspace_bytes(1 << 20);
        let collectives = Collectives::with_options(comm, &options)?;
        assert_eq!(collectives.options().blocks, 2);
        assert!((1..=1 << 20).contains(&collectives.options().workspace_bytes));
        assert_eq!(collectives.algorithm_for(16)?, Algorithm::OneShot);
        assert_eq!(collectives.algorithm_for(1 << 24)?, Algorithm::TwoShot);
        let data = Buffer::from_slice(&[1, 2], stream)?;
        invalid(collectives.all_reduce(&data, &data.slice(1..), ReduceOp::Sum, stream), "output");
        invalid(collectives.broadcast(&data, 2, stream), "root");
        collectives.all_reduce(&data, &data, ReduceOp::Sum, stream)?;
        assert_eq!(data.to_vec(stream)?, [2, 4]);
        Ok(())
    });
}

#[test]
fn types_without_a_dtype_are_moved_and_counted_in_elements() {
    ranks(2, |comm, stream| {
        let (collectives, rank) = (Collectives::new(comm)?, comm.rank());
        let input = Buffer::from_slice(&[[301u16, 302, 303], [304, 305, 306]][rank], stream)?;
        let output = Buffer::zeros(6, stream)?;
        let (sent, received) = (Portions::new(&[1, 2]), Portions::new(&[rank + 1; 2]));
        collectives.all_to_all_v(&input, &sent, &output, &received.offsets(&[3, 0]), stream)?;
        let wanted = [[304, 0, 0, 301, 0, 0], [305, 306, 0, 302, 303, 0]];
        assert_eq!(output.to_vec(stream)?, wanted[rank]);
        collectives.all_gather(&input, &output, stream)?;
        assert_eq!(output.to_vec(stream)?, [301, 302, 303, 304, 305, 306]);
        collectives.all_to_all(&input.slice(..2), &output.slice(..2), stream)?;
        assert_eq!(output.slice(..2).to_vec(stream)?, [[301, 304], [302, 305]][rank]);
        collectives.broadcast(&input, 1, stream)?;
        assert_eq!(input.to_vec(stream)?, [304, 305, 306]);
        Ok(())
    });
}

#[test]
fn ranks_that_move_different_types_of_one_size_get_an_error() {
    ranks(2, |comm, stream| {
        let collectives = Collectives::new(comm)?;
        let (input, output) = (Buffer::<u16>::zeros(2, stream)?, Buffer::zeros(4, stream)?);
        let signed = input.cast::<i16>()?;
        let queued = match comm.rank() {
            0 => collectives.all_gather(&input, &output, stream),
            _ => collectives.all_gather(&signed, &output.cast()?, stream),
        };
        invalid(queued.and_then(|()| comm.synchronize(stream)), "uint16");
        Ok(())
    });
}
