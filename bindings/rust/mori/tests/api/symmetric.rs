//! Symmetric memory lives while any rank can use it.

use mori::shmem::Shmem;
use mori::*;

use crate::support::*;

#[test]
fn parts_outlive_their_handles() {
    ranks(2, |comm, stream| {
        let (memory, rank) = (Symmetric::<u16>::zeros(comm, 3)?, comm.rank());
        invalid(memory.peer(2), "rank");
        let (mine, theirs) = (memory.peer(rank)?.unwrap(), memory.peer(1 - rank)?.unwrap());
        drop(memory);
        theirs.slice(1..2).write(&[7 + rank as u16], stream)?;
        comm.host_barrier()?;
        assert_eq!(mine.to_vec(stream)?, [0, 8 - rank as u16, 0]);

        let memory = Symmetric::<u8>::zeros(comm, 2)?;
        let part = memory.slice(..);
        memory.free()?;
        assert_eq!(part.to_vec(stream)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn a_registration_keeps_its_buffer_until_it_is_freed() {
    ranks(2, |comm, stream| {
        let (shmem, rank, (buffer, watch)) = (Shmem::new(comm)?, comm.rank(), watched(&[0; 3]));
        let memory = Symmetric::register(comm, &buffer.slice(1..))?;
        shmem.put(memory.at(1), &[5 + rank as i32], 1 - rank)?;
        shmem.barrier()?;
        assert_eq!(buffer.to_vec(stream)?, [0, 0, 6 - rank as i32]);
        drop(buffer);
        assert!(watch.alive());
        memory.free()?;
        assert!(!watch.alive());
        Ok(())
    });
}

#[test]
fn a_peer_can_still_write_to_a_registration_that_was_dropped() {
    ranks(2, |comm, stream| {
        let (shmem, (buffer, watch)) = (Shmem::new(comm)?, watched(&[0]));
        let memory = Symmetric::register(comm, &buffer)?;
        drop(buffer);
        let memory = (comm.rank() == 0).then_some(memory);
        comm.host_barrier()?;
        if let Some(memory) = memory {
            shmem.on(stream).put_value(memory.at(0), 1, 1)?;
            assert_eq!(shmem.get_value(memory.at(0), 1)?, 1);
        }
        comm.host_barrier()?;
        assert!(watch.alive());
        Ok(())
    });
}

#[test]
fn a_registration_that_all_refuse_keeps_nothing() {
    ranks(2, |comm, _| {
        let (buffer, watch) = watched(&[0; 2]);
        invalid(Symmetric::register(comm, &buffer.slice(comm.rank()..)), "bytes");
        drop(buffer);
        assert!(!watch.alive());
        Ok(())
    });
}

#[test]
fn memory_that_a_stream_uses_is_not_freed() {
    ranks(1, |comm, stream| {
        let (shmem, (buffer, watch)) = (Shmem::new(comm)?, watched(&[0]));
        let memory = Symmetric::register(comm, &buffer)?;
        shmem.on(stream).put_value(memory.at(0), 1, 0)?;
        let failure = memory.free().unwrap_err();
        refused(Err::<(), _>(failure.error().clone()), "still uses");
        drop(buffer);
        comm.synchronize(stream)?;
        assert!(watch.alive());
        failure.into_memory().free()?;
        assert!(!watch.alive());
        Ok(())
    });
}
