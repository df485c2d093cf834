//! RDMA. The ignored tests need the cabled devices `rxe0` and `rxe1` of `tests/guest`.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mori::rdma::*;
use mori::*;

use crate::support::*;

#[test]
fn there_is_a_port_or_a_reason() {
    match ports(Some(cpu())) {
        Ok(ports) => drop(Context::open(Some(&ports[0].device)).unwrap()),
        Err(_) => {
            refused(ports(None), "RDMA is unavailable: ");
            refused(Context::open(None), "RDMA is unavailable: ");
        }
    }
}

#[test]
fn bad_arguments_are_refused() {
    invalid(RemoteRegion::parse(b"nonsense"), "region descriptor");
    invalid(Context::open(Some("a\0b")), "null character");
}

struct Side {
    context: Context,
    queue: Queue,
    endpoint: Endpoint,
    words: Buffer<u64>,
    region: Region,
}

impl Side {
    fn new(device: &str, words: &[u64], stream: &Stream) -> Result<Self> {
        let context = Context::open(Some(device))?;
        let queue = Queue::new(&context)?;
        let options = EndpointOptions::new().timeout(Duration::from_secs(30));
        let endpoint = Endpoint::new(&queue, &options)?;
        let words = Buffer::from_slice(words, stream)?;
        let region = Region::register(&context, &words, Access::ReadWrite)?;
        Ok(Self { context, queue, endpoint, words, region })
    }

    fn take(&self, count: usize) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        while completions.len() < count {
            assert_ne!(self.queue.poll(&mut completions, Duration::from_secs(30))?, 0);
        }
        assert_eq!(completions.len(), count);
        Ok(completions)
    }
}

