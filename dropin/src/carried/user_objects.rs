//! User objects: data of the program's, with a destructor that runs once neither the program nor any
//! graph has a reference.
//!
//! The driver counts the references and runs the destructors. They are counted here too, so that a
//! restarted driver can be given the same ones. The program's handles are numbers of ours.

use super::kind::{Carried, Keep};
use super::record::Loss;
use super::replay::Replay;
use crate::driver::types::{CUcontext, CUgraph, Pointer};
use crate::driver::{Outcome, state};
use crate::locks::{Guard, Lock, Rank};
use relight::{Code, Inventory};
use relight_sys::drop_in_types::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
use relight_sys::hash::WordMap;
use relight_sys::restart::uncancellable;
use std::collections::BTreeMap;

/// No address, and so no handle of the driver's, is this large.
const FIRST_HANDLE: usize = 0x7E12 << 48;

pub struct Object {
    data: usize,
    destructor: usize,
    /// The driver's handle, or zero after a restart.
    pub handle: Pointer,
    /// The program's references.
    pub references: u32,
}

/// How many references to each object.
pub type References = BTreeMap<usize, u32>;

#[derive(Default)]
pub struct Objects {
    alive: BTreeMap<usize, Object>,
    /// By graph or executable graph. An object that is gone may still be named.
    pub held: WordMap<usize, References>,
    made: usize,
}

/// The driver may run a destructor within any call that drops a reference, so none is made under this.
pub fn lock() -> Guard<Objects> {
    static OBJECTS: Lock<Objects> = Lock::new(Rank::Leaf);
    OBJECTS.lock()
}

/// The destructor that the driver is given.
extern "C" fn destroy(ours: usize) {
    // What a driver that is cut off believes does not count.
    let object = (!state::has(state::CUT)).then(|| lock().alive.remove(&ours));
    object.flatten().into_iter().for_each(Object::destroy);
}

impl Object {
    fn destroy(self) {
        // SAFETY: the program gave this function with this data, and the object is destroyed once.
        uncancellable(|| unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(self.destructor)(self.data);
        });
    }
}

fn make(ours: usize, references: u32, flags: u32) -> Outcome<Pointer> {
    let (mut handle, destructor) = (Pointer(0), Pointer(destroy as *const () as usize));
    // SAFETY: the pointer is to a live value.
    unsafe { cu!(cuUserObjectCreate(&mut handle, Pointer(ours), destructor, references, flags)) }?;
    Ok(handle)
}

impl Objects {
    pub fn create(
        &mut self,
        data: usize,
        destructor: usize,
        references: u32,
        flags: u32,
    ) -> Outcome<usize> {
        self.made += 1;
        let ours = FIRST_HANDLE + self.made;
        let handle = make(ours, references, flags)?;
        self.alive.insert(ours, Object { data, destructor, handle, references });
        Ok(ours)
    }

    pub fn get(&mut self, ours: usize) -> Outcome<&mut Object> {
        self.alive.get_mut(&ours).ok_or(Code::INVALID_VALUE.into())
    }

    /// The references of a graph, or of an executable graph.
    pub fn held_by(&self, holder: usize) -> References {
        let mut held = self.held.get(&holder).cloned().unwrap_or_default();
        held.retain(|ours, count| *count > 0 && self.alive.contains_key(ours));
        held
    }

    /// The handle in a restarted driver. It has one reference too many, until the graphs are back.
    fn bring_back(&mut self, ours: usize) -> Outcome<Pointer> {
        let object = self.get(ours)?;
        if object.handle.0 == 0 {
            let references = object.references.saturating_add(1).min(i32::MAX as u32);
            object.handle = make(ours, references, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)?;
        }
        Ok(object.handle)
    }
}

/// Destroys what has no reference left, which a driver with a fault does not. No work runs by then.
pub fn destroy_unused() {
    let mut objects = lock();
    let Objects { alive, held, .. } = &mut *objects;
    let is_held = |ours| held.values().any(|it| it.get(ours).is_some_and(|&count| count > 0));
    let is_unused = |(ours, object): &(_, &Object)| object.references == 0 && !is_held(*ours);
    let unused: Vec<usize> = alive.iter().filter(is_unused).map(|it| *it.0).collect();
    let unused: Vec<_> = unused.iter().filter_map(|ours| alive.remove(ours)).collect();
    drop(objects);
    unused.into_iter().for_each(Object::destroy);
}

/// Gives a graph that is being built again the references that `holder` had.
///
/// # Safety
/// The graph must be alive.
pub unsafe fn give(graph: CUgraph, holder: usize) -> Outcome {
    let mut objects = lock();
    objects.held_by(holder).into_iter().try_for_each(|(ours, count)| {
        // SAFETY: passed on to the caller, and the object has just been made.
        unsafe { cu!(cuGraphRetainUserObject(graph, objects.bring_back(ours)?, count, 0)) }
    })
}

/// This kind comes after the graphs, which bring back the objects that they hold.
pub struct UserObjects;

impl Carried for UserObjects {
    fn step(&self) -> Option<&'static str> {
        (!lock().alive.is_empty()).then_some("user objects")
    }

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {
        lock().alive.values_mut().for_each(|object| object.handle = Pointer(0));
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        let all: Vec<_> = lock().alive.keys().copied().collect();
        all.into_iter().filter(|_| replay.is_right()).try_for_each(|ours| {
            let handle = lock().bring_back(ours)?;
            // SAFETY: this is the reference that was one too many.
            unsafe { cu!(cuUserObjectRelease(handle, 1)) }
        })
    }

    fn accept_losses(&self) {}

    fn forget_context(&self, _: CUcontext) {}

    fn count(&self, inventory: &mut Inventory) {
        let count = lock().alive.len();
        inventory.objects.extend((count > 0).then(|| ("user object".into(), count)));
    }
}
