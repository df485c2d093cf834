//! Setting up endpoints for kernels. The C interface's tests post to them.

use mori::queue::*;
use mori::{ErrorKind, Result, Stream, rdma, transfer};

use crate::support::*;

#[test]
fn endpoints_connect_once_and_fail_when_aborted() -> Result<()> {
    let context = Context::without_nic(cpu())?;
    let options = EndpointOptions::new().listen("localhost:0").direct(false);
    let (ours, theirs) = (Endpoint::new(&context, &options)?, Endpoint::new(&context, &options)?);
    invalid(Endpoint::new(&context, &options.clone().send_depth(1 << 20)), "send_depth");
    invalid(Endpoint::new(&context, &options.clone().listen("localhost:port")), "localhost:port");
    fails(Endpoint::new(&context, &options.direct(true)), ErrorKind::Unsupported, "RDMA device");
    drop(context);

    invalid(ours.connect(b"nonsense"), "handle");
    ours.connect(theirs.handle())?;
    refused(ours.connect(theirs.handle()), "already");
    assert_ne!(format!("{:?}", ours.view()?), format!("{:?}", theirs.view()?));
    ours.check()?;
    ours.abort();
    fails(ours.check(), ErrorKind::Aborted, "aborted");
    Ok(())
}

#[test]
fn a_region_keeps_its_memory() -> Result<()> {
    let (buffer, watch) = watched(&[7u8; 16]);
    let start = buffer.as_mut_ptr(&Stream::new(cpu())?)? as u64;
    let region = Region::register(&Context::open(cpu())?, &buffer, rdma::Access::ReadWrite)?;
    assert_eq!(region.local().at(8), Address { address: start + 8, key: region.local().key });
    assert_eq!(region.remote().address, start);
    drop(buffer);
    assert!(watch.alive());
    drop(region);
    assert!(!watch.alive());
    Ok(())
}

#[test]
fn each_region_of_an_agent_has_an_address() -> Result<()> {
    let agent = |name| transfer::Agent::new(name, &transfer::AgentOptions::new());
    let allocate = |agent: &transfer::Agent| agent.allocate(cpu(), 8, transfer::Access::ReadWrite);
    let (ours, theirs, options) = (agent("ours")?, agent("theirs")?, EndpointOptions::new());
    let (first, second, target) = (allocate(&ours)?, allocate(&ours)?, allocate(&theirs)?);
    let remote = ours.attach(&target.descriptor())?;
    let (endpoint, at) = Endpoint::on_regions(cpu(), &[&first, &second], &[&remote], &options)?;
    assert_eq!((at.local.len(), at.remote.len()), (2, 1));
    assert!(at.local[0] != at.local[1] && !at.local.contains(&at.remote[0]));
    refused(endpoint.connect(endpoint.handle()), "already");
    invalid(Endpoint::on_regions(cpu(), &[&target], &[&remote], &options), "not this agent's");
    invalid(Endpoint::on_regions(cpu(), &[], &[], &options), "needs a remote region");

    let (buffer, watch) = watched(&[7u8; 8]);
    let region = ours.register(&buffer, transfer::Access::ReadWrite)?;
    let (endpoint, _) = Endpoint::on_regions(cpu(), &[&region], &[&remote], &options)?;
    drop((buffer, region));
    assert!(watch.alive());
    drop(endpoint);
    assert!(!watch.alive());
    Ok(())
}
