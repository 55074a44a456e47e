//! The heap of the restartable copy.
//!
//! A driver's handle is the address of a heap block. So that it can have the same address after a
//! restart, each block has a name, which says how it was asked for. Blocks are set aside at a
//! restart, and each is handed out again when a request comes that has its name.

use super::super::{keeping_errno, page_size};
use crate::hash::{WordMap, WordSet};
use crate::lock;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, Once};

/// Identifies one call into the driver. A replay of that call has the same tag.
pub type Tag = u64;

/// For the driver's own threads, and for calls that are never replayed.
pub const NO_TAG: Tag = 0;

/// For calls that make a handle which the driver cuts from a larger block. Such a block has no name
/// that a replay could repeat, so it goes to any of these calls that asks for its size.
pub const POOLED: Tag = Tag::MAX - 1;

/// The room that a promised handle has, which is several times what drivers have been seen to need.
const PROMISED_BYTES: usize = 32 << 10;

/// A block of this size that is freed during a replay gives its pages back at once.
const LARGE_BYTES: usize = 256 << 10;

/// How a block was asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    tag: Tag,
    /// The address in the driver that asked.
    site: usize,
    size: usize,
    /// How many blocks of this size that site had asked for before, within the call.
    count: usize,
}

/// The requests of a thread's current call.
#[derive(Default)]
struct Requests {
    tag: Tag,
    counts: WordMap<(usize, usize), usize>,
}

#[derive(Default)]
struct Heap {
    in_use: WordMap<usize, Name>,
    /// Ours, but not in use by the driver.
    aside: WordMap<usize, Name>,
    /// The blocks among those that can be asked for.
    offered: WordMap<Name, usize>,
    /// The blocks that hold pooled handles, with their sizes.
    pool: Vec<(usize, usize)>,
    /// Between a restart and the end of its replay, the blocks that must not be freed.
    handles: WordSet<usize>,
    /// Names that blocks take at the next restart.
    corrections: WordMap<usize, Name>,
    requests: WordMap<libc::pthread_t, Requests>,
}

static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(Mutex::default);

thread_local! {
    static TAG: Cell<Tag> = const { Cell::new(NO_TAG) };
    static HELD_FOR_FORK: Cell<*mut MutexGuard<'static, Heap>> = const { Cell::new(std::ptr::null_mut()) };
}

/// What a restart keeps.
#[derive(Default)]
pub struct Kept {
    /// The calls that will be replayed. Every block of theirs is kept, since a library may hold
    /// handles that it got through the driver's export tables.
    pub tags: WordSet<Tag>,
    /// The handles that the program is known to hold.
    pub handles: WordSet<usize>,
    /// More of those, which may lie anywhere within their blocks. See [`POOLED`].
    pub pooled: BTreeSet<usize>,
}

/// Says which call this thread is making, and returns which it was.
#[inline]
pub fn set_tag(tag: Tag) -> Tag {
    TAG.replace(tag)
}

/// The call that allocated the block at `address`, if the driver has such a block.
pub fn tag_of(address: usize) -> Option<Tag> {
    lock(&HEAP).in_use.get(&address).map(|name| name.tag)
}

/// The name of the block at `address`, if the driver has such a block.
pub fn name_of(address: usize) -> Option<Name> {
    lock(&HEAP).in_use.get(&address).copied()
}

/// The address of a handle that the driver cannot make now, and that the call `tag` will get in a
/// replay. Without the name of a handle `like` it, that takes a [correction](correct).
pub fn promise(tag: Tag, like: Option<Name>) -> Option<usize> {
    let unknown = Name { tag, site: 0, size: 0, count: 0 };
    let name = Name { tag, ..like.filter(|it| it.size <= PROMISED_BYTES).unwrap_or(unknown) };
    // SAFETY: `calloc` has no preconditions.
    let block = Some(unsafe { libc::calloc(1, PROMISED_BYTES) } as usize).filter(|&it| it != 0)?;
    lock(&HEAP).aside.insert(block, name);
    Some(block)
}

