//! The parts of libraries and modules: their kernels, functions and variables.

use super::call::Call;
use super::{losses, objects};
use crate::carried::code;
use crate::carried::record::{self, Key, Kind, Life};
use crate::carried::variables::groups;
use crate::driver::types::*;
use crate::driver::{Outcome, api, state};
use crate::fault::suspects;

fn life_of(kind: Kind) -> Life {
    if matches!(kind, Kind::Library | Kind::Kernel) { Life::Process } else { Life::Context }
}

fn set_name(id: Option<record::Id>, name: impl FnOnce(&record::Record) -> Option<String>) {
    if let Some(id) = id {
        let mut record = record::lock();
        let name = name(&record);
        record.entries.entry(id).and_modify(|entry| entry.name = name);
    }
}

/// A call that finds a kernel or a function by its name. The runtime does that once for each kernel,
/// and the driver needs no context for it, so a kernel is found after a fault too.
///
/// # Safety
/// The name must be the call's.
pub unsafe fn find_by_name(
    call: &Call,
    found: Out<usize>,
    parent: usize,
    name: In<c_char>,
    kind: Kind,
    find: impl Fn(Out<usize>, usize, In<c_char>) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    if kind == Kind::Kernel { call.forward_to_host() } else { call.forward() }?;
    // SAFETY: the driver has just read it.
    let name = unsafe { name.text() };
    let id = objects::note_found(call, found.read()?, kind, life_of(kind), || {
        let name = name.to_owned();
        call.recipe(parent, move |found, parent| find(found, parent, name.as_c_str().pass()))
    });
    set_name(id, |_| Some(name.to_string_lossy().into()));
    Ok(())
}

/// A call that finds one object from another.
pub fn find_from(
    call: &Call,
    found: Out<usize>,
    parent: usize,
    kind: Kind,
    find: impl record::Remake,
) -> Outcome {
    if life_of(kind) == Life::Context {
        code::load_into(call.context(), parent);
    }
    call.forward()?;
    objects::note_found(call, found.read()?, kind, life_of(kind), || call.recipe(parent, find));
    Ok(())
}

/// A call that finds a kernel's function in the current context. It works after a fault too, since
/// `cudaFuncGetAttributes` begins with it, and CUB remembers a failure of that for good.
pub fn find_function(
    call: &Call,
    found: Out<CUfunction>,
    kernel: CUkernel,
    find: impl record::Remake,
) -> Outcome {
    let context = call.context();
    let from_driver = call.check_device().and_then(|()| {
        code::load_into(context, kernel);
        call.forward()
    });
    call.excusing_fault(from_driver)?;
    if from_driver.is_ok() && record::lock().find(Key::Handle(found.read()?)).is_some() {
        return Ok(());
    }
    // Two threads must not get two addresses for one function.
    let _one_at_a_time = groups::lock();
    if from_driver.is_err() || state::is_down() {
        match earlier_answer(kernel, context) {
            Earlier::Function(function) => return found.write(function),
            Earlier::Unknown => from_driver?,
            Earlier::Nothing if from_driver.is_ok() => {}
            Earlier::Nothing => {
                objects::promise(call, found)?;
                code::promise_load(context, kernel);
            }
        }
    }
    let function = found.read()?;
    let recipe = || call.recipe(kernel, find);
    let id = objects::note_found(call, function, Kind::Function, Life::Context, recipe);
    set_name(id, |record| record.get(Key::Handle(kernel))?.name.clone());
    Ok(())
}

/// What the program has been told of a kernel's function in a context.
enum Earlier {
    Function(CUfunction),
    Nothing,
    /// It may have found the function through the library's module.
    Unknown,
}

fn earlier_answer(kernel: CUkernel, context: CUcontext) -> Earlier {
    let record = record::lock();
    let maker = record.maker_of(kernel).filter(|&id| record.is_carried(id));
    let Some(library) = maker.and_then(|id| record.entries[&id].code) else {
        return Earlier::Unknown;
    };
    let mut answer = Earlier::Nothing;
    for part in
        record.entries.values().filter(|it| it.code == Some(library) && it.context == context)
    {
        match part.kind {
            Kind::Function if part.recipe().is_some_and(|it| it.parent == kernel) => {
                return Earlier::Function(part.handles[0]);
            }
            Kind::Module => answer = Earlier::Unknown,
            _ => {}
        }
    }
    answer
}

/// A call that changes a setting of `kernel`, which the driver can do after a fault too.
pub fn set_for_kernel(
    call: &Call,
    kernel: CUkernel,
    which: [u32; 2],
    set: impl Fn(CUkernel) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward_to_host()?;
    let recipe = call.recipe(kernel, move |_, kernel| set(kernel));
    objects::note_setting(call, recipe, Life::Process, which);
    Ok(())
}

/// A call that lists the kernels of a library, or the functions of a module.
pub fn enumerate(
    call: &Call,
    list: Out<usize>,
    room: u32,
    parent: usize,
    life: Life,
    enumerate: impl Fn(Out<usize>, u32, usize) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward()?;
    let mut count = 0u32;
    // SAFETY: the pointer is to a live value, and the driver has filled this much of the list.
    let handles = unsafe {
        match life {
            Life::Process => cu!(cuLibraryGetKernelCount(&mut count, parent)),
            Life::Context => cu!(cuModuleGetFunctionCount(&mut count, parent)),
        }?;
        list.list(count.min(room) as usize)
    };
    let (count, context, mut record) = (handles.len() as u32, call.owner(life), record::lock());
    if handles.iter().any(|&handle| record.find(Key::Handle(handle)).is_none()) {
        let recipe = call.recipe(parent, move |list, parent| enumerate(list, count, parent));
        let mut entry = record.entry(recipe, Kind::Detail, call.tag(), context);
        entry.handles = handles.to_vec();
        record.add(entry);
    }
    Ok(())
}

/// A call that gives the address of a variable of the library or the module `code`.
///
/// # Safety
/// The name must be the call's.
pub unsafe fn find_variable(
    call: &Call,
    address: Out<CUdeviceptr>,
    code: usize,
    name: In<c_char>,
) -> Outcome {
    code::load_into(call.context(), code);
    call.forward()?;
    // SAFETY: the driver has just read it.
    let name = || suspects::demangle(&unsafe { name.text() }.to_string_lossy());
    // A variable of no size has no place.
    let is_known =
        address.read().ok().is_none_or(|it| it == 0 || groups::lock().note_lookup(it, name));
    if !is_known {
        api::check_device(call.function)?;
        let what = "a variable that is managed, or whose place could not be found";
        losses::note(call, what, Key::Use(call.function as usize, code), code);
    }
    Ok(())
}