fn connected(stream: &Stream) -> Result<(Side, Side)> {
    let a = Side::new("rxe0", &[1, 2, 3, 0, 0, 0], stream)?;
    let b = Side::new("rxe1", &[0, 0, 0, 0, 40, 50], stream)?;
    a.endpoint.connect(b.endpoint.handle())?;
    b.endpoint.connect(a.endpoint.handle())?;
    Ok((a, b))
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn every_operation_moves_its_bytes() -> Result<()> {
    let port = ports(None)?.remove(0);
    assert_eq!((&*port.device, port.number, port.mtu), ("rxe0", 1, 4096));
    assert!(port.ethernet && port.atomics);

    let stream = Stream::new(cpu())?;
    let (a, b) = connected(&stream)?;
    let remote = RemoteRegion::parse(b.region.descriptor())?;
    assert_eq!((remote.bytes(), b.region.bytes()), (48, 48));
    let word = |index: usize| a.region.part(index * 8..index * 8 + 8);
    b.endpoint.post(&[
        Request::receive(b.region.part(..16)).id(1),
        Request::receive(Part::default()).id(2),
    ])?;
    a.endpoint.post(&[
        Request::send(word(0)).unsignaled(),
        Request::write(word(1), remote.at(8)).unsignaled(),
        Request::write_with_immediate(word(2), remote.at(16), 77).id(3),
        Request::read(word(3), remote.at(32)).id(4),
        Request::fetch_add(word(4), remote.at(32), 2).fenced().id(5),
        Request::compare_swap(word(5), remote.at(40), 50, 51).id(6),
    ])?;
    let facts = |c: Completion| (c.id, c.op, c.bytes, c.immediate, c.result.unwrap());
    assert_eq!(
        a.take(4)?.into_iter().map(facts).collect::<Vec<_>>(),
        [
            (3, Op::WriteWithImmediate, 8, None, ()),
            (4, Op::Read, 8, None, ()),
            (5, Op::FetchAdd, 8, None, ()),
            (6, Op::CompareSwap, 8, None, ())
        ]
    );
    let received = b.take(2)?;
    assert_eq!(received[0].endpoint, b.endpoint.number());
    assert_eq!(
        received.into_iter().map(facts).collect::<Vec<_>>(),
        [(1, Op::Receive, 8, None, ()), (2, Op::Receive, 0, Some(77), ())]
    );
    a.endpoint.execute(Request::write(&9u64.to_ne_bytes(), remote.at(24)))?;
    assert_eq!(a.words.to_vec(&stream)?, [1, 2, 3, 40, 40, 50]);
    assert_eq!(b.words.to_vec(&stream)?, [1, 2, 3, 9, 42, 51]);
    assert_eq!(a.queue.poll(&mut Vec::new(), Duration::ZERO)?, 0);
    assert_eq!(a.queue.arm()?.as_raw_fd(), a.queue.arm()?.as_raw_fd());

    let long = vec![0; a.endpoint.inline_bytes() + 1];
    invalid(a.endpoint.post(&[Request::send(&long[..])]), "inline");
    invalid(a.endpoint.execute(Request::write(word(0), remote.at(usize::MAX))), "leave");
    invalid(a.endpoint.execute(Request::fetch_add(a.region.part(..4), remote.at(0), 1)), "has 8");
    a.endpoint.check()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_requests_bytes_are_refused_to_other_calls() -> Result<()> {
    let stream = Stream::new(cpu())?;
    let (a, b) = connected(&stream)?;
    let remote = RemoteRegion::parse(b.region.descriptor())?;
    let part = |index: usize| a.region.part(index * 8..index * 8 + 8);
    let word = |index: usize| a.words.slice(index..index + 1);
    a.endpoint.post(&[
        Request::receive(part(5)),
        Request::write(part(0), remote.at(0)).unsignaled(),
        Request::read(part(3), remote.at(32)),
        Request::write(part(1), remote.at(8)).unsignaled(),
    ])?;
    assert_eq!(a.words.slice(..3).to_vec(&stream)?, [1, 2, 3]);
    refused(word(0).write(&[7], &stream), "RDMA request");
    refused(word(3).to_vec(&stream), "RDMA request");
    a.take(1)?;
    word(0).write(&[7], &stream)?;
    assert_eq!(word(3).to_vec(&stream)?, [40]);
    refused(word(1).write(&[7], &stream), "RDMA request");
    a.endpoint.execute(Request::write(part(2), remote.at(16)))?;
    a.words.slice(1..3).write(&[8, 9], &stream)?;

    word(0).copy_from(&word(1), &stream)?;
    let both = [Request::read(part(4), remote.at(0)), Request::write(part(0), remote.at(0))];
    refused(a.endpoint.post(&both), "must be synchronized");
    invalid(a.endpoint.post(&[Request::read(part(4), remote.at(48))]), "leave");
    assert_eq!(word(4).to_vec(&stream)?, [0]);

    a.endpoint.post(&[Request::fetch_add(a.region.part(32..32), remote.at(24), 1)])?;
    refused(word(4).to_vec(&stream), "RDMA request");
    a.take(1)?;

    refused(word(5).to_vec(&stream), "RDMA request");
    drop(a.endpoint);
    assert_eq!(a.words.to_vec(&stream)?, [8, 8, 9, 40, 0, 0]);
    Ok(())
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_poll_passes_over_a_dropped_endpoints_completions() -> Result<()> {
    let (a, _b) = connected(&Stream::new(cpu())?)?;
    let gone = Endpoint::new(&a.queue, &EndpointOptions::new())?;
    gone.post(&[Request::receive(Part::default()); 200])?;
    gone.abort();
    assert_ne!(a.queue.poll(&mut Vec::new(), Duration::from_secs(30))?, 0);
    drop(gone);
    a.endpoint.post(&[Request::receive(Part::default()).id(7)])?;
    a.endpoint.abort();
    assert_eq!(a.take(1)?[0].id, 7);
    Ok(())
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_region_keeps_its_memory_and_is_then_closed_to_peers() -> Result<()> {
    let (a, b) = connected(&Stream::new(cpu())?)?;
    let (buffer, watch) = watched(&[0u64]);
    let region = Region::register(&b.context, &buffer, Access::ReadWrite)?;
    let remote = RemoteRegion::parse(region.descriptor())?;
    drop(buffer);
    a.endpoint.execute(Request::write(a.region.part(..8), remote.at(0)))?;
    assert!(watch.alive());
    drop(region);
    assert!(!watch.alive());

    a.endpoint.post(&[Request::write(a.region.part(..8), remote.at(0)).unsignaled().id(7)])?;
    let failed = a.take(1)?.remove(0);
    assert_eq!(failed.id, 7);
    fails(failed.result, ErrorKind::PermissionDenied, "deregistered");
    fails(a.endpoint.check(), ErrorKind::PermissionDenied, "deregistered");
    Ok(())
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_request_keeps_its_region_until_it_has_completed() -> Result<()> {
    let (a, b) = connected(&Stream::new(cpu())?)?;
    let (buffer, watch) = watched(&[0u64]);
    let region = Region::register(&b.context, &buffer, Access::ReadWrite)?;
    b.endpoint.post(&[Request::receive(region.part(..))])?;
    drop((buffer, region));
    a.endpoint.execute(Request::send(a.region.part(..8)))?;
    assert!(watch.alive());
    b.take(1)?.remove(0).result?;
    assert!(!watch.alive());
    Ok(())
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn an_interrupt_ends_a_wait_and_an_abort_a_request() -> Result<()> {
    let (a, _b) = connected(&Stream::new(cpu())?)?;
    a.endpoint.post(&[Request::receive(a.region.part(..))])?;
    let checks = Cell::new(0);
    let third = || checks.replace(checks.get() + 1) == 2;
    let waited = with_interrupt_check(third, || a.queue.poll(&mut Vec::new(), Duration::MAX));
    fails(waited, ErrorKind::Interrupted, "interrupted");
    a.endpoint.check()?;
    a.endpoint.abort();
    fails(a.take(1)?.remove(0).result, ErrorKind::Aborted, "aborted");
    Ok(())
}
