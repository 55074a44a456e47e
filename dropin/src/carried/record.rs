//! The record: the calls that made what is alive, in order. An entry is struck out when its object
//! is destroyed, and takes with it whatever belongs to that.

use crate::driver::types::{CUcontext, CUdevice, Out};
use crate::driver::{Function, Outcome};
use crate::locks::{Guard, Lock, Rank};
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::{self, NO_TAG, Tag};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Entries are numbered in the order in which they were made.
pub type Id = u64;

/// How an entry is found again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    Handle(usize),
    /// Memory that the driver allocated, or mapped from another process.
    Allocation(usize),
    /// Host memory that the program registered.
    Registration(usize),
    /// Textures and surfaces are numbered within their context.
    Texture(usize, CUcontext),
    Surface(usize, CUcontext),
    /// A library's module in a context.
    Module(usize, CUcontext),
    /// The function that sets something, whose it is and in which context, and which it is.
    Setting(Function, usize, CUcontext, [u32; 2]),
    /// The entry point of a function that made something which is never destroyed, and whose that is.
    Use(usize, usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Context,
    PrimaryContext,
    GreenContext,
    Array,
    Library,
    Module,
    Kernel,
    Function,
    Stream {
        flags: u32,
        priority: i32,
    },
    Event {
        is_timed: bool,
    },
    Pool,
    Notification,
    Registration,
    /// The drop-in's own load of a library into a context.
    Load,
    /// The flags of a device's primary context.
    Flags(u32),
    /// A setting, or anything else that reports do not count.
    Detail,
}

impl Kind {
    pub fn name(self) -> Option<&'static str> {
        Some(match self {
            Kind::Context | Kind::PrimaryContext => "context",
            Kind::GreenContext => "green context",
            Kind::Array => "array",
            Kind::Library => "library",
            Kind::Module => "module",
            Kind::Kernel => "kernel",
            Kind::Function => "function",
            Kind::Stream { .. } => "stream",
            Kind::Event { .. } => "event",
            Kind::Pool => "pool",
            Kind::Notification => "notification",
            Kind::Registration => "registration",
            Kind::Load | Kind::Flags(_) | Kind::Detail => return None,
        })
    }
}

/// How long an object lives, if nobody destroys it.
#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    /// As long as the process, or as what it was made from.
    Process,
    /// No longer than its context, too.
    Context,
}

/// Makes a call again. It is given the place for the handles, and the parent's present handle.
pub trait Remake: Fn(Out<usize>, usize) -> Outcome + Send + Sync + 'static {}

impl<F: Fn(Out<usize>, usize) -> Outcome + Send + Sync + 'static> Remake for F {}

/// A call, which owns copies of what its arguments pointed to.
#[derive(Clone)]
pub struct Recipe {
    pub function: Function,
    /// The handle of what it is made from or sets, or zero.
    pub parent: usize,
    pub remake: Arc<dyn Remake>,
}

impl Recipe {
    pub fn new(function: Function, parent: usize, remake: impl Remake) -> Recipe {
        Recipe { function, parent, remake: Arc::new(remake) }
    }
}

pub enum Making {
    Call(Recipe),
    NotCarried(Loss, Fate),
}

/// Something that is not carried, in the words of a report.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub what: &'static str,
    /// What made it.
    pub call: &'static str,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Fate {
    Alive,
    /// The driver has been restarted without it.
    Lost,
    /// The caller of a recovery has agreed to that. All that is left to do is to destroy it.
    Accepted,
}

pub struct Entry {
    pub making: Making,
    pub kind: Kind,
    /// The tag of the heap blocks that its replay gets back.
    pub tag: Tag,
    /// The context that it belongs to and that must be current for its replay, or zero.
    pub context: CUcontext,
    pub handles: Vec<usize>,
    /// A kernel's name.
    pub name: Option<String>,
    /// The library or module that it is, or that it belongs to.
    pub code: Option<Id>,
    /// Whether its call gives variables their addresses.
    pub places_variables: bool,
    /// The number that the program was told for it, which the driver's would not stay equal to.
    pub public_id: Option<u64>,
    pub keys: Vec<Key>,
    pub owners: Vec<Id>,
    owned: BTreeSet<Id>,
}

impl Entry {
    pub fn new(making: Making, kind: Kind, tag: Tag) -> Entry {
        Entry {
            making,
            kind,
            tag,
            context: 0,
            handles: Vec::new(),
            name: None,
            code: None,
            places_variables: false,
            public_id: None,
            keys: Vec::new(),
            owners: Vec::new(),
            owned: BTreeSet::new(),
        }
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.making {
            Making::Call(recipe) => Some(recipe),
            Making::NotCarried(..) => None,
        }
    }

