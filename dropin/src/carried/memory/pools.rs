//! Stream-ordered allocation from kept memory. The driver has the pools' handles and settings, and
//! the drop-in their memory.
//!
//! What was freed on a stream can be used again on that stream at once, and on any other once that
//! stream has been seen to get past the free.

use super::chunks::{ALIGNMENT, Allocation, Chunks, Owner, PoolId, round_up};
use super::store::{self, Store};
use crate::driver::{Outcome, contexts};
use crate::work::captures;
use crate::work::effect::{Span, Stream, Ticket};
use relight::Code;
use relight_sys::hash::WordMap;
use relight_sys::ranges::Ranges;
use relight_sys::types::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A pool grows by this much at least, as the driver's do.
const LEAST_GROWTH: usize = 32 << 20;

/// Lets the waits of a program that has no pool pass without the lock.
static ARE_USED: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn are_used() -> bool {
    ARE_USED.load(Relaxed)
}

/// Ranges that were freed on one stream, whose work may still be using them.
#[derive(Default)]
struct Freed {
    ranges: Ranges,
    context: usize,
    /// The ticket of the latest of those frees.
    ticket: Ticket,
}

#[derive(Clone, Copy, Default)]
pub struct Gauge {
    pub now: usize,
    pub highest: usize,
}

impl Gauge {
    fn add(&mut self, bytes: usize) {
        self.now += bytes;
        self.highest = self.highest.max(self.now);
    }
}

#[derive(Default)]
pub struct Pool {
    device: i32,
    pub access: Vec<CUmemAccessDesc>,
    /// What it keeps when a wait gives it the chance to shrink.
    pub release_threshold: usize,
    /// What it may grow to. Zero means no limit.
    pub limit: usize,
    pub used: Gauge,
    pub reserved: Gauge,
    is_destroyed: bool,
    /// Whether anything has become free since it last shrank.
    may_shrink: bool,
    on_streams: WordMap<Stream, Freed>,
    /// Frees that are over when an event is.
    behind_events: Vec<(usize, Stream, Freed)>,
}

#[derive(Default)]
pub struct Pools {
    pools: WordMap<PoolId, Pool>,
    pub by_handle: WordMap<usize, PoolId>,
    /// The handle of the pool that each device has been told to use.
    pub current: WordMap<i32, usize>,
    made: u64,
}

impl Pool {
    fn new(device: i32) -> Pool {
        Pool { device, access: vec![store::read_write(device)], ..Pool::default() }
    }

    /// Lets every stream have the ranges whose frees `is_over` picks.
    fn reclaim(
        &mut self,
        chunks: &mut Chunks,
        id: PoolId,
        is_over: impl Fn(Option<usize>, Stream, &Freed) -> bool,
    ) {
        let on_streams = self.on_streams.extract_if(|&stream, freed| is_over(None, stream, freed));
        let behind_events =
            self.behind_events.extract_if(.., |it| is_over(Some(it.0), it.1, &it.2));
        let behind_events = behind_events.map(|(event, _, freed)| {
            // SAFETY: the event is ours, and zero if its driver is gone.
            let _ = (event != 0).then(|| unsafe { cu!(cuEventDestroy_v2(event)) });
            freed
        });
        for freed in on_streams.map(|(_, freed)| freed).chain(behind_events) {
            freed.ranges.iter().for_each(|range| _ = chunks.give_back(Owner::Pool(id), range));
            self.may_shrink = true;
        }
    }

    /// Records an event behind what was freed on `stream`. Without one, the ranges stay where they
    /// are until the context is seen to be idle.
    fn mark(&mut self, stream: Stream) {
        let Some(freed) = self.on_streams.remove(&stream).filter(|it| !it.ranges.is_empty()) else {
            return;
        };
        let mut event = 0usize;
        // SAFETY: a stream's ranges are marked before it is destroyed, and reclaimed before its
        // context is.
        let marked = unsafe {
            contexts::within(freed.context, || {
                cu!(cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING))?;
                cu!(cuEventRecord(event, stream.handle))
                    .inspect_err(|_| _ = cu!(cuEventDestroy_v2(event)))
            })
        };
        self.behind_events.push((if marked.is_ok() { event } else { 0 }, stream, freed));
    }

    /// Finds out, without waiting, what other streams have finished with.
    fn look_for_finished(&mut self, chunks: &mut Chunks, id: PoolId, own: Stream) {
        let others: Vec<_> = self.on_streams.keys().copied().filter(|&it| it != own).collect();
        others.into_iter().for_each(|stream| self.mark(stream));
        // SAFETY: the event is ours.
        let is_done = |event| event != 0 && unsafe { cu!(cuEventQuery(event)) }.is_ok();
        self.reclaim(chunks, id, |event, _, _| event.is_some_and(is_done));
    }

    fn shrink(&mut self, store: &mut Store, chunks: &mut Chunks, id: PoolId, at_least: usize) {
        chunks.trim(store, Owner::Pool(id), &mut self.reserved.now, at_least);
    }
}

impl Pools {
    pub fn get(&mut self, id: PoolId) -> Option<&mut Pool> {
        match id {
            PoolId::Default(device) => {
                Some(self.pools.entry(id).or_insert_with(|| Pool::new(device)))
            }
            PoolId::Made(_) => self.pools.get_mut(&id),
        }
    }

    /// Nothing, if that pool's memory is the driver's.
    pub fn current_of(&self, device: i32) -> Option<PoolId> {
        match self.current.get(&device) {
            Some(handle) => self.by_handle.get(handle).copied(),
            None => Some(PoolId::Default(device)),
        }
    }

