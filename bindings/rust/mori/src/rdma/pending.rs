//! The posted requests whose memory the NIC may still use.
//!
//! Users' ids need not differ, so the library gets a ticket as each request's id.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::sys;

/// What a request holds until it has ended.
pub(super) type Held = Box<dyn Debug + Send + Sync>;

#[derive(Debug)]
struct Entry {
    id: u64,
    signaled: bool,
    /// The tickets of all requests that were posted in one call with this one.
    post: Range<u64>,
    /// The first ticket that was given after this request's post had returned. Requests with lower
    /// tickets, from other threads, may have reached the NIC sooner.
    followed_by: u64,
    claim: Option<Held>,
}

/// One endpoint's pending requests, by ticket.
#[derive(Debug, Default)]
struct Requests {
    sends: BTreeMap<u64, Entry>,
    receives: BTreeMap<u64, Entry>,
}

impl Requests {
    /// Ends a request and the sends that came before it, and gives its id.
    fn complete(&mut self, ticket: u64, succeeded: bool) -> Option<u64> {
        if let Some(receive) = self.receives.remove(&ticket) {
            return Some(receive.id);
        }
        let send = self.sends.remove(&ticket)?;
        let earlier = self.sends.extract_if(..ticket, |_, entry| {
            if !entry.post.contains(&ticket) && ticket < entry.followed_by {
                return false;
            }
            entry.claim = None;
            // A request that is signaled, or may have failed, can still have a completion, which
            // needs its id.
            succeeded && !entry.signaled
        });
        earlier.for_each(drop);
        Some(send.id)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The pending requests of a completion queue's endpoints, by endpoint number.
#[derive(Debug, Default)]
pub(super) struct PendingTable {
    /// An endpoint's number can be used again, but no ticket is.
    next_ticket: Arc<AtomicU64>,
    endpoints: Mutex<HashMap<u32, Weak<Mutex<Requests>>>>,
}

impl PendingTable {
    pub fn open(&self, endpoint: u32) -> EndpointPending {
        let requests = Arc::default();
        let mut endpoints = lock(&self.endpoints);
        endpoints.retain(|_, requests| requests.strong_count() > 0);
        endpoints.insert(endpoint, Arc::downgrade(&requests));
        EndpointPending { next_ticket: self.next_ticket.clone(), requests }
    }

    /// Gives the id of a request that has completed, unless its endpoint is gone.
    pub fn complete(&self, endpoint: u32, ticket: u64, succeeded: bool) -> Option<u64> {
        let requests = lock(&self.endpoints).get(&endpoint)?.upgrade()?;
        lock(&requests).complete(ticket, succeeded)
    }
}

/// An endpoint's part of a `PendingTable`. Dropping it ends all of the endpoint's requests.
#[derive(Debug)]
pub(super) struct EndpointPending {
    next_ticket: Arc<AtomicU64>,
    requests: Arc<Mutex<Requests>>,
}

impl EndpointPending {
    /// Records requests before they are posted. It replaces their ids with tickets, and gives the
    /// tickets.
    pub fn enter(
        &self,
        requests: &mut [sys::mori_rdma_request],
        claims: Vec<Option<Held>>,
    ) -> Range<u64> {
        let first = self.next_ticket.fetch_add(requests.len() as u64, SeqCst);
        let post = first..first + requests.len() as u64;
        let mut own = lock(&self.requests);
        for ((ticket, request), claim) in post.clone().zip(requests).zip(claims) {
            let signaled = request.flags & sys::MORI_RDMA_REQUEST_UNSIGNALED as u32 == 0;
            let receives = request.op == sys::MORI_RDMA_RECEIVE;
            let entry = Entry {
                id: request.id,
                signaled,
                post: post.clone(),
                followed_by: u64::MAX,
                claim,
            };
            if receives { &mut own.receives } else { &mut own.sends }.insert(ticket, entry);
            request.id = ticket;
        }
        post
    }

    /// Records that a post has succeeded.
    pub fn confirm(&self, post: Range<u64>) {
        let next = self.next_ticket.load(SeqCst);
        for (_, entry) in lock(&self.requests).sends.range_mut(post) {
            entry.followed_by = next;
        }
    }

    /// Forgets the requests of a post that has failed.
    pub fn withdraw(&self, post: Range<u64>) {
        let mut own = lock(&self.requests);
        for ticket in post {
            own.sends.remove(&ticket).or_else(|| own.receives.remove(&ticket));
        }
    }

    /// Ends a request that has succeeded without a completion.
    pub fn executed(&self, ticket: u64) {
        lock(&self.requests).complete(ticket, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(endpoint: &EndpointPending, id: u64, signaled: bool) -> (Range<u64>, Weak<()>) {
        let flags = if signaled { 0 } else { sys::MORI_RDMA_REQUEST_UNSIGNALED as u32 };
        let request =
            sys::mori_rdma_request { op: sys::MORI_RDMA_SEND, id, flags, ..Default::default() };
        let claim = Arc::new(());
        let watch = Arc::downgrade(&claim);
        (endpoint.enter(&mut [request], vec![Some(Box::new(claim))]), watch)
    }

    #[test]
    fn only_a_send_that_is_surely_later_ends_an_unsignaled_one() {
        let pending = PendingTable::default();
        let endpoint = pending.open(1);
        let (quiet, watch) = send(&endpoint, 5, false);
        let (racing, _) = send(&endpoint, 6, true);
        endpoint.confirm(quiet);
        let (later, _) = send(&endpoint, 6, true);
        assert_eq!((pending.complete(1, racing.start, true), watch.strong_count()), (Some(6), 1));
        assert_eq!((pending.complete(1, later.start, true), watch.strong_count()), (Some(6), 0));
        assert!(lock(&endpoint.requests).sends.is_empty());
    }

    #[test]
    fn failures_keep_their_ids_in_any_order() {
        let pending = PendingTable::default();
        let endpoint = pending.open(1);
        let (first, watch) = send(&endpoint, 5, false);
        endpoint.confirm(first.clone());
        let (second, _) = send(&endpoint, 6, false);
        assert_eq!((pending.complete(1, second.start, false), watch.strong_count()), (Some(6), 0));
        assert_eq!(pending.complete(1, first.start, false), Some(5));
    }
}
