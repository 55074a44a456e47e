//! Libraries and modules, and their kernels, functions and variables.

use super::call::Call;
use super::images::{self, Copying, Image, Listed, Options};
use super::{losses, objects};
use crate::carried::code;
use crate::carried::record::{self, Key, Kind, Life, Recipe};
use crate::carried::variables::groups::{self, Load};
use crate::driver::types::*;
use crate::driver::{Function, Outcome, api, state};
use crate::fault::suspects;
use relight_sys::restart::heap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Weak};

/// How to load an image again. The recipe keeps that alive.
struct Reload(Recipe, Weak<Image>);

fn reload(
    function: Function,
    image: Image,
    load: impl Fn(Out<usize>, Pointer) -> Outcome + Send + Sync + 'static,
) -> Reload {
    let image = Arc::new(image);
    let source = Arc::downgrade(&image);
    Reload(Recipe::new(function, 0, move |made, _| load(made, image.start())), source)
}

/// Runs `load`, which makes a library or a module and returns how to do that again.
fn loading(
    call: &Call,
    made: Out<usize>,
    kind: Kind,
    load: impl FnOnce() -> Outcome<Copying<Reload>>,
) -> Outcome {
    let life = if kind == Kind::Module { Life::Context } else { Life::Process };
    let load = || {
        let (recipe, handle) = (load()?, made.read()?);
        let recipe = recipe
            .inspect_err(|what| losses::note(call, what, Key::Handle(handle), call.owner(life)));
        let id = recipe.ok().map(|Reload(recipe, source)| {
            let id = objects::note_made(call, recipe, handle, kind, life);
            code::note_source(id, source);
            id
        });
        id.inspect(|&id| _ = record::lock().entries.entry(id).and_modify(|it| it.code = Some(id)));
        Ok(Load { makers: id.into_iter().collect(), made: id, may_be_repeat: false })
    };
    if kind == Kind::Library && api::loads_lazily() {
        load().map(drop)
    } else {
        groups::lock().load(load)
    }
}

/// # Safety
/// `image` must be the call's.
pub unsafe fn load_module(
    call: &Call,
    made: Out<CUmodule>,
    image: Pointer,
    options: Options,
    load: impl Fn(Out<CUmodule>, Pointer, Listed) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    loading(call, made, Kind::Module, || {
        call.forward()?;
        // SAFETY: the driver has just accepted the image.
        Ok(unsafe { Image::copy(image) }.and_then(|image| {
            let options = options.for_compiler()?;
            Ok(reload(call.function, image, move |made, image| {
                load(made, image, options.clone().listed())
            }))
        }))
    })
}

fn load_library_data(
    made: Out<CUlibrary>,
    image: Pointer,
    for_compiler: Listed,
    own: Listed,
) -> Outcome {
    let ((compiler_names, compiler_values, compiler_count), (names, values, count)) =
        (for_compiler, own);
    // SAFETY: the image is whole, and each list has its count.
    unsafe {
        cu!(cuLibraryLoadData(
            made,
            image,
            compiler_names,
            compiler_values,
            compiler_count,
            names,
            values,
            count
        ))
    }
}

/// # Safety
/// These must be a load's arguments. The driver must have accepted an image that is not preserved.
unsafe fn library_recipe(
    image: Pointer,
    for_compiler: Options,
    mut own: Options,
) -> Copying<Reload> {
    // SAFETY: passed on to the caller.
    let (image, own) = unsafe {
        let image =
            if own.preserves_image() { Image::borrowed(image) } else { Image::copy(image)? };
        (image, own.for_library())
    };
    let for_compiler = for_compiler.for_compiler()?;
    Ok(reload(Function::cuLibraryLoadData, image, move |made, image| {
        load_library_data(made, image, for_compiler.clone().listed(), own.clone().listed())
    }))
}

