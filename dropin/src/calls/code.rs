//! Loading and unloading libraries and modules.

use super::call::Call;
use super::images::{self, Copying, Image, Listed, Options};
use super::{losses, objects};
use crate::carried::code;
use crate::carried::record::{self, Key, Kind, Life, Recipe};
use crate::carried::variables::groups::{self, Load};
use crate::driver::types::*;
use crate::driver::{Function, Outcome, api, state};
use crate::fault::suspects;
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
/// The driver must have accepted all of these.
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
/// So this works after a fault too, unless the library would be loaded into every context at once.
///
/// # Safety
/// The image and the options must be the call's.
pub unsafe fn load_library(
    call: &Call,
    made: Out<CUlibrary>,
    image: Pointer,
    for_compiler: Options,
    own: Options,
) -> Outcome {
    if !api::loads_lazily() {
        call.check_device()?;
    }
    loading(call, made, Kind::Library, || {
        call.forward_to_host()?;
        // SAFETY: passed on to the caller, and the driver has just accepted them.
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
