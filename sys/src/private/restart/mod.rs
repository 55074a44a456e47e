//! Restart in place: a private copy that starts afresh at the same address, so that every function
//! pointer and export table that a host has cached stays good.
//!
//! - `imports` reads what a library imports.
//! - `initial` keeps the copy's writable pages as they were before its constructors.
//! - `heap` names the copy's blocks, and hands them out again at their old addresses.
//! - `addresses` gives it back the device addresses that matter.
//! - `debugger` gives each start its own copy of the library that writes core dumps.
//! - `hooks` has the imports that differ from those of an ordinary private copy.
//!
//! A process has one such copy at most, which is never unloaded.

pub mod addresses;
pub mod debugger;
pub mod heap;
mod hooks;
mod imports;
mod initial;

use super::LoadedCopy;
use super::holdings::Holdings;
use super::layout::Mapped;
pub use super::symbols::system_dlsym;
use crate::{Api, CopyError, PrivateCopy, Retirement, Source, lock};
use initial::{InitialState, Plan};
use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The copy that can be restarted.
pub struct Restartable {
    copy: LoadedCopy,
    path: PathBuf,
    initial: InitialState,
    /// The current record, then the one before it, which a hook in flight may still be reading.
    holdings: Mutex<[Arc<Holdings>; 2]>,
}

impl Restartable {
    /// Loads the library at `path`. It does not call `cuInit`.
    ///
    /// # Errors
    /// If the library cannot be a private copy or cannot be restarted, or one is loaded already.
    ///
    /// # Safety
    /// Loading runs the library's code, and its `cu` functions must be the driver's.
    pub unsafe fn load(path: &Path) -> Result<&'static Restartable, CopyError> {
        static IS_LOADED: Mutex<bool> = Mutex::new(false);
        let mut is_loaded = lock(&IS_LOADED);
        if *is_loaded {
            return Err(CopyError::Failed("the process has a restartable copy already".into()));
        }
        let name = path.display();
        let file = Mapped::open(path)
            .map_err(|error| CopyError::Failed(format!("{name} cannot be read: {error}")))?;
        let plan = Plan::read(&file.bytes)
            .map_err(|reason| CopyError::Unsupported(format!("{name} {reason}")))?;
        heap::guard_forks();
        let initial = RefCell::new(InitialState::default());
        // SAFETY: the copy is of the file that the plan was read from, and has not yet run.
        let copy = LoadedCopy::load_with(path, system_dlsym(), &|placed| unsafe {
            initial.replace(plan.prepare(&placed, path));
        })?;
        *is_loaded = true;
        let holdings = Mutex::new([copy.holdings.clone(), copy.holdings.clone()]);
        let (path, initial) = (path.to_owned(), initial.into_inner());
        Ok(Box::leak(Box::new(Restartable { copy, path, initial, holdings })))
    }

    fn holdings(&self) -> Arc<Holdings> {
        lock(&self.holdings)[0].clone()
    }

    /// As [`PrivateCopy::disown`].
    pub fn disown(&self, descriptor: i32) {
        self.holdings().descriptors.forget(descriptor);
    }

    /// As [`PrivateCopy::has_had_device`], since its latest restart.
    pub fn has_had_device(&self) -> bool {
        self.holdings().descriptors.has_had_device()
    }

    /// As [`PrivateCopy::cut_off`].
    pub fn cut_off(&self) -> bool {
        self.holdings().cut_off()
    }

    /// The addresses that the copy has reserved, among which are the device's.
    pub fn reservations(&self) -> Vec<Range<usize>> {
        self.holdings().mappings.plain()
    }

    /// Where its code and its data are.
    pub fn image(&self) -> Range<usize> {
        self.initial.image.clone()
    }

    /// The pages of its data, each with the protection that it ordinarily has. Those that the
    /// loader needs for any look-up are left out.
    pub fn data_pages(&self) -> &[(Range<usize>, i32)] {
        &self.initial.data
    }

    /// Has `hold_back` called whenever a thread that the copy did not start first asks for its
    /// thread-local data after a restart.
    pub fn at_first_visits(&self, hold_back: fn()) {
        let _ = hooks::AT_THREAD_LOCALS.set(hold_back);
    }

    /// Cuts the copy off, gives back what it holds but for the heap blocks in `kept`, and puts
    /// it in the state in which it was loaded. The `withheld` addresses of the old state stay
    /// free until they are [offered](addresses::offer).
    ///
    /// # Errors
    /// If that would not be safe. The copy then stays cut off, and a later attempt may work.
    ///
    /// # Safety
    /// No thread may be inside the copy, or enter it before this returns.
    pub unsafe fn restart(
        &self,
        kept: heap::Kept,
        withheld: &[Range<usize>],
    ) -> Result<Retirement, CopyError> {
        let old = self.holdings();
        let is_cut = old.cut_off();
        let obstacle = old.reason_to_stay().or((!is_cut).then_some("it still holds the device"));
        if let Some(reason) = obstacle {
            return Err(CopyError::Failed(format!("the old one has to stay, because {reason}")));
        }
        debugger::note_restart();
        *lock(&self.holdings) = [old.replace()?, old.clone()];
        // The new state comes before the old is given back. That keeps the time short in which a
        // thread that broke the rule above would find neither.
        let outdated = heap::set_aside(kept);
        // SAFETY: its own threads have ended, and the caller vouches for all others.
        unsafe { self.initial.restore() };
        let mut report = Retirement { heap_blocks: outdated.len(), ..Retirement::default() };
        addresses::withhold(&old.mappings, withheld);
        old.give_back(&mut report);
        // SAFETY: only the state that has just been overwritten pointed to these blocks.
        outdated.into_iter().for_each(|block| unsafe { libc::free(block as _) });
        Ok(report)
    }
}

impl Source for &'static Restartable {
    fn api(&self) -> &Api {
        self.copy.api()
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn private_copy(&self) -> Result<Box<dyn PrivateCopy>, CopyError> {
        Ok(Box::new(LoadedCopy::load(&self.path)?))
    }
}

/// Runs `work` on one of the copy's own threads, such as a callback, without being cancelled.
pub fn uncancellable<T>(work: impl FnOnce() -> T) -> T {
    super::hooks::shielded(work)
}