/// The runtime loads each library as one of its kernels is first launched, and never tries again.
/// So this works after a fault too. A handle is promised only for an image that the caller keeps,
/// as the runtime does, since no other is safe to copy before the driver has checked it.
///
/// # Safety
/// The image and the options must be the call's.
pub unsafe fn load_library(
    call: &Call,
    made: Out<CUlibrary>,
    image: Pointer,
    for_compiler: Options,
    mut own: Options,
) -> Outcome {
    if !api::loads_lazily() {
        call.check_device()?;
    }
    loading(call, made, Kind::Library, || {
        let can_promise = |is_known| is_known && own.preserves_image() && api::loads_lazily();
        objects::forward_or_promise(call, made, || call.forward_despite_fault(), can_promise)?;
        // SAFETY: passed on to the caller. The driver has accepted the image, or it is not read.
        Ok(unsafe { library_recipe(image, for_compiler, own) })
    })
}

/// A file may be gone by the time of a replay. So it is read now, and `load` loads it from memory.
unsafe fn load_file(
    call: &Call,
    made: Out<usize>,
    path: In<c_char>,
    load: impl FnOnce(Pointer) -> Outcome,
) -> Outcome {
    // SAFETY: passed on to the caller.
    let file = std::fs::read(OsStr::from_bytes(unsafe { path.text() }.to_bytes()));
    let Some(mut image) = file.ok().filter(|it| images::is_whole(it)) else {
        return losses::make_handle(call, "code from a file that could not be copied", made);
    };
    image.extend([0; 8]);
    load((&image[..]).pass())
}

/// # Safety
/// The path must be null or a C string.
pub unsafe fn load_module_file(call: &Call, made: Out<CUmodule>, path: In<c_char>) -> Outcome {
    // SAFETY: passed on to the caller, and the image is whole.
    unsafe {
        let load = |made, image: Pointer| cu!(cuModuleLoadData(made, image));
        let recipe = |image| reload(Function::cuModuleLoadData, image, load);
        load_file(call, made, path, |image| {
            loading(call, made, Kind::Module, || {
                load(made, image).map(|()| Image::copy(image).map(recipe))
            })
        })
    }
}

/// # Safety
/// The path must be null or a C string, and the options the call's.
pub unsafe fn load_library_file(
    call: &Call,
    made: Out<CUlibrary>,
    path: In<c_char>,
    for_compiler: Listed,
    own: Options,
) -> Outcome {
    let own = own.without(|name| name == CU_LIBRARY_BINARY_IS_PRESERVED);
    // SAFETY: passed on to the caller, and the image is whole.
    unsafe {
        let kept = Options::read(for_compiler.0, for_compiler.1, for_compiler.2);
        load_file(call, made, path, |image| {
            loading(call, made, Kind::Library, || {
                load_library_data(made, image, for_compiler, own.clone().listed())?;
                Ok(library_recipe(image, kept, own))
            })
        })
    }
}

pub fn unload(call: &Call, handle: usize) -> Outcome {
    let unload = |forward: &dyn Fn() -> Outcome| {
        groups::lock().unload(|| {
            let id = objects::pass_release(Key::Handle(handle), forward)?;
            if state::is_down() {
                suspects::name();
            }
            id.inspect(|&id| record::lock().strike(id));
            code::outdate_kernels();
            Ok(())
        })
    };
    unload(&|| call.forward()).or_else(|failure| match call.is_fault(failure.code) {
        true => unload(&|| Ok(())),
        false => Err(failure),
    })
}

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
/// so even a driver with a fault is asked, unless the library is only promised.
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
    match state::is_down() && heap::is_aside(parent) {
        true => call.forward(),
        false => call.forward_despite_fault(),
    }?;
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
    let id =
        objects::note_found(call, found.read()?, kind, life_of(kind), || call.recipe(parent, find));
    set_name(id.filter(|_| kind == Kind::Function), |record| {
        record.get(Key::Handle(parent))?.name.clone()
    });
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
