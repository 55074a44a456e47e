//! The functions in the table, and the copies that they act on.

use crate::calls::{BLOCKED, Call, NEED_NO_DEVICE};
use crate::handles::Id;
use crate::inject::Effect;
use crate::world::{DriverCopy, World};
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use relight_sys::{Api, Code, CopyError, PrivateCopy, Resolver, Retirement, Source, lock};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const PAUSE: Duration = Duration::from_micros(100);

/// A thread that was blocked in a copy when it was cut off stays there a little longer.
const LINGER: Duration = Duration::from_millis(100);

struct Selector {
    world: Arc<Mutex<World>>,
    id: Id,
    missing: Vec<String>,
}

thread_local! {
    static SELECTED: Cell<*const Selector> = const { Cell::new(std::ptr::null()) };
}

// SAFETY: `address_of` gives the function generated from that name's own signature.
unsafe impl Resolver for Selector {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        let name = name.to_str().ok().filter(|name| !self.missing.iter().any(|it| it == name))?;
        NonNull::new(address_of(name)?.cast_mut().cast())
    }

    fn needs_selecting(&self) -> bool {
        true
    }

    fn select(&self) {
        SELECTED.set(self);
    }
}

fn dispatch(
    function: &'static str,
    mut work: impl FnMut(&mut Call<'_>) -> Result<(), Code>,
) -> Code {
    // SAFETY: the table selects its resolver, which it owns, just before each call.
    let Some(Selector { world: shared, id, .. }) = (unsafe { SELECTED.get().as_ref() }) else {
        return Code::NOT_INITIALIZED;
    };
    let mut world = lock(shared);
    *world.calls.entry(function).or_default() += 1;
    let effects = world.injections.iter_mut().filter_map(|rule| rule.strike(function));
    let effect = effects.reduce(|first, _| first);
    let mut has_waited = false;
    loop {
        if (world.is_cut)() {
            world.cut_off(*id);
        }
        let state = &mut *world;
        let Some(copy) = state.copies.get_mut(id) else {
            state.machine.violation(format!("{function} was called in a retired copy"));
            return Code::DEINITIALIZED;
        };
        copy.waiting -= usize::from(has_waited);
        let is_held = state.holds.get_mut(function).map(|caught| *caught = true).is_some();
        let outcome = match effect {
            Some(Effect::Fail(code)) => return code,
            Some(Effect::Crash) => std::process::abort(),
            Some(Effect::Hang) => Err(BLOCKED),
            Some(Effect::Stall) if copy.is_cut => break,
            Some(Effect::Stall) => Err(BLOCKED),
            None if is_held => Err(BLOCKED),
            None if copy.is_cut && function == "cuDeviceGetName" => return Code::OPERATING_SYSTEM,
            // As the real driver does, it reports success for work that was killed.
            None if copy.is_cut && !NEED_NO_DEVICE.contains(&function) => break,
            None => Call::new(&mut state.machine, copy, *id, function).run(&mut work),
        };
        copy.waiting += usize::from(outcome == Err(BLOCKED));
        state.spread_faults();
        match outcome {
            Ok(()) => return Code::SUCCESS,
            Err(BLOCKED) => {}
            Err(code) => return code,
        }
        has_waited = true;
        drop(world);
        std::thread::sleep(PAUSE);
        world = lock(shared);
    }
    if has_waited {
        let count = |world: &mut World, by| {
            world
                .copies
                .entry(*id)
                .and_modify(|copy| copy.waiting = copy.waiting.wrapping_add_signed(by));
        };
        count(&mut world, 1);
        let linger = world.linger;
        drop(world);
        linger(LINGER);
        count(&mut lock(shared), -1);
    }
    Code::SUCCESS
}

macro_rules! entries {
    ($($name:ident($($param:ident: $type:ty),*);)*) => {
        $(
            #[allow(non_snake_case, unused_unsafe)]
            unsafe extern "C" fn $name($($param: $type),*) -> Code {
                // SAFETY: the caller passes what the real function requires.
                dispatch(stringify!($name), |call| unsafe { call.$name($($param),*) })
            }
        )*

        pub fn address_of(name: &str) -> Option<*const ()> {
            match name {
                $(stringify!($name) => Some($name as *const ()),)*
                _ => None,
            }
        }
    };
}

mod of_the_crate {
    use super::*;
    relight_sys::with_functions!(entries);
}

mod of_programs {
    use super::*;
    crate::with_more_functions!(entries);
}

pub(crate) fn address_of(name: &str) -> Option<*const ()> {
    let mark = (name == "relightSimulated").then_some(is_simulated as *const ());
    of_the_crate::address_of(name).or_else(|| of_programs::address_of(name)).or(mark)
}

extern "C" fn is_simulated() -> c_int {
    1
}

/// One copy of the simulated driver.
pub(crate) struct Loaded {
    world: Arc<Mutex<World>>,
    id: Id,
    api: Api,
}

impl Loaded {
    pub fn new(shared: &Arc<Mutex<World>>, is_private: bool) -> Loaded {
        let mut world = lock(shared);
        world.copies_made += 1;
        let (id, missing) = (world.copies_made, world.missing.clone());
        world.copies.insert(id, DriverCopy { is_private, ..DriverCopy::default() });
        let api = Api::new(Box::new(Selector { world: shared.clone(), id, missing }));
        Loaded { world: shared.clone(), id, api }
    }
}

impl Source for Loaded {
    fn api(&self) -> &Api {
        &self.api
    }

    fn path(&self) -> &Path {
        Path::new("(simulated driver)")
    }

    fn private_copy(&self) -> Result<Box<dyn PrivateCopy>, CopyError> {
        if !lock(&self.world).allows_copies {
            return Err(CopyError::Unsupported("the simulator was told to refuse them".into()));
        }
        Ok(Box::new(Loaded::new(&self.world, true)))
    }
}

// SAFETY: kernels run only under the world's lock, and cutting off discards them.
unsafe impl PrivateCopy for Loaded {
    fn api(&self) -> &Api {
        &self.api
    }

    fn disown(&self, _: i32) {}

    fn cut_off(&self) -> bool {
        let mut world = lock(&self.world);
        if world.fails_cut_offs {
            world.copies.entry(self.id).and_modify(|copy| copy.is_cut = true);
            return false;
        }
        world.cut_off(self.id);
        true
    }

    unsafe fn retire(&self) -> Retirement {
        if !self.cut_off() {
            let mut report = Retirement::default();
            report.leaked.push("the whole copy, because it could not be cut off".into());
            return report;
        }
        let mut world = lock(&self.world);
        if world.copies.remove(&self.id).is_some_and(|copy| copy.waiting > 0) {
            world.machine.violation("a copy was retired with a thread inside it".into());
        }
        Retirement::default()
    }
}
