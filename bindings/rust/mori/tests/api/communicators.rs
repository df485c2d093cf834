//! Meeting, splitting, failing and going on.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use mori::shmem::{Compare, Shmem};
use mori::*;

use crate::support::*;

#[test]
fn without_a_launcher_there_is_one_rank() -> Result<()> {
    let job = JobInfo::from_env()?;
    assert_eq!((job.rank, job.size, job.local_rank), (0, 1, 0));
    let comm = Communicator::from_env(&options().device(cpu()))?;
    assert_eq!((comm.rank(), comm.size(), comm.device()), (0, 1, cpu()));
    invalid(comm.set_timeout(Duration::ZERO), "zero");
    Ok(())
}

#[test]
fn an_id_is_text_that_debug_hides() -> Result<()> {
    let id = UniqueId::new()?;
    assert_eq!(format!("{id:?}"), "UniqueId(..)");
    invalid(Communicator::from_id(&id, usize::MAX, 1, &options()), "rank is");
    invalid(Communicator::from_id(&"nonsense".into(), 0, 1, &options()), "");
    assert_eq!(Communicator::from_id(&id.as_str().into(), 0, 1, &options())?.size(), 1);
    Ok(())
}

#[test]
fn ranks_meet_through_an_all_gather() {
    let (parts, barrier) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    let run = |rank: usize| {
        let all_gather = |mine: &[u8], all: &mut [u8]| {
            parts.lock().unwrap()[rank] = mine.to_vec();
            barrier.wait();
            all.copy_from_slice(&parts.lock().unwrap().concat());
            barrier.wait();
            Ok(())
        };
        let comm = Communicator::from_all_gather(all_gather, rank, 3, &options()).unwrap();
        assert_eq!((comm.rank(), comm.size()), (rank, 3));
        comm.host_barrier().unwrap();
    };
    thread::scope(|scope| (0..3).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}

#[test]
fn an_all_gathers_error_or_panic_is_passed_on() {
    let error = Communicator::from_all_gather(|_, _| Err("no route".into()), 0, 2, &options());
    assert!(error.unwrap_err().to_string().ends_with(": no route"));
    let panic =
        catch_unwind(|| Communicator::from_all_gather(|_, _| panic!("inside"), 0, 2, &options()));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"inside"));
}

#[test]
fn split_orders_by_key() {
    ranks(3, |comm, _| {
        let rank = comm.rank();
        let part = comm.split((rank != 1).then_some(0), -(rank as i32))?;
        let place = part.as_ref().map(|part| (part.rank(), part.size()));
        assert_eq!(place, [Some((1, 2)), None, Some((0, 2))][rank]);
        comm.host_barrier()
    });
}

#[test]
fn survivors_go_on_without_a_lost_rank() {
    ranks(3, |world, stream| {
        let comm = world.split(Some(0), 0)?.unwrap();
        world.host_barrier()?;
        if comm.rank() == 1 {
            return Ok(());
        }
        assert_eq!(fails(comm.host_barrier(), ErrorKind::PeerLost, "").rank(), Some(1));
        let Survivors { communicator, old_ranks, .. } = comm.shrink()?;
        assert_eq!(old_ranks, [0, 2]);
        let data = Buffer::from_slice(&[comm.rank() as i32 + 1], stream)?;
        Collectives::new(&communicator)?.all_reduce(&data, &data, ReduceOp::Sum, stream)?;
        assert_eq!(data.to_vec(stream)?, [4]);
        communicator.host_barrier()
    });
}

#[test]
fn a_timeout_blames_the_late_rank() {
    ranks(2, |comm, _| {
        if comm.rank() == 0 {
            comm.set_timeout(Duration::from_millis(100))?;
            assert_eq!(fails(comm.host_barrier(), ErrorKind::Timeout, "").rank(), Some(1));
            fails(comm.check(), ErrorKind::Timeout, "");
        }
        Ok(())
    });
}

fn wait_for_nothing(comm: &Communicator, stream: &Stream) -> Result<()> {
    let (shmem, word) = (Shmem::new(comm)?, Symmetric::<u64>::zeros(comm, 1)?);
    shmem.on(stream).wait_until(word.at(0), Compare::Eq, 1, None)
}

#[test]
fn an_interrupt_check_ends_a_wait_and_is_restored() {
    ranks(1, |comm, stream| {
        let calls = Cell::new(0);
        let outer = || {
            refused(stream.synchronize(), "under way");
            calls.replace(calls.get() + 1) == 1
        };
        let result = with_interrupt_check(outer, || {
            with_interrupt_check(|| unreachable!(), || ());
            wait_for_nothing(comm, stream)
        });
        fails(result, ErrorKind::Interrupted, "interrupted");
        assert_eq!(calls.get(), 2);
        fails(comm.check(), ErrorKind::Aborted, "");
        Ok(())
    });
}

#[test]
fn an_interrupt_checks_panic_is_passed_on() {
    ranks(1, |comm, stream| {
        let wait = || with_interrupt_check(|| panic!("inside"), || wait_for_nothing(comm, stream));
        let panic = catch_unwind(AssertUnwindSafe(wait));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"inside"));
        fails(comm.check(), ErrorKind::Aborted, "");
        Ok(())
    });
}

#[test]
fn counters_are_for_each_rank() -> Result<()> {
    let comm = Communicator::from_id(&UniqueId::new()?, 0, 1, &options())?;
    assert_eq!(comm.counters(0)?, Counters::default());
    Collectives::new(&comm)?.barrier(&Stream::new(cpu())?)?;
    assert_eq!(comm.counters(0)?.operations, 1);
    fails(comm.counters(1), ErrorKind::InvalidArgument, "peer is 1");
    Ok(())
}
