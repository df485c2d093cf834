//! SHMEM calls, blocking and on a stream.

use mori::shmem::*;
use mori::*;

use crate::support::*;

#[test]
fn blocking_puts_and_gets() {
    ranks(3, |comm, stream| {
        let (shmem, memory) = (Shmem::new(comm)?, Symmetric::<f32>::zeros(comm, 6)?);
        let (rank, next, last) = (comm.rank(), (comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        let signal = memory.at(0).cast();
        shmem.put(memory.at(2), &[rank as f32; 2], next)?;
        shmem.fence()?;
        shmem.put_signal(memory.at(4), &[0.5; 2], Signal::set(signal, 9), next)?;
        shmem.wait_until(signal, Compare::Eq, 9, Some(last))?;
        assert_eq!(memory.slice(2..).to_vec(stream)?, [last as f32, last as f32, 0.5, 0.5]);
        shmem.quiet()?;
        shmem.barrier()?;
        let mut got = [0.0; 2];
        shmem.get(&mut got, memory.at(3), next)?;
        assert_eq!(got, [rank as f32, 0.5]);
        shmem.barrier()
    });
}

#[test]
fn puts_and_gets_in_a_graph() {
    ranks(2, |comm, stream| {
        let (shmem, rank, peer) = (Shmem::new(comm)?, comm.rank() as u64, 1 - comm.rank());
        let memory = Symmetric::<u64>::zeros(comm, 4)?;
        let (mine, back) = (Buffer::from_slice(&[10 + rank], stream)?, Buffer::zeros(4, stream)?);
        let on = shmem.on(stream);
        let graph = Graph::capture(stream, || {
            on.put(memory.at(1), &mine, peer)?;
            on.put_value(memory.at(2), 20 + rank, peer)?;
            on.fence()?;
            on.put_signal(memory.at(3), &mine, Signal::add(memory.at(0), 2), peer)?;
            on.wait_until(memory.at(0), Compare::Ge, 2, None)?;
            on.quiet()?;
            on.barrier()?;
            on.get(&back, memory.at(0), peer)?;
            on.barrier()
        })?;
        for signal in [2, 4] {
            graph.launch(stream)?;
            refused(shmem.barrier(), "the barrier is in use");
            assert_eq!(back.to_vec(stream)?, [signal, 10 + rank, 20 + rank, 10 + rank]);
        }
        Ok(())
    });
}

fn atomics<T: Word + From<u8> + PartialEq>(comm: &Communicator, stream: &Stream) -> Result<()> {
    use AtomicOp::*;
    let (shmem, peer) = (Shmem::new(comm)?, 1 - comm.rank());
    let (memory, fetched) = (Symmetric::<T>::zeros(comm, 2)?, Buffer::zeros(1, stream)?);
    let (now, queued, on) = (memory.at(0), memory.at(1), shmem.on(stream));
    for (op, value, old) in [(Swap, 6, 0), (Add, 6, 6), (And, 10, 12), (Or, 9, 8), (Xor, 3, 9)] {
        assert_eq!(shmem.atomic(op, now, value.into(), peer)?, old.into());
        on.atomic(op, queued, value.into(), peer, Some(&fetched))?;
        assert_eq!(fetched.to_vec(stream)?, [old.into()]);
    }
    for (expected, old) in [(9, 10), (10, 10), (10, 1)] {
        assert_eq!(shmem.compare_swap(now, expected.into(), 1.into(), peer)?, old.into());
        on.compare_swap(queued, expected.into(), 1.into(), peer, Some(&fetched))?;
        assert_eq!(fetched.to_vec(stream)?, [old.into()]);
    }
    on.atomic(Add, queued, 4.into(), peer, None)?;
    assert_eq!(shmem.get_value(queued, peer)?, 5.into());
    shmem.barrier()
}

#[test]
fn atomics_on_every_word() {
    ranks(2, atomics::<i32>);
    ranks(2, atomics::<u32>);
    ranks(2, atomics::<i64>);
    ranks(2, atomics::<u64>);
}

#[test]
fn comparisons_follow_the_words_sign() {
    use Compare::*;
    ranks(1, |comm, _| {
        let (shmem, memory) = (Shmem::new(comm)?, Symmetric::<i32>::zeros(comm, 1)?);
        shmem.put_value(memory.at(0), -1, 0)?;
        assert_eq!(shmem.get_value(memory.at(0), 0)?, -1);
        let holds = |value| [Eq, Ne, Gt, Ge, Lt, Le].map(|c| shmem.test(memory.at(0), c, value));
        assert_eq!(holds(0).map(Result::unwrap), [false, true, false, false, true, true]);
        assert_eq!(holds(-1).map(Result::unwrap), [true, false, false, true, false, true]);
        assert!(shmem.test(memory.at(0).cast::<u32>(), Gt, 0)?);
        Ok(())
    });
}

#[test]
fn bad_places_are_refused() {
    ranks(1, |comm, stream| {
        let (shmem, memory) = (Shmem::new(comm)?, Symmetric::<u32>::zeros(comm, 4)?);
        invalid(shmem.put(memory.at(3), &[1, 2], 0), "8 bytes at offset 12");
        invalid(shmem.get_value(memory.at(1).cast::<u64>(), 0), "not aligned");
        invalid(shmem.put_value(memory.at(0), 1, 1), "peer");
        let none = memory.slice(..0);
        invalid(shmem.on(stream).atomic(AtomicOp::Add, memory.at(0), 1, 0, Some(&none)), "fetched");
        let foreign = Symmetric::<u32>::zeros(&Communicator::from_env(&options())?, 1)?;
        invalid(shmem.put_value(foreign.at(0), 1, 0), "not this communicator's");
        assert_eq!(memory.to_vec(stream)?, [0; 4]);
        comm.check()
    });
}

#[test]
fn kernels_get_values_of_the_headers_size() {
    ranks(1, |comm, _| {
        let (shmem, memory) = (Shmem::new(comm)?, Symmetric::<u32>::zeros(comm, 4)?);
        assert_eq!(size_of_val(&shmem.context()?), 144);
        let (first, second) = (memory.at(0).pointer()?, memory.at(1).pointer()?);
        assert_eq!(size_of_val(&first), 72);
        assert_ne!(format!("{first:?}"), format!("{second:?}"));
        Ok(())
    });
}
