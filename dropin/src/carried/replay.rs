//! Making the recorded calls again in a restarted driver, and checking each handle that comes back.
//!
//! Loading code takes most of the time. The calls of one library or module depend only on each
//! other and on their contexts, so each such lane can run on a thread of its own.

use super::record::{self, Fate, Id, Key, Kind, Loss, Making, Recipe};
use crate::driver::api::{self, tagged};
use crate::driver::types::Argument;
use crate::driver::{Failure, Outcome, contexts};
use crate::gate::strays;
use relight::{Class, Code};
use relight_sys::hash::WordSet;
use relight_sys::lock;
use relight_sys::restart::heap::{self, Tag};
use relight_sys::signals;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// The driver unpacks a library and then waits for any context that is being made. So only with a
/// thread for each library is all of the unpacking done during that wait.
const MOST_THREADS_BESIDE_CONTEXTS: usize = 128;
/// In the later stages, more gain nothing.
const MOST_THREADS: usize = 4;

/// A handle that came back at another address.
pub struct Moved {
    pub wanted: usize,
    pub made: usize,
    pub call: &'static str,
}

/// When an entry is replayed.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The contexts with all else that is not code, and what libraries can do without a context.
    Contexts,
    /// One at a time, as the variables need them.
    Variables,
    Code,
    /// Their memory would take the addresses of variables, if they came sooner.
    Arrays,
}

/// What a replay needs of an entry.
struct Step {
    stage: Stage,
    lane: Option<Id>,
    recipe: Recipe,
    kind: Kind,
    tag: Tag,
    context: usize,
    handles: Vec<usize>,
    owners: Vec<Id>,
}

/// What a replay has come to. Its locks are held only to read or to add one thing.
#[derive(Default)]
pub struct Findings {
    /// If there are any, the driver must be restarted again.
    pub moved: Vec<Moved>,
    /// What has turned out not to be carried.
    pub lost: Vec<Loss>,
    /// The names of those among it that are variables, as far as they are known.
    pub variables_reset: Vec<String>,
    done: WordSet<Id>,
    /// Entries that the driver would not make again.
    rejected: WordSet<Id>,
}

pub struct Replay {
    /// Whether an object that does not come back is lost, where it would otherwise fail the replay.
    pub may_lose: bool,
    may_overlap: bool,
    steps: BTreeMap<Id, Step>,
    findings: Mutex<Findings>,
}

impl Replay {
    pub fn new(may_lose: bool, may_overlap: bool) -> Replay {
        let mut steps = BTreeMap::<Id, Step>::new();
        for (&id, entry) in &record::lock().entries {
            let Some(recipe) = entry.recipe().cloned() else { continue };
            let is_early = |id| steps.get(id).is_none_or(|owner| owner.stage == Stage::Contexts);
            let is_array = |id| steps.get(id).is_some_and(|owner| owner.stage == Stage::Arrays);
            let stage = match entry.kind {
                Kind::Array => Stage::Arrays,
                _ if entry.owners.iter().any(is_array) => Stage::Arrays,
                _ if entry.places_variables => Stage::Variables,
                _ if entry.code.is_none() => Stage::Contexts,
                Kind::Library | Kind::Kernel if entry.owners.iter().all(is_early) => {
                    Stage::Contexts
                }
                _ => Stage::Code,
            };
            let (handles, owners) = (entry.handles.clone(), entry.owners.clone());
            let (lane, kind, tag, context) = (entry.code, entry.kind, entry.tag, entry.context);
            steps.insert(id, Step { stage, lane, recipe, kind, tag, context, handles, owners });
        }
        Replay { may_lose, may_overlap, steps, findings: Mutex::default() }
    }

    pub fn note<T>(&self, note: impl FnOnce(&mut Findings) -> T) -> T {
        note(&mut lock(&self.findings))
    }

    /// Whether every handle so far has come back at its address.
    pub fn is_right(&self) -> bool {
        self.note(|findings| findings.moved.is_empty())
    }

    /// Whether nothing so far calls for another restart, or for a refusal.
    pub fn can_succeed(&self) -> bool {
        self.is_right() && (self.may_lose || self.note(|findings| findings.lost.is_empty()))
    }

    /// Whether the object of an entry whose stage is over is back.
    pub fn has_brought_back(&self, handle: usize) -> bool {
        let id = record::lock().find(Key::Handle(handle)).filter(|id| self.steps.contains_key(id));
        self.is_right() && id.is_some_and(|id| self.note(|it| !it.rejected.contains(&id)))
    }