/// How many blocks with pooled handles have yet to be handed out again.
pub fn pooled_blocks() -> usize {
    let heap = lock(&HEAP);
    heap.pool.iter().filter(|(block, _)| heap.aside.contains_key(block)).count()
}

/// Has the next [`POOLED`] requests for their size get these kept handles, in this order.
pub fn add_to_pool(handles: &[usize]) {
    let Heap { pool, aside, .. } = &mut *lock(&HEAP);
    pool.extend(handles.iter().rev().filter_map(|&it| Some((it, aside.get(&it)?.size))));
}

/// Whether the block at `address` was kept through a restart, and the driver does not have it.
pub fn is_aside(address: usize) -> bool {
    lock(&HEAP).aside.contains_key(&address)
}

/// Treats the block at `address` as the first of its kind that the call `tag` asked for. This is
/// for a handle that will be made again by another function than the one that first made it.
pub fn rename(address: usize, tag: Tag) {
    lock(&HEAP).in_use.entry(address).and_modify(|name| *name = Name { tag, count: 0, ..*name });
}

/// Notes that a replay made the block `made` where `wanted` should have come back. From the next
/// restart on, that request gets `wanted`. Returns false if that is too small.
pub fn correct(wanted: usize, made: usize) -> bool {
    let mut heap = lock(&HEAP);
    let is_ours = heap.in_use.contains_key(&wanted) || heap.aside.contains_key(&wanted);
    // SAFETY: the block is the C library's.
    let room = is_ours.then(|| unsafe { libc::malloc_usable_size(wanted as _) });
    match (room, heap.in_use.get(&made).copied()) {
        (Some(room), Some(new)) if room >= new.size && new.tag != NO_TAG => {
            heap.corrections.insert(wanted, new);
            true
        }
        _ => false,
    }
}

/// Ends a replay that worked. Blocks that nobody asked for keep their addresses out of use until the
/// next restart, and as much of each as could be a handle is zeroed.
pub fn finish_replay() {
    let heap = &mut *lock(&HEAP);
    (heap.offered, heap.pool, heap.handles) = Default::default();
    for (&block, name) in &mut heap.aside {
        name.tag = NO_TAG;
        // SAFETY: the block is ours, and has this size.
        unsafe { (block as *mut u8).write_bytes(0, name.size.min(PROMISED_BYTES)) };
    }
}

/// Sets aside what is kept, and returns the other blocks for the caller to free.
pub(super) fn set_aside(mut kept: Kept) -> Vec<usize> {
    let mut heap = lock(&HEAP);
    let Heap { in_use: mut blocks, aside, corrections, .. } = std::mem::take(&mut *heap);
    blocks.extend(aside);
    for (&block, &name) in &corrections {
        blocks.entry(block).and_modify(|old| *old = name);
    }
    // The replay will need tables of this size, and growing them step by step takes longer.
    heap.in_use.reserve(blocks.len());
    heap.offered.reserve(blocks.len());
    let Heap { offered, pool, .. } = &mut *heap;
    let mut offer = |block, name: Name| {
        kept.tags.contains(&name.tag) && *offered.entry(name).or_insert(block) == block
    };
    // Where two blocks have one name, a corrected one gets it, and then a handle.
    let corrected_handles = corrections.keys().filter(|block| kept.handles.contains(block));
    for block in corrected_handles.chain(corrections.keys()).chain(&kept.handles) {
        blocks.get(block).map(|&name| offer(*block, name));
    }
    let mut outdated = Vec::new();
    blocks.retain(|&block, &mut name| {
        if kept.pooled.range(block..block + name.size).next().is_some() {
            pool.push((block, name.size));
            kept.handles.insert(block);
        }
        let stays = offer(block, name) || kept.handles.contains(&block);
        outdated.extend((!stays).then_some(block));
        stays
    });
    heap.aside = blocks;
    heap.handles = kept.handles;
    outdated
}