    pub fn add(&mut self, handle: usize, device: i32, limit: usize) {
        self.made += 1;
        self.pools.insert(PoolId::Made(self.made), Pool { limit, ..Pool::new(device) });
        self.by_handle.insert(handle, PoolId::Made(self.made));
    }

    /// Its memory stays until the last allocation is freed.
    pub fn destroy(&mut self, store: &mut Store, chunks: &mut Chunks, handle: usize) {
        self.current.retain(|_, current| *current != handle);
        if let Some(pool) = self.by_handle.remove(&handle).and_then(|id| self.pools.get_mut(&id)) {
            (pool.is_destroyed, pool.may_shrink, pool.release_threshold) = (true, true, 0);
            self.shrink_to_thresholds(store, chunks);
        }
    }

    pub fn allocate(
        &mut self,
        store: &mut Store,
        chunks: &mut Chunks,
        id: PoolId,
        stream: Stream,
        bytes: usize,
    ) -> Outcome<usize> {
        ARE_USED.store(true, Relaxed);
        let (pool, owner) = (self.get(id).ok_or(Code::INVALID_VALUE)?, Owner::Pool(id));
        let span = round_up(bytes, ALIGNMENT)?;
        let own =
            pool.on_streams.get_mut(&stream).and_then(|freed| freed.ranges.take(span, ALIGNMENT));
        let found = own.or_else(|| chunks.take(owner, span)).or_else(|| {
            // Events would become part of a capture, and queries would spoil it.
            (captures::count() == 0).then(|| pool.look_for_finished(chunks, id, stream))?;
            chunks.take(owner, span)
        });
        let start = match found {
            Some(start) => start,
            None => {
                let device = store.device(pool.device).ok_or(Code::NOT_SUPPORTED)?;
                let least = round_up(span, device.page)?;
                let mut grow = |bytes: usize| {
                    if pool.limit != 0 && pool.reserved.now + bytes > pool.limit {
                        return Err(Code::OUT_OF_MEMORY.into());
                    }
                    chunks.grow(store, owner, device, bytes, pool.access.clone()).map(|()| bytes)
                };
                let grown = match grow(least.max(LEAST_GROWTH)) {
                    Err(failure) if failure.code == Code::OUT_OF_MEMORY && least < LEAST_GROWTH => {
                        grow(least)
                    }
                    grown => grown,
                };
                pool.reserved.add(grown?);
                chunks.take(owner, span).ok_or(Code::OUT_OF_MEMORY)?
            }
        };
        pool.used.add(span);
        chunks.note_allocation(owner, start, bytes, span);
        Ok(start)
    }

    /// Frees a removed allocation: at once, or after what is queued on a stream of a context.
    pub fn free(
        &mut self,
        chunks: &mut Chunks,
        allocation: Allocation,
        after: Option<(Stream, usize, Ticket)>,
    ) {
        let Owner::Pool(id) = allocation.owner else { return };
        let Some(pool) = self.get(id) else { return };
        pool.used.now -= allocation.range().len();
        let Some((stream, context, ticket)) = after else {
            chunks.give_back(allocation.owner, allocation.range());
            pool.may_shrink = true;
            return;
        };
        let freed = pool.on_streams.entry(stream).or_default();
        (freed.context, freed.ticket) = (context, freed.ticket.max(ticket));
        freed.ranges.add(allocation.range());
        // No other thread could do this later.
        if stream.is_per_thread() {
            pool.mark(stream);
        }
    }

    /// Must come before a stream is destroyed.
    pub fn forget_stream(&mut self, stream: Stream) {
        for pool in self.pools.values_mut() {
            pool.mark(stream);
            // The next stream may get the same handle.
            let marked = pool.behind_events.iter_mut().filter(|it| it.1 == stream);
            marked.for_each(|(_, on, freed)| *on = Stream::destroyed(freed.context));
        }
    }

    /// Notes that a wait has seen `span` finish.
    pub fn finish(&mut self, store: &mut Store, chunks: &mut Chunks, span: Span) {
        for (&id, pool) in &mut self.pools {
            pool.reclaim(chunks, id, |_, on, freed| match span {
                Span::Stream(stream, ticket) => on == stream && freed.ticket <= ticket,
                Span::Context(context, ticket) => {
                    freed.context == context && freed.ticket <= ticket
                }
            });
        }
        if captures::count() == 0 {
            self.shrink_to_thresholds(store, chunks);
        }
    }

    fn shrink_to_thresholds(&mut self, store: &mut Store, chunks: &mut Chunks) {
        for (&id, pool) in &mut self.pools {
            if pool.reserved.now > pool.release_threshold && std::mem::take(&mut pool.may_shrink) {
                pool.shrink(store, chunks, id, pool.release_threshold);
            }
        }
        self.pools.retain(|_, pool| !pool.is_destroyed || pool.reserved.now > 0);
    }

    /// Gives back unused memory of the pool `only`, or of all, and keeps `at_least` of each.
    pub fn trim(
        &mut self,
        store: &mut Store,
        chunks: &mut Chunks,
        only: Option<PoolId>,
        at_least: usize,
    ) {
        for (&id, pool) in self.pools.iter_mut().filter(|it| only.is_none_or(|only| only == *it.0))
        {
            pool.shrink(store, chunks, id, at_least);
        }
    }

    /// Nothing is queued any more, and the events have gone with their driver.
    pub fn note_restart(&mut self, chunks: &mut Chunks) {
        for (&id, pool) in &mut self.pools {
            pool.behind_events.iter_mut().for_each(|(event, ..)| *event = 0);
            pool.reclaim(chunks, id, |_, _, _| true);
        }
    }
}
