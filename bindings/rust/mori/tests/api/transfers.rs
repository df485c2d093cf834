//! Transfers between two agents of one process.

use std::time::{Duration, Instant};
use std::{mem, thread};

use mori::transfer::*;
use mori::*;

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(30);

fn agents(link: LinkChoice) -> Result<(Agent, Agent)> {
    let options = AgentOptions::new().link(link).token("secret");
    Ok((Agent::new(b"ours\0\xff", &options)?, Agent::new("theirs", &options)?))
}

#[test]
fn a_batch_spans_regions_and_notifies() -> Result<()> {
    for (choice, link) in [(LinkChoice::Auto, Link::Mapped), (LinkChoice::Tcp, Link::Tcp)] {
        let ((ours, theirs), stream) = (agents(choice)?, Stream::new(cpu())?);
        let first = ours.register(&Buffer::from_slice(&[1u8, 2], &stream)?, Access::ReadOnly)?;
        let second = ours.register(&Buffer::from_slice(&[3u8, 4], &stream)?, Access::ReadWrite)?;
        let target = theirs.allocate(cpu(), 4, Access::ReadWrite)?;
        let remote = ours.attach(&target.descriptor())?;
        assert_eq!((remote.peer(), remote.bytes()), (theirs.name(), 4));
        assert_eq!(ours.link(&first, &remote)?, link);

        let parts = [
            Pieces::new(&first, &remote, &[0, 1], &[2, 3], &[1]),
            Pieces::new(&second, &remote, &[0, 1], &[1, 0], &[1, 1]),
        ];
        let batch = ours.prepare(Direction::Write, &parts)?;
        assert_eq!((batch.bytes(), batch.pieces()), (4, 3));
        let posted = [batch.post(&PostOptions::new().after(&stream).notify(""))?];
        assert_eq!(Transfer::wait_any(&posted, PATIENCE)?, Some(0));
        Transfer::wait_all(&posted, PATIENCE)?;
        posted[0].cancel()?;
        assert!(posted[0].poll()?);
        let told = theirs.notifications(PATIENCE)?;
        assert_eq!((told.len(), &told[0].peer[..], told[0].message.len()), (1, ours.name(), 0));
        assert_eq!(target.buffer().to_vec(&stream)?, [4, 3, 1, 2]);

        let at_once = PostOptions::new();
        let back = ours.read(Pieces::new(&second, &remote, &[0], &[2], &[2]), &at_once)?;
        back.wait(PATIENCE)?;
        let counted = ours.counters("theirs")?;
        assert_eq!((counted.operations, counted.bytes, counted.retries), (2, 6, 0));
        assert_eq!(counted.network_bytes, if link == Link::Tcp { 6 } else { 0 });
        assert!(counted.wait > Duration::ZERO);
        assert_eq!(second.buffer().to_vec(&stream)?, [1, 2]);
        fails(ours.read(parts[0], &at_once), ErrorKind::PermissionDenied, "read-only");
        let wraps = Pieces::new(&first, &remote, &[0], &[usize::MAX], &[2]);
        invalid(ours.write(wraps, &at_once), "remote offset");
    }
    Ok(())
}

