//! Libraries and modules, with their kernels, functions and attributes.
//!
//! The driver loads a library into a context at its first use there, which may be a launch. The
//! drop-in does that itself just before, so that it sees the variables before any kernel does.

use super::kind::{Carried, Keep};
use super::record::{self, Key, Kind, Loss, Recipe};
use super::replay::{Replay, Stage};
use super::variables::groups::{self, Load};
use crate::driver::api::{self, tagged};
use crate::driver::types::{CUcontext, CUlibrary, CUmodule};
use crate::driver::{Function, Outcome, contexts, library, printing};
use crate::locks::{Lock, Rank};
use relight::Inventory;
use relight_sys::hash::{WordMap, WordSet};
use relight_sys::restart::heap::{self, Tag};
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::*};

static VERSION: AtomicU64 = AtomicU64::new(1);

/// The kernels and graphs that have been launched in this version, each with its context.
static LAUNCHED: Lock<WordSet<(usize, CUcontext)>> = Lock::new(Rank::Leaf);

/// The loads that have been recorded but never made, so that their variables are still unknown.
static PROMISED_LOADS: Lock<Vec<record::Id>> = Lock::new(Rank::Leaf);

/// What a library or a module was loaded from.
pub trait Source: Send + Sync {
    /// The image, in a form that can be loaded alone.
    fn bytes(&self) -> Option<&[u8]>;
}

/// Each lasts as long as the recipe of its entry.
static SOURCES: Lock<WordMap<record::Id, Weak<dyn Source>>> = Lock::new(Rank::Leaf);

pub fn note_source(code: record::Id, source: Weak<dyn Source>) {
    let mut sources = SOURCES.lock();
    if sources.len() == sources.capacity() {
        sources.retain(|_, source| source.strong_count() > 0);
    }
    sources.insert(code, source);
}

/// A copy of the image that has `kernel`.
pub fn image_of(kernel: usize) -> Option<Vec<u8>> {
    // While the record is locked, an unload of an image that the program keeps cannot return.
    let record = record::lock();
    let code = record.entries.get(&record.maker_of(kernel)?)?.code?;
    let source = SOURCES.lock().get(&code)?.upgrade()?;
    source.bytes().map(Into::into)
}

/// Changes whenever the handle of a kernel may have come to mean something else.
#[inline]
pub fn version() -> u64 {
    VERSION.load(Acquire)
}

pub fn outdate_kernels() {
    LAUNCHED.lock().clear();
    VERSION.fetch_add(1, Release);
}

/// The library that `handle` is or belongs to, unless it has been loaded into `context`.
fn library_to_load(handle: usize, context: CUcontext) -> Option<CUlibrary> {
    let record = record::lock();
    let code = record.entries.get(&record.entries.get(&record.maker_of(handle)?)?.code?)?;
    let library = *code.handles.first().filter(|_| code.kind == Kind::Library)?;
    let is_due = record.find(Key::Module(library, context)).is_none();
    (is_due && contexts::device_of(context).is_some()).then_some(library)
}

/// The module of `library` in the current context, which loads it there.
fn module_of(library: CUlibrary) -> Outcome<CUmodule> {
    let mut module = 0usize;
    // SAFETY: the pointer is to a live word, and the record has only libraries that are alive.
    unsafe { cu!(cuLibraryGetModule(&mut module, library)) }.map(|()| module)
}

fn note_load(library: CUlibrary, context: CUcontext, tag: Tag) -> record::Id {
    let recipe =
        Recipe::new(Function::cuLibraryGetModule, library, |_, it| module_of(it).map(drop));
    let mut record = record::lock();
    let mut entry = record.entry(recipe, Kind::Load, tag, context);
    entry.keys.push(Key::Module(library, context));
    record.add(entry)
}

/// Has the recovery load the library of `handle` into `context`, if that is still to be done. The
/// caller holds the variables' lock, as for any load.
pub fn promise_load(context: CUcontext, handle: usize) {
    if let Some(library) = library_to_load(handle, context).filter(|_| api::loads_lazily()) {
        let id = note_load(library, context, record::new_tag());
        PROMISED_LOADS.lock().push(id);
    }
}

/// Loads the library of `handle` into `context`, if that is still to be done. If it fails, so will
/// the program's own call, which says why.
pub fn load_into(context: CUcontext, handle: usize) {
    // Unless loading is lazy, the library's own load has done it.
    if library_to_load(handle, context).is_none() || !api::loads_lazily() {
        return;
    }
    let mut variables = groups::lock();
    let Some(library) = library_to_load(handle, context) else { return };
    let _ = variables.load(|| {
        let tag = record::new_tag();
        // SAFETY: the context is the caller's.
        let module = unsafe { contexts::within(context, || tagged(tag, || module_of(library))) }?;
        let tag_to_replay = record::lock().tag_for(module, tag);
        let id = note_load(library, context, tag_to_replay);
        Ok(Load {
            makers: vec![id],
            made: Some(id),
            may_be_repeat: heap::tag_of(module) != Some(tag),
        })
    });
}

/// Makes sure that the variables of `kernels` are known before `launched`, which is the one of them
/// or their graph, first runs. Returns whether this is its first launch.
pub fn prepare_launch(context: CUcontext, launched: usize, kernels: &[usize]) -> bool {
    if LAUNCHED.lock().contains(&(launched, context)) {
        return false;
    }
    kernels.iter().for_each(|&kernel| load_into(context, kernel));
    groups::lock().search();
    true
}

pub fn note_launched(context: CUcontext, launched: usize) {
    LAUNCHED.lock().insert((launched, context));
}

pub fn forget_launched(launched: usize) {
    LAUNCHED.lock().retain(|known| known.0 != launched);
}

pub struct LoadedCode;

impl Carried for LoadedCode {
    fn step(&self) -> Option<&'static str> {
        Some("code")
    }

    // The record answers for these, as for all its entries.

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn accept_losses(&self) {}

    fn count(&self, _: &mut Inventory) {}

    /// A library's load into a context is left for its next use, unless something depends on it.
    fn note_restart(&self) {
        let mut record = record::lock();
        let (loads, others): (Vec<_>, Vec<_>) =
            record.entries.iter().partition(|it| it.1.kind == Kind::Load);
        let needed: WordSet<_> =
            others.iter().map(|(_, entry)| (entry.code, entry.context)).collect();
        let is_needed =
            |it: &record::Entry| it.places_variables || needed.contains(&(it.code, it.context));
        let needless: Vec<_> = loads.iter().filter(|it| !is_needed(it.1)).map(|it| *it.0).collect();
        needless.into_iter().for_each(|id| record.strike(id));
        drop(record);
        outdate_kernels();
        library::copy().inspect(|copy| printing::listen(copy));
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        let first_promised = || PROMISED_LOADS.lock().first().copied();
        while let Some(id) = first_promised().filter(|_| replay.can_succeed()) {
            let load = || Load { makers: vec![id], ..Load::default() };
            groups::lock().load(|| replay.entry(id).map(|()| load()))?;
            PROMISED_LOADS.lock().remove(0);
        }
        replay.stage(Stage::Code)
    }

    fn forget_context(&self, _: CUcontext) {
        outdate_kernels();
    }
}