    /// Compares each handle that the program holds with the one that came back for it.
    pub fn compare(&self, pairs: impl IntoIterator<Item = (usize, usize)>, call: &'static str) {
        let different = pairs.into_iter().filter(|(wanted, made)| wanted != made);
        self.note(|it| {
            it.moved.extend(different.map(|(wanted, made)| Moved { wanted, made, call }))
        });
    }

    pub fn finish(self) -> Findings {
        let findings = self.note(std::mem::take);
        let mut record = record::lock();
        for id in &findings.rejected {
            let what = "something that the driver would not make again";
            let loss = Loss { what, call: self.steps[id].recipe.function.name() };
            record
                .entries
                .entry(*id)
                .and_modify(|it| it.making = Making::NotCarried(loss, Fate::Lost));
        }
        findings
    }

    /// Replays what is left of a stage.
    pub fn stage(&self, stage: Stage) -> Outcome {
        // Unless loading is lazy, a new context loads every library, so the order of the two matters.
        let threads = match stage {
            _ if !self.may_overlap || !api::loads_lazily() => 1,
            Stage::Contexts => MOST_THREADS_BESIDE_CONTEXTS,
            Stage::Code => MOST_THREADS,
            Stage::Variables | Stage::Arrays => 1,
        };
        let mut lanes = BTreeMap::<_, Vec<Id>>::new();
        for (&id, step) in self.steps.iter().filter(|(_, step)| step.stage == stage) {
            lanes.entry(step.lane.filter(|_| threads > 1)).or_default().push(id);
        }
        let (waiting, first_failure) = (Mutex::new(lanes.values()), Mutex::new(Ok(())));
        let next = || lock(&first_failure).is_ok().then(|| lock(&waiting).next())?;
        let work = || {
            strays::admit();
            for lane in std::iter::from_fn(next) {
                let outcome = lane.iter().try_for_each(|&id| self.entry(id));
                let mut first = lock(&first_failure);
                *first = first.and(outcome);
            }
        };
        // This thread does what a helper that cannot be started would have done.
        std::thread::scope(|scope| {
            let start = |_| {
                let _blocked = signals::block_all();
                std::thread::Builder::new()
                    .name("relight-replay".into())
                    .spawn_scoped(scope, work)
                    .ok()
            };
            let helpers: Vec<_> = (1..threads.min(lanes.len())).filter_map(start).collect();
            work();
            // Only a join waits for a thread's destructors, which run in the driver.
            helpers.into_iter().for_each(|helper| _ = helper.join());
        });
        *lock(&first_failure)
    }

    /// The handle that stands for `handle` in this replay.
    fn present(&self, handle: usize) -> usize {
        self.note(|it| it.moved.iter().find(|it| it.wanted == handle).map_or(handle, |it| it.made))
    }

    /// Replays one entry, unless that has been done.
    pub fn entry(&self, id: Id) -> Outcome {
        let Some(step) = self.steps.get(&id).filter(|_| self.note(|it| it.done.insert(id))) else {
            return Ok(());
        };
        if self.note(|it| step.owners.iter().any(|owner| it.rejected.contains(owner))) {
            self.note(|it| it.rejected.insert(id));
            return Ok(());
        }
        let (function, mut made) = (step.recipe.function, vec![0usize; step.handles.len()]);
        // SAFETY: the entry's context has been replayed.
        match unsafe { contexts::within(self.present(step.context), || self.call(step, &mut made)) }
        {
            Ok(()) => self.compare(step.handles.iter().copied().zip(made), function.name()),
            Err(Failure { code, .. })
                if self.may_lose
                    && code.class() == Class::CallerMistake
                    && !function.opens_device() =>
            {
                self.note(|it| it.rejected.insert(id));
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    /// `made` receives the entry's handles.
    fn call(&self, step: &Step, made: &mut [usize]) -> Outcome {
        let parent = self.present(step.recipe.parent);
        // A handle from an export table is back only if its library's replay made it again.
        if heap::is_aside(parent) {
            return step.recipe.function.check(Code::INVALID_HANDLE);
        }
        tagged(step.tag, || (step.recipe.remake)(made.pass(), parent))?;
        match step.kind {
            // SAFETY: the pointer is to a live word.
            Kind::Context => unsafe { cu!(cuCtxPopCurrent_v2(&mut 0usize)) },
            _ => Ok(()),
        }
    }
}
