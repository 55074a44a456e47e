//! The timeline: what each stream has queued, what has finished and what was stopped. Every way of
//! seeing work finish goes through it.
//!
//! Each file uses only those above it in this list.
//! - `stops` keeps the spans of work that a stop flag may have cut short, and who has been told.
//! - `progress` counts one stream's operations, and holds its stop flag.
//! - `busy` lists the streams that may have work left.
//! - `deferred` holds things until some work has finished.
//! - `suspects` remembers the latest launches by name.
//! - `capture` says whether the streams of a capture may still record.
//! - `queue` is a stream as the timeline knows it.
//! - `uses` says which work uses a buffer.
//! - `evidence` keeps whose work was unfinished at a fault or a missed deadline.
//! - `stagger` keeps the brief kernels of different jobs apart, which makes that evidence exact.
//! - `state` has the timeline itself, and looks at streams without waiting.
//! - `wait` waits, and stops what is overdue.
//! - `submit` queues work.
//!
//! The first three call no driver, so that the schedule tests can compile them against shuttle.

mod busy;
mod capture;
mod deferred;
mod evidence;
mod progress;
#[allow(unsafe_code)]
mod queue;
mod stagger;
#[allow(unsafe_code)]
mod state;
mod stops;
#[allow(unsafe_code)]
mod submit;
#[allow(unsafe_code)]
mod suspects;
mod uses;
#[allow(unsafe_code)]
mod wait;

pub(crate) use deferred::Deferred;
pub(crate) use evidence::Involvement;
pub(crate) use progress::Span;
pub(crate) use queue::{Flag, Marker, Queue, StreamKind, StreamOwner};
pub(crate) use state::Timeline;
pub(crate) use stops::Observer;
pub(crate) use suspects::Name;
pub(crate) use uses::{Use, Uses};

pub(crate) type Capture = capture::Capture<Queue>;
