//! A worker process, from the inside.

use super::channel::{Channel, Frame, Trouble};
use super::child::{BEFORE_LEAVING, leave};
use super::message::{Greeting, Reply, Request};
use crate::error::{catch_set_up, panic_message};
use crate::report::Journal;
use crate::resource::durable::{Backing, Store};
use crate::{Context, Deadline, DurableBuffer, DurableHost, Error, Isolation, Result};
use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

type SetUp<'a, S> = Box<dyn FnOnce(&Start) -> Result<S> + 'a>;

/// Decodes the arguments, runs the job, and stages its result.
type Handler<'a, S> = Box<dyn FnMut(&Context, &S, Frame, &mut Channel) -> Result<()> + 'a>;

/// The jobs that a program offers when it is started as a worker, and the set-up that they need.
///
/// The worker's context is the device's primary one, and is current on the thread that runs
/// set-up and jobs, so the runtime API and its libraries can be used there directly.
#[must_use = "nothing is served until `serve_if_worker`"]
pub struct Service<'a, S> {
    name: &'a str,
    set_up: Option<SetUp<'a, S>>,
    jobs: HashMap<&'a str, Handler<'a, S>>,
    #[cfg(feature = "sim")]
    prepare: Box<dyn Fn(&relight_sim::Sim) + 'a>,
}

/// What a worker's set-up starts from.
pub struct Start {
    context: Context,
    shared: HashMap<String, Arc<Store>>,
}

