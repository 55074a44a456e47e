//! Locks with ranks. A thread takes only a lock of a later rank than any that it holds, so no two
//! threads can wait for each other. Debug builds check that.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// In the order in which they are taken.
#[derive(Clone, Copy, Debug)]
pub enum Rank {
    /// The right to kill or to recover.
    Control,
    /// Keeps contexts from being made or destroyed.
    Contexts,
    Reset,
    /// Keeps streams from being destroyed or captured.
    Streams,
    Variables,
    Copies,
    Clocks,
    Tools,
    Suspects,
    Graphs,
    Arrays,
    Record,
    Memory,
    Ledger,
    Watchdog,
    /// For a lock under which no other is taken.
    Leaf,
}

thread_local!(static HELD: Cell<u32> = const { Cell::new(0) });

/// A lock that is held.
pub struct Held<G> {
    guard: G,
    rank: Rank,
}

pub type Guard<T> = Held<MutexGuard<'static, T>>;

impl<G> Held<G> {
    #[inline]
    fn take(rank: Rank, lock: impl FnOnce() -> Result<G, PoisonError<G>>) -> Held<G> {
        if cfg!(debug_assertions) {
            let held = HELD.replace(HELD.get() | 1 << rank as u32);
            assert!(held >> rank as u32 == 0, "{rank:?} is taken under the ranks {held:#b}");
        }
        Held { guard: lock().unwrap_or_else(PoisonError::into_inner), rank }
    }
}

impl<G> Drop for Held<G> {
    #[inline]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD.set(HELD.get() & !(1 << self.rank as u32));
        }
    }
}

impl<G: Deref> Deref for Held<G> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Held<G> {
    #[inline]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

/// A value for one thread at a time, which begins as its default.
pub struct Lock<T>(Rank, LazyLock<Mutex<T>>);

impl<T: Default> Lock<T> {
    pub const fn new(rank: Rank) -> Lock<T> {
        Lock(rank, LazyLock::new(Mutex::default))
    }

    #[inline]
    pub fn lock(&'static self) -> Guard<T> {
        Held::take(self.0, || self.1.lock())
    }
}

/// A value for many readers, or for one writer.
pub struct SharedLock<T>(Rank, RwLock<T>);

impl<T> SharedLock<T> {
    pub const fn new(rank: Rank, value: T) -> SharedLock<T> {
        SharedLock(rank, RwLock::new(value))
    }

    pub fn read(&self) -> Held<RwLockReadGuard<'_, T>> {
        Held::take(self.0, || self.1.read())
    }

    pub fn write(&self) -> Held<RwLockWriteGuard<'_, T>> {
        Held::take(self.0, || self.1.write())
    }
}