    /// Whether the driver no longer knows it.
    pub fn is_lost(&self) -> bool {
        matches!(self.making, Making::NotCarried(_, Fate::Lost | Fate::Accepted))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Primary {
    pub handle: CUcontext,
    /// How often the program has retained it.
    pub references: u32,
    /// How many of those the driver knows of. A restart forgets the others.
    pub held: u32,
}

#[derive(Default)]
pub struct Record {
    pub entries: BTreeMap<Id, Entry>,
    pub primaries: BTreeMap<CUdevice, Primary>,
    /// The tag of the `cuInit` that started the driver.
    pub init: Option<Tag>,
    pub restarts: u64,
    by_key: WordMap<Key, Id>,
    by_tag: WordMap<Tag, Id>,
    made: Id,
}

pub fn lock() -> Guard<Record> {
    static RECORD: Lock<Record> = Lock::new(Rank::Record);
    RECORD.lock()
}

/// A tag for a call of the drop-in's own. Those of the program's calls are odd.
pub fn new_tag() -> Tag {
    static NEXT: AtomicU64 = AtomicU64::new(2);
    NEXT.fetch_add(2, Relaxed)
}

impl Record {
    pub fn find(&self, key: Key) -> Option<Id> {
        self.by_key.get(&key).copied()
    }

    pub fn get(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&self.find(key)?)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.get_mut(self.by_key.get(&key)?)
    }

    /// The entry whose replay brings `handle` back, even if the program got that handle through
    /// an export table.
    pub fn maker_of(&self, handle: usize) -> Option<Id> {
        self.find(Key::Handle(handle)).or_else(|| self.by_tag.get(&heap::tag_of(handle)?).copied())
    }

    pub fn is_carried(&self, id: Id) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.recipe().is_some())
    }

    /// Whether `handle` is a library's kernel, as opposed to a context's function.
    pub fn is_kernel(&self, handle: usize) -> bool {
        let maker = self.maker_of(handle).and_then(|id| self.entries.get(&id));
        maker.is_some_and(|entry| entry.context == 0)
    }

    /// An entry for a call that has worked. It belongs to its parent's context, or else to
    /// `context`, which may be zero. It is not carried if it depends on something that is not.
    pub fn entry(&self, recipe: Recipe, kind: Kind, tag: Tag, context: CUcontext) -> Entry {
        let (call, parent) = (recipe.function.name(), recipe.parent);
        let parent = (parent != 0).then(|| self.maker_of(parent));
        let parent_entry = parent.flatten().and_then(|id| self.entries.get(&id));
        let mut entry = Entry::new(Making::Call(recipe), kind, tag);
        entry.code = parent_entry.and_then(|parent| parent.code);
        entry.context = parent_entry.map(|it| it.context).filter(|&it| it != 0).unwrap_or(context);
        let context = (entry.context != 0).then(|| self.find(Key::Handle(entry.context)));
        let mut owners = parent.into_iter().chain(context);
        entry.owners = owners.clone().flatten().collect();
        if !owners.all(|owner| owner.is_some_and(|id| self.is_carried(id))) {
            let what = "a part or a setting of something that is not carried";
            entry.making = Making::NotCarried(Loss { what, call }, Fate::Alive);
        }
        entry
    }

    /// The tag under which a call that gives `handle` is replayed. The driver may have made the handle
    /// earlier, in a call that is not recorded. In the replay this call does, so it takes that tag.
    pub fn tag_for(&self, handle: usize, own: Tag) -> Tag {
        let is_taken =
            |tag| tag == NO_TAG || Some(tag) == self.init || self.by_tag.contains_key(&tag);
        heap::tag_of(handle).filter(|&tag| !is_taken(tag)).unwrap_or(own)
    }

    pub fn add(&mut self, mut entry: Entry) -> Id {
        self.made += 1;
        let id = self.made;
        entry.keys.extend(entry.handles.iter().map(|&handle| Key::Handle(handle)));
        entry.keys.iter().for_each(|&key| _ = self.by_key.insert(key, id));
        entry.tag = entry.handles.first().map_or(entry.tag, |&it| self.tag_for(it, entry.tag));
        self.by_tag.entry(entry.tag).or_insert(id);
        for owner in &entry.owners {
            self.entries.entry(*owner).and_modify(|owner| _ = owner.owned.insert(id));
        }
        self.entries.insert(id, entry);
        id
    }

    /// Notes a thing that is not carried. It lasts until `key` is released, or until `owner` goes.
    pub fn add_loss(&mut self, loss: Loss, key: Key, owner: usize) {
        if self.get(key).is_some_and(|it| matches!(it.making, Making::NotCarried(_, Fate::Alive))) {
            return;
        }
        self.strike_key(key);
        let mut entry = Entry::new(Making::NotCarried(loss, Fate::Alive), Kind::Detail, NO_TAG);
        entry.owners.extend((owner != 0).then(|| self.maker_of(owner)).flatten());
        match key {
            Key::Handle(handle) => entry.handles.push(handle),
            key => entry.keys.push(key),
        }
        self.add(entry);
    }

    /// Notes that what `key` finds is no longer carried, and so nor is whatever belongs to it.
    pub fn give_up(&mut self, key: Key, loss: Loss) {
        let mut waiting = Vec::from_iter(self.find(key));
        while let Some(id) = waiting.pop() {
            let Some(entry) = self.entries.get_mut(&id).filter(|it| it.recipe().is_some()) else {
                continue;
            };
            entry.making = Making::NotCarried(loss, Fate::Alive);
            waiting.extend(&entry.owned);
        }
    }

    pub fn strike(&mut self, id: Id) {
        let Some(entry) = self.entries.remove(&id) else { return };
        // Another thread may have been given the same handle since the driver freed it.
        for key in &entry.keys {
            if self.by_key.get(key) == Some(&id) {
                self.by_key.remove(key);
            }
        }
        if self.by_tag.get(&entry.tag) == Some(&id) {
            self.by_tag.remove(&entry.tag);
        }
        for owner in &entry.owners {
            self.entries.entry(*owner).and_modify(|owner| _ = owner.owned.remove(&id));
        }
        entry.owned.into_iter().for_each(|owned| self.strike(owned));
    }

    pub fn strike_key(&mut self, key: Key) {
        self.find(key).inspect(|&id| self.strike(id));
    }

    /// Moves everything that is not carried on to `fate`.
    pub fn advance_losses(&mut self, fate: Fate) {
        for entry in self.entries.values_mut() {
            if let Making::NotCarried(_, present) = &mut entry.making
                && *present < fate
            {
                *present = fate;
            }
        }
    }
}
