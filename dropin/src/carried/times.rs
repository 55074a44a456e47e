//! The times of events, which a restarted driver does not have. Each event is timed when it is seen
//! to have finished, against an event of the drop-in's own. The host's clock bridges a restart.

use super::kind::{Carried, Keep};
use super::record::{self, Key, Kind, Loss};
use super::replay::Replay;
use super::tools;
use crate::driver::api::tagged;
use crate::driver::types::{CUcontext, CUevent};
use crate::driver::{Outcome, contexts};
use crate::locks::{Lock, Rank};
use crate::work::tracker;
use relight::{Code, Inventory};
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::NO_TAG;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The driver gives a time as a `float`, which over this span is good to half a microsecond.
const LONGEST_SPAN: Duration = Duration::from_secs(8);

/// An event of our own, with its time.
#[derive(Clone, Copy)]
struct Base {
    event: CUevent,
    time: f64,
    made: Instant,
}

#[derive(Clone, Copy)]
struct Time {
    context: CUcontext,
    /// In milliseconds. Nothing, until the event is seen to have finished.
    time: Option<f64>,
    /// Whether it was recorded before a restart.
    is_former: bool,
}

#[derive(Default)]
struct Clocks {
    bases: WordMap<CUcontext, Base>,
    /// The events that have times and have been recorded.
    events: WordMap<CUevent, Time>,
}

static CLOCKS: Lock<Clocks> = Lock::new(Rank::Clocks);

fn host_time() -> f64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_secs_f64() * 1e3
}

/// # Safety
/// Both events must be alive.
unsafe fn between(start: CUevent, end: CUevent) -> Outcome<f64> {
    let mut milliseconds = 0f32;
    // SAFETY: passed on to the caller.
    unsafe { cu!(cuEventElapsedTime(&mut milliseconds, start, end)) }.map(|()| milliseconds.into())
}

impl Clocks {
    /// The context must be current.
    fn base(&mut self, context: CUcontext) -> Outcome<Base> {
        let old = self.bases.get(&context).copied();
        if let Some(recent) = old.filter(|base| base.made.elapsed() < LONGEST_SPAN) {
            return Ok(recent);
        }
        let mut event = 0usize;
        // SAFETY: the events and the stream are ours.
        let time = unsafe {
            tagged(NO_TAG, || cu!(cuEventCreate(&mut event, 0)))?;
            cu!(cuEventRecord(event, tools::stream(context)?))?;
            cu!(cuEventSynchronize(event))?;
            match old {
                Some(old) => {
                    old.time
                        + between(old.event, event)
                            .inspect(|_| _ = cu!(cuEventDestroy_v2(old.event)))?
                }
                None => host_time(),
            }
        };
        Ok(*self
            .bases
            .entry(context)
            .insert_entry(Base { event, time, made: Instant::now() })
            .get())
    }

    /// Asks the driver for the time of an event that has been recorded since the last restart.
    fn measure(&mut self, event: CUevent, context: CUcontext) -> Outcome<f64> {
        // SAFETY: an event is forgotten here before it or its context is destroyed.
        unsafe {
            contexts::within(context, || {
                contexts::beside_captures(|| {
                    let base = self.base(context)?;
                    Ok(base.time + between(base.event, event)?)
                })
            })
        }
    }
}

/// Notes that `event` has been recorded, and returns whether it has a time.
pub fn note_recorded(event: CUevent) -> bool {
    let timed = |entry: &record::Entry| {
        (entry.kind == Kind::Event { is_timed: true }).then_some(entry.context)
    };
    let context = record::lock().get(Key::Handle(event)).and_then(timed);
    context
        .map(|context| {
            CLOCKS.lock().events.insert(event, Time { context, time: None, is_former: false })
        })
        .is_some()
}

/// Must come before an event is destroyed, and when it is recorded in a capture.
pub fn forget(event: CUevent) {
    CLOCKS.lock().events.remove(&event);
}

/// Times the events that have been seen to finish.
pub fn take() {
    let mut clocks = CLOCKS.lock();
    let finished = std::mem::take(&mut tracker::lock().ledger.to_time);
    for event in finished {
        if let Some(known) = clocks.events.get(&event).copied() {
            let time = clocks.measure(event, known.context).ok();
            clocks.events.insert(event, Time { time, ..known });
        }
    }
}

/// The milliseconds between two events, unless the driver knows both and can be asked.
pub fn elapsed(start: CUevent, end: CUevent) -> Option<Outcome<f32>> {
    let mut clocks = CLOCKS.lock();
    let known = [start, end].map(|event| clocks.events.get(&event).copied());
    let mut time_of = |event, known: Option<Time>| {
        let known = known.ok_or(Code::INVALID_HANDLE)?;
        known.time.map_or_else(|| clocks.measure(event, known.context), Ok)
    };
    let is_ours = known.iter().flatten().any(|time| time.is_former);
    is_ours.then(|| Ok((time_of(end, known[1])? - time_of(start, known[0])?) as f32))
}

pub struct EventTimes;

impl Carried for EventTimes {
    fn step(&self) -> Option<&'static str> {
        None
    }

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    /// An event that nobody saw finish gets the time of the restart.
    fn note_restart(&self) {
        let (mut clocks, now) = (CLOCKS.lock(), host_time());
        clocks.bases.clear();
        for known in clocks.events.values_mut() {
            (known.time, known.is_former) = (known.time.or(Some(now)), true);
        }
    }

    fn bring_back(&self, _: &Replay) -> Outcome {
        Ok(())
    }

    fn accept_losses(&self) {}

    fn forget_context(&self, context: CUcontext) {
        let mut clocks = CLOCKS.lock();
        clocks.bases.remove(&context);
        clocks.events.retain(|_, time| time.context != context);
    }

    fn count(&self, _: &mut Inventory) {}
}