/// Gives the block that was set aside for this request, or else a `fresh` one.
pub(super) fn allocate(
    size: usize,
    site: usize,
    needs_zeros: bool,
    fresh: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    let mut heap = lock(&HEAP);
    let name = heap.name_request(size, site);
    let kept = heap.take_aside(name);
    let block = kept.map_or_else(fresh, |block| block as _);
    if !block.is_null() {
        heap.in_use.insert(block as usize, name);
    }
    drop(heap);
    if kept.is_some() && needs_zeros {
        // SAFETY: the block is this request's alone, and has room for the size in its name.
        unsafe { block.write_bytes(0, size) };
    }
    block
}

/// What is left to do with a block that the driver frees.
pub(super) enum Released {
    Free,
    /// Nothing: it is a handle that a replay used for something else.
    SetAside,
    /// The C library allocated it for the driver.
    Unknown,
}

pub(super) fn release(block: *mut c_void) -> Released {
    let (mut heap, block) = (lock(&HEAP), block as usize);
    match heap.in_use.remove(&block) {
        Some(name) if heap.handles.contains(&block) => {
            heap.aside.insert(block, name);
            Released::SetAside
        }
        Some(name) if name.size >= LARGE_BYTES && !heap.handles.is_empty() => {
            drop(heap);
            // SAFETY: the driver has given the block up, and it is still ours.
            unsafe { discard_pages(block..block + name.size) };
            Released::Free
        }
        Some(_) => Released::Free,
        None => Released::Unknown,
    }
}

/// Gives the system the whole pages within `range`. A replay has many threads, and the C library
/// would keep for each of them as much memory as its largest block had.
///
/// # Safety
/// The range must be a block whose contents nobody needs.
unsafe fn discard_pages(range: Range<usize>) {
    let start = range.start.next_multiple_of(page_size());
    let bytes = range.end.saturating_sub(start) / page_size() * page_size();
    // SAFETY: passed on to the caller.
    keeping_errno(|| unsafe { libc::madvise(start as _, bytes, libc::MADV_DONTNEED) });
}

pub(super) fn forget(block: *mut c_void) {
    lock(&HEAP).in_use.remove(&(block as usize));
}

impl Heap {
    fn take_aside(&mut self, name: Name) -> Option<usize> {
        let block = match name.tag {
            _ if self.offered.is_empty() && self.pool.is_empty() => return None,
            POOLED => {
                self.pool.iter().rfind(|it| it.1 == name.size && self.aside.contains_key(&it.0))?.0
            }
            _ => self.offered.remove(&name)?,
        };
        self.aside.remove(&block).map(|_| block)
    }

    fn name_request(&mut self, size: usize, site: usize) -> Name {
        /// Clearing a table takes as long as it is large.
        const WORTH_KEEPING: usize = 32;
        let tag = TAG.get();
        if tag == NO_TAG {
            return Name { tag, site, size, count: 0 };
        }
        // SAFETY: `pthread_self` has no preconditions.
        let requests = self.requests.entry(unsafe { libc::pthread_self() }).or_default();
        if std::mem::replace(&mut requests.tag, tag) != tag {
            requests.counts.clear();
            requests.counts.shrink_to(WORTH_KEEPING);
        }
        let seen = requests.counts.entry((site, size)).or_default();
        *seen += 1;
        Name { tag, site, size, count: *seen - 1 }
    }
}

/// Holds the heap across a fork, so that the child finds it whole and unlocked.
pub(super) fn guard_forks() {
    extern "C" fn before() {
        HELD_FOR_FORK.set(Box::into_raw(Box::new(lock(&HEAP))));
    }
    extern "C" fn after() {
        let held = HELD_FOR_FORK.replace(std::ptr::null_mut());
        // SAFETY: `before` made the box on this thread.
        (!held.is_null()).then(|| drop(unsafe { Box::from_raw(held) }));
    }
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are functions of this library.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(after), Some(after));
    });
}