crate::resource::debug_as!(Service<'a, S>, name);
crate::resource::debug_as!(Start, context);

impl Start {
    /// The worker's context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The host memory that the parent shared under `name`.
    ///
    /// # Errors
    /// If there is none, or it does not hold a whole number of `T`.
    pub fn host<T: Pod>(&self, name: &str) -> Result<DurableHost<T>> {
        match self.find::<T>(name)? {
            store if matches!(store.backing, Backing::Host) => DurableHost::of(store),
            _ => Error::invalid(format!("{name:?} is device memory; ask for it as a buffer")),
        }
    }

    /// The device memory that the parent shared under `name`, with the parent's address.
    ///
    /// # Errors
    /// If there is none, or it does not hold a whole number of `T`.
    pub fn buffer<T: Pod>(&self, name: &str) -> Result<DurableBuffer<T>> {
        let store = self.find::<T>(name)?;
        match store.backing {
            Backing::Device { address, .. } => Ok(DurableBuffer::of(store, address)),
            Backing::Host => Error::invalid(format!("{name:?} is host memory; ask for it as such")),
        }
    }

    fn find<T>(&self, name: &str) -> Result<Arc<Store>> {
        match self.shared.get(name) {
            Some(store) if store.bytes.is_multiple_of(size_of::<T>()) => Ok(store.clone()),
            Some(_) => Error::invalid(format!("{name:?} is of another type; ask for the parent's")),
            None => {
                Error::invalid(format!("nothing is shared as {name:?}; share it in the parent"))
            }
        }
    }
}

impl<'a, S> Service<'a, S> {
    /// A service called `name`, whose state `set_up` builds once in each worker.
    pub fn new(name: &'a str, set_up: impl FnOnce(&Start) -> Result<S> + 'a) -> Self {
        Service {
            name,
            set_up: Some(Box::new(set_up)),
            jobs: HashMap::new(),
            #[cfg(feature = "sim")]
            prepare: Box::new(|_| {}),
        }
    }

    /// Offers a job. When it returns, the worker waits for the whole context, so that a fault in
    /// another library's kernel is this job's too.
    pub fn job<A: DeserializeOwned, R: Serialize>(
        mut self,
        name: &'a str,
        mut work: impl FnMut(&Context, &S, A) -> Result<R> + 'a,
    ) -> Self {
        let handler =
            move |context: &Context, state: &S, mut frame: Frame, channel: &mut Channel| {
                let arguments = frame.next().or_else(|why| {
                    Error::invalid(format!(
                        "the arguments of {name:?} are of another type ({why}); pass that"
                    ))
                })?;
                channel.stage(&Reply::Done, &work(context, state, arguments)?).or_else(|why| {
                    Error::invalid(format!(
                        "the result of {name:?} {why}; pass large data in durable memory"
                    ))
                })
            };
        self.jobs.insert(name, Box::new(handler));
        self
    }

    /// Prepares each worker's simulator, if the parent's driver is one: with twins, say.
    #[cfg(feature = "sim")]
    pub fn on_simulator(self, prepare: impl Fn(&relight_sim::Sim) + 'a) -> Self {
        Service { prepare: Box::new(prepare), ..self }
    }

    /// If this process was started as a worker for this service, serves until the parent ends
    /// it, and never returns. Otherwise it returns at once.
    pub fn serve_if_worker(mut self) {
        if let Some(mut channel) = Channel::to_parent(self.name) {
            let _ = self.serve(&mut channel);
            leave();
        }
    }

    fn serve(&mut self, channel: &mut Channel) -> Result<(), Trouble> {
        let greeting: Greeting = channel.await_frame()?.next().map_err(Trouble::Broken)?;
        let (reply, started) = self.start(&greeting, channel);
        channel.most_bytes = greeting.most_message_bytes.max(1);
        channel.stage(&reply, &()).map_err(Trouble::Broken)?;
        channel.flush_all()?;
        let (context, state) = started.ok_or(Trouble::Closed)?;
        loop {
            let mut frame = channel.await_frame()?;
            let request = frame.next().map_err(Trouble::Broken)?;
            if let Some(reply) = self.answer(request, frame, &context, &state, channel) {
                channel.stage(&reply, &()).map_err(Trouble::Broken)?;
            }
            let _ = std::io::stdout().flush();
            channel.flush_all()?;
        }
    }

    fn start(&mut self, greeting: &Greeting, channel: &Channel) -> (Reply, Option<(Context, S)>) {
        let journal = Journal::default();
        let context = match self.open(greeting, &journal) {
            Ok(context) => context,
            Err(Error::Unrecovered(report)) => {
                return (Reply::NoContext { verdict: report.verdict, steps: report.steps }, None);
            }
            Err(error) => return (failed(&error), None),
        };
        let set_up = self.set_up.take();
        let state = journal.step("set-up", || {
            let mut start = Start { context: context.clone(), shared: HashMap::new() };
            for memory in &greeting.shared {
                let Some(descriptor) = channel.await_descriptor() else {
                    return Error::invalid(
                        "shared memory did not arrive; raise the limit on open files",
                    );
                };
                let store =
                    Store::new(descriptor, memory.bytes, memory.backing.clone(), memory.may_write);
                start.shared.insert(memory.name.clone(), store);
            }
            let set_up = set_up.ok_or(Error::Stale { fault: None })?;
            let state = catch_set_up(|| set_up(&start))?;
            finish(&context).map(|()| state)
        });
        match state {
            Ok(state) => {
                let (device, version) = (Box::new(context.device()), context.driver_version());
                let reply = Reply::Started {
                    device,
                    version: (version.major, version.minor),
                    steps: journal.steps(),
                };
                (reply, Some((context, state)))
            }
            Err(error) => (failed(&error), None),
        }
    }

    fn open(&self, greeting: &Greeting, journal: &Journal) -> Result<Context> {
        if greeting.relight_version != env!("CARGO_PKG_VERSION") {
            return Error::invalid(
                "the worker has another version of relight; build both together",
            );
        }
        let driver = greeting.driver.load(
            #[cfg(feature = "sim")]
            &*self.prepare,
        )?;
        let mut recipe =
            Context::builder(&driver).primary().sync_launches(greeting.sync_launches).0;
        recipe.device = greeting.device.clone();
        let made = if greeting.is_successor {
            recipe.make_patiently(journal)
        } else {
            recipe.make(journal)
        };
        let context = Context::of(made.map_err(|error| {
            let verdict = driver.diagnose(&error, Isolation::Shared);
            Error::never_made(verdict, journal.steps(), Default::default())
        })?);
        // SAFETY: the context lives as long as the process. This is outside the gate, which would
        // put the thread's former context back.
        unsafe { driver.source().api().cuCtxSetCurrent(context.as_raw()?) }
            .map_err(Error::unjudged)?;
        if !context.device().allows_kills(greeting.kill_under_mps) {
            let (domain, driver) = (context.current()?.domain.clone(), driver.clone());
            let wait = move || {
                // Nothing more is launched through relight, and nothing is torn down.
                domain.close();
                let api = driver.source().api();
                // SAFETY: a primary context keeps its address, and the driver checks its state.
                let _ = unsafe {
                    api.cuCtxSetCurrent(domain.context.0).and_then(|()| api.cuCtxSynchronize())
                };
            };
            let _ = BEFORE_LEAVING.set(Box::new(wait));
        }
        Ok(context)
    }

    /// Returns `None` if a job has staged its own reply.
    fn answer(
        &mut self,
        request: Request,
        frame: Frame,
        context: &Context,
        state: &S,
        channel: &mut Channel,
    ) -> Option<Reply> {
        let generation = context.current();
        let outcome = match request {
            Request::Prove => Ok(prove(context).map(|()| Some(Reply::Done))),
            Request::Settle => Ok(finish(context).map(|()| Some(Reply::Done))),
            Request::Run { job, limit, grace } => {
                let Some(handler) = self.jobs.get_mut(&*job) else {
                    let mut offered: Vec<_> = self.jobs.keys().collect();
                    offered.sort();
                    let message = format!("there is no job {job:?}; choose from {offered:?}");
                    return Some(Reply::Failed { message, code: None });
                };
                limit.map_or(Deadline::never(), Deadline::after).grace(grace).scope(|| {
                    match catch_unwind(AssertUnwindSafe(|| handler(context, state, frame, channel)))
                    {
                        Ok(Err(error @ Error::Timeout { .. })) => Ok(Err(error)),
                        Ok(returned) => Ok(finish(context).and(returned).map(|()| None)),
                        Err(panic) => {
                            finish(context).map_or_else(|error| Ok(Err(error)), |()| Err(panic))
                        }
                    }
                })
            }
        };
        // The generation is asked, since a job may have recovered the context by itself.
        let domain = generation.as_ref().ok().map(|generation| &generation.domain);
        match (domain.and_then(|domain| domain.fault()), outcome) {
            (Some(fault), _) => Some(Reply::Lost { fault, ledger: context.inventory() }),
            _ if !domain.is_some_and(|domain| domain.is_open()) => Some(Reply::Closed),
            (None, Ok(Ok(reply))) => reply,
            (None, Ok(Err(Error::Timeout { work, .. }))) => Some(Reply::Overdue(work)),
            (None, Ok(Err(error))) => Some(failed(&error)),
            (None, Err(panic)) => Some(Reply::Panicked(shorten(&panic_message(&*panic)))),
        }
    }
}

/// Runs the canary on this thread. The parent keeps the time, and a helper thread would add its own
/// start to every failover.
#[track_caller]
fn prove(context: &Context) -> Result<()> {
    context.current()?.run_canary(std::panic::Location::caller()).map(drop)
}

/// Waits for relight's own work, under the deadline, and then for other libraries', which only
/// the parent can interrupt.
#[track_caller]
fn finish(context: &Context) -> Result<()> {
    let generation = context.current()?;
    generation.timeline.wait_for_all()?;
    // SAFETY: it takes no arguments.
    generation.domain.call(|api| unsafe { api.cuCtxSynchronize() })
}

fn failed(error: &Error) -> Reply {
    Reply::Failed { message: shorten(&error.to_string()), code: error.code() }
}

fn shorten(text: &str) -> String {
    text.chars().take(1 << 15).collect()
}