#[test]
fn a_transfers_pieces_are_refused_to_other_calls() -> Result<()> {
    for link in [LinkChoice::Auto, LinkChoice::Tcp] {
        let ((ours, theirs), stream) = (agents(link)?, Stream::new(cpu())?);
        let whole = Buffer::from_slice(&[9u8, 1, 2, 3, 4], &stream)?;
        let buffer = whole.slice(1..);
        let region = ours.register(&buffer, Access::ReadWrite)?;
        let target = theirs.allocate(cpu(), 4, Access::ReadWrite)?;
        let remote = ours.attach(&target.descriptor())?;
        let (ends, at_once) =
            (Pieces::new(&region, &remote, &[3, 0], &[0, 1], &[1]), PostOptions::new());
        let byte = |i: usize| buffer.slice(i..i + 1);

        let write = ours.write(ends, &at_once)?;
        assert_eq!(whole.to_vec(&stream)?, [9, 1, 2, 3, 4]);
        buffer.slice(1..3).write(&[5, 6], &stream)?;
        for i in [0, 3] {
            refused(byte(i).write(&[7], &stream), "in use by a transfer");
        }
        write.wait(PATIENCE)?;
        byte(0).write(&[7], &stream)?;

        let read = ours.read(ends, &at_once)?;
        refused(whole.to_vec(&stream), "in use by a transfer");
        Transfer::wait_any([&read], PATIENCE)?;
        assert_eq!(whole.to_vec(&stream)?, [9, 1, 5, 6, 4]);

        drop(ours.read(ends, &at_once)?);
        let start = Instant::now();
        while whole.to_vec(&stream).is_err() {
            assert!(start.elapsed() < PATIENCE);
            thread::yield_now();
        }

        byte(0).copy_from(&byte(1), &stream)?;
        refused(ours.write(ends, &at_once), "must be synchronized");
        refused(ours.write(ends, &at_once.after(&Stream::new(cpu())?)), "must be synchronized");
        ours.write(ends, &at_once.after(&stream))?.wait(PATIENCE)?;
        assert_eq!(target.buffer().to_vec(&stream)?, [4, 5, 0, 0]);

        drop(target);
        assert!(ours.read(ends, &at_once)?.wait(PATIENCE).is_err());
        byte(0).write(&[7], &stream)?;

        mem::forget(ours.read(ends, &at_once)?);
        refused(whole.to_vec(&stream), "in use by a transfer");
    }
    Ok(())
}

#[test]
fn memory_outlives_its_users() -> Result<()> {
    let ((ours, _), stream) = (agents(LinkChoice::Auto)?, Stream::new(cpu())?);
    let (buffer, watch) = watched(&[7u8]);
    let region = ours.register(&buffer, Access::ReadWrite)?;
    drop(buffer);
    assert!(watch.alive());
    drop(region);
    assert!(!watch.alive());
    let kept = ours.allocate(cpu(), 2, Access::ReadWrite)?.buffer().clone();
    drop(ours);
    assert_eq!(kept.to_vec(&stream)?, [0, 0]);
    Ok(())
}

#[test]
fn a_transfer_finishes_though_all_of_its_handles_are_dropped() -> Result<()> {
    const BYTES: usize = 8 << 20;
    for link in [LinkChoice::Auto, LinkChoice::Tcp] {
        let ((ours, theirs), stream) = (agents(link)?, Stream::new(cpu())?);
        let target = theirs.allocate(cpu(), BYTES, Access::ReadWrite)?;
        let sent = vec![7u8; BYTES];
        let (buffer, watch) = watched(&sent);
        let region = ours.register(&buffer, Access::ReadOnly)?;
        let remote = ours.attach(&target.descriptor())?;
        let all = Pieces::new(&region, &remote, &[0], &[0], &[BYTES]);
        drop(ours.write(all, &PostOptions::new().notify("done"))?);
        drop((remote, buffer, region, ours));
        assert!(!watch.alive());
        assert_eq!(theirs.notifications(Duration::ZERO)?.len(), 1);
        assert!(target.buffer().to_vec(&stream)? == sent);
    }
    Ok(())
}

#[test]
fn peers_connect_by_address_and_are_lost() -> Result<()> {
    let (ours, theirs) = agents(LinkChoice::Tcp)?;
    assert_eq!(ours.connect(&theirs.address(), Some(&theirs.token()))?, b"theirs");
    ours.notify("theirs", b"\0 ")?;
    assert_eq!(theirs.notifications(PATIENCE)?[0].message, b"\0 ");
    assert!(theirs.notifications(Duration::ZERO)?.is_empty());
    theirs.revoke("another")?;
    theirs.close()?;
    let lost = ours.lost_peers(PATIENCE)?;
    assert_eq!((&lost[0].peer[..], lost[0].reason.kind()), (theirs.name(), ErrorKind::PeerLost));
    Ok(())
}
