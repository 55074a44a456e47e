//! A context's life. Each file uses only those above it in this list.
//!
//! - `settings` has the limits and the cache preference, and `recipe` all of the options.
//! - `brief_lock` is a lock that costs one atomic operation.
//! - `object` has the kinds of thing that a context owns, and `ledger` is the record of them.
//! - `canary` is the known-answer kernel.
//! - `staging` is pinned memory for small copies, and `turns` leaves gaps between large ones.
//! - `generation` is one life of a context: a domain, its timeline and its ledger.
//! - `handle` makes objects and drops them, and `reclaim` releases what was dropped under work.
//! - `pinned` registers host memory.
//! - `teardown` ends a generation, and `create` makes one.
//! - `shared` is the context that users hold, and `builder` makes that.
//! - `configure` changes its settings.

#[allow(unsafe_code)]
mod brief_lock;
#[allow(unsafe_code)]
mod builder;
#[allow(unsafe_code)]
mod canary;
#[allow(unsafe_code)]
mod configure;
#[allow(unsafe_code)]
mod create;
mod generation;
#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod ledger;
#[allow(unsafe_code)]
mod object;
#[allow(unsafe_code)]
mod pinned;
mod recipe;
#[allow(unsafe_code)]
mod reclaim;
#[allow(unsafe_code)]
mod settings;
#[allow(unsafe_code)]
mod shared;
#[allow(unsafe_code)]
mod staging;
#[allow(unsafe_code)]
mod teardown;
mod turns;

pub use builder::ContextBuilder;
pub(crate) use create::Owner;
pub(crate) use generation::Generation;
pub(crate) use handle::Handle;
#[cfg(target_os = "linux")]
pub(crate) use object::{DropGuard, Mapping};
pub(crate) use object::{Object, Space};
pub(crate) use pinned::Pinned;
pub use recipe::{Isolation, Monitor};
pub(crate) use recipe::{Ownership, Recipe};
pub use settings::{CachePreference, Limit};
pub use shared::Context;
pub(crate) use staging::Slot;
