//! Capture and launch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mori::*;

use crate::support::*;

#[test]
fn a_graph_keeps_what_it_uses() {
    ranks(2, |comm, stream| {
        let ((input, watch), sum) = (watched(&[1 + comm.rank() as i32]), watched(&[0]).0);
        let collectives = Collectives::new(comm)?;
        let graph = Graph::capture(stream, || {
            collectives.all_reduce(&input, &input, ReduceOp::Sum, stream)?;
            sum.copy_from(&input, stream)
        })?;
        drop((input, collectives));
        assert_eq!(sum.to_vec(stream)?, [0]);
        for wanted in [3, 6] {
            graph.launch(stream)?;
            assert_eq!(sum.to_vec(stream)?, [wanted]);
        }
        graph.launch(stream)?;
        drop(graph);
        assert!(watch.alive());
        comm.synchronize(stream)?;
        assert!(!watch.alive());
        Ok(())
    });
}

#[test]
fn a_stream_tells_whether_it_is_capturing() -> Result<()> {
    let stream = Stream::new(cpu())?;
    Graph::capture(&stream, || {
        assert!(stream.is_capturing()? && !stream.is_idle()?);
        Ok(())
    })?;
    assert!(!stream.is_capturing()? && stream.is_idle()?);
    Ok(())
}

#[test]
fn a_launch_claims_what_its_calls_would() -> Result<()> {
    let (first, second) = (Stream::new(cpu())?, Stream::new(cpu())?);
    let (from, to) = (watched(&[1]).0, watched(&[0]).0);
    let graph = Graph::capture(&first, || to.copy_from(&from, &first))?;
    from.as_mut_ptr(&second)?;
    refused(graph.launch(&first), "from is in use");
    assert_eq!(to.to_vec(&first)?, [0]);
    graph.launch(&second)?;
    refused(to.to_vec(&first), "in use");
    assert_eq!(to.to_vec(&second)?, [1]);
    Ok(())
}

#[test]
fn a_capture_refuses_what_it_cannot_keep() {
    ranks(1, |comm, stream| {
        let (other, data) = (Stream::new(cpu())?, watched(&[1]).0);
        let (shmem, inbox) = (shmem::Shmem::new(comm)?, Symmetric::<i32>::zeros(comm, 1)?);
        let empty = Graph::capture(stream, || Ok(()))?;
        let graph = Graph::capture(stream, || {
            refused(data.to_vec(stream), "capturing");
            refused(data.write(&[2], stream), "capturing");
            refused(data.copy_from(&inbox, &other), "capturing");
            refused(shmem.get(&mut [0], inbox.at(0), 0), "capturing");
            refused(Buffer::<u8>::zeros(1, stream), "capturing");
            refused(Collectives::new(comm), "capturing");
            refused(stream.synchronize(), "capturing");
            refused(empty.launch(stream), "capturing");
            refused(Graph::capture(&other, || Ok(())), "capturing");
            Ok(())
        })?;
        graph.launch(stream)?;
        assert_eq!(data.to_vec(stream)?, [1]);
        Ok(())
    });
}

#[test]
fn errors_and_panics_end_a_capture() -> Result<()> {
    let (stream, (data, watch)) = (Stream::new(cpu())?, watched(&[1, 2]));
    invalid(Graph::capture(&stream, || data.copy_from(&data.slice(1..), &stream)), "8 bytes");
    let panic = catch_unwind(AssertUnwindSafe(|| Graph::capture(&stream, || panic!("inside"))));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"inside"));
    assert_eq!(data.to_vec(&stream)?, [1, 2]);
    drop(data);
    assert!(!watch.alive());
    Ok(())
}
