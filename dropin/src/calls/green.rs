//! Green contexts, which share out the multiprocessors of a primary context.
//!
//! Their streams count as the primary context's, whose wait covers them too.

use super::call::Call;
use super::{losses, objects};
use crate::carried::green::{Green, Resource, Split};
use crate::carried::record::{self, Key, Kind, Life};
use crate::driver::settings::say;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::locks::{Lock, Rank};
use crate::work::effect::Stream;
use crate::work::{captures, tracker};
use relight::Code;
use relight_sys::hash::WordMap;
use std::collections::BTreeMap;
use std::sync::Arc;

struct Description {
    /// Nothing, if one of them came from a call that is not followed.
    resources: Option<Vec<Resource>>,
    /// How often the driver had been restarted when it made this.
    restarts: u64,
}

/// No call destroys a resource or a description, so these stay.
#[derive(Default)]
struct Known {
    /// Programs copy resources about, so each is known by its bytes.
    resources: BTreeMap<CUdevResource, Resource>,
    descriptions: WordMap<usize, Description>,
    contexts: WordMap<usize, Arc<Green>>,
    /// The green context that each ordinary handle stands for.
    converted: WordMap<CUcontext, usize>,
}

static KNOWN: Lock<Known> = Lock::new(Rank::Leaf);

/// A call that finds the resources of the type `which` that `source` has.
fn find(call: &Call, found: Out<CUdevResource>, which: u32, source: Option<Resource>) -> Outcome {
    call.forward()?;
    let source = source.filter(|_| which == CU_DEV_RESOURCE_TYPE_SM);
    KNOWN.lock().resources.extend(Some(found.read()?).zip(source));
    Ok(())
}

pub fn of_device(call: &Call, device: CUdevice, found: Out<CUdevResource>, which: u32) -> Outcome {
    find(call, found, which, Some(Resource::OfDevice(device)))
}

pub fn of_green(call: &Call, green: usize, found: Out<CUdevResource>, which: u32) -> Outcome {
    let source = KNOWN.lock().contexts.get(&green).cloned().map(Resource::OfGreen);
    find(call, found, which, source)
}

pub fn of_context(call: &Call, context: usize, found: Out<CUdevResource>, which: u32) -> Outcome {
    let green = KNOWN.lock().converted.get(&context).copied();
    match green {
        Some(green) => of_green(call, green, found, which),
        None => find(call, found, which, contexts::device_of(context).map(Resource::OfDevice)),
    }
}

/// # Safety
/// The pointers must be the call's.
pub unsafe fn split(
    call: &Call,
    [groups, whole, remainder]: [Out<CUdevResource>; 3],
    count: Out<u32>,
    flags: u32,
    least: u32,
) -> Outcome {
    // The remainder may be stored over the whole.
    let whole = whole.read().ok().and_then(|it| KNOWN.lock().resources.get(&it).cloned());
    call.forward()?;
    let Some(whole) = whole.filter(|_| !groups.is_null()) else { return Ok(()) };
    let (count, has_remainder) = (count.read()?, !remainder.is_null());
    let split = Arc::new(Split { whole, groups: count, has_remainder, flags, least });
    // SAFETY: the driver has stored that many.
    let parts = unsafe { groups.list(count as usize) }.iter().copied().chain(remainder.read());
    let sources = (0..).map(|number| Resource::Part(split.clone(), number));
    KNOWN.lock().resources.extend(parts.zip(sources));
    Ok(())
}

pub fn describe(call: &Call, made: Out<Pointer>, resources: &[CUdevResource]) -> Outcome {
    call.forward()?;
    let (restarts, mut known) = ({ record::lock().restarts }, KNOWN.lock());
    let resources = resources.iter().map(|it| known.resources.get(it).cloned()).collect();
    known.descriptions.insert(made.read()?.0, Description { resources, restarts });
    Ok(())
}

pub fn create(
    call: &Call,
    made: Out<Pointer>,
    description: Pointer,
    device: CUdevice,
    flags: u32,
) -> Outcome {
    let record = record::lock();
    let (restarts, primary) = (record.restarts, record.primaries.get(&device).map(|it| it.handle));
    drop(record);
    let known = KNOWN.lock();
    let description = known.descriptions.get(&description.0);
    let is_stale = description.is_some_and(|it| it.restarts != restarts);
    let resources = description.and_then(|it| it.resources.clone());
    drop(known);
    let green = resources.map(|resources| Arc::new(Green { resources, device, flags }));
    match &green {
        _ if !is_stale => call.forward()?,
        Some(green) => green.make(made)?,
        None => {
            say("this description is older than a recovery, and cannot be made again; get its \
                 resources anew, and call cuDevResourceGenerateDesc");
            return Err(Code::INVALID_HANDLE.into());
        }
    }
    let (handle, primary) =
        (made.read()?.0, primary.filter(|&it| contexts::device_of(it).is_some()));
    let Some((green, primary)) = green.zip(primary) else {
        let what = "a green context of unknown resources, or whose primary context is not retained";
        KNOWN.lock().contexts.remove(&handle);
        losses::note(call, what, Key::Handle(handle), 0);
        return Ok(());
    };
    KNOWN.lock().contexts.insert(handle, green.clone());
    let recipe = call.recipe(0, move |made, _| green.make(made.cast()));
    let mut record = record::lock();
    let mut entry = record.entry(recipe, Kind::GreenContext, call.tag(), primary);
    entry.handles = vec![handle];
    record.add(entry);
    Ok(())
}

/// A call that gives the ordinary handle of a green context.
pub fn convert(call: &Call, found: Out<CUcontext>, green: Pointer) -> Outcome {
    call.forward()?;
    // SAFETY: the green context is back, and the place is the replay's.
    let find = |found, green| unsafe { cu!(cuCtxFromGreenCtx(found, Pointer(green))) };
    let context = found.read()?;
    if context == green.0 {
        let (key, find) = (Key::Use(call.function as usize, context), move |_, green| {
            find((&mut 0usize).pass(), green)
        });
        objects::note_keyed(call, key, Kind::Detail, Life::Process, green.0, find);
    }
    objects::note_found(call, context, Kind::Detail, Life::Process, || call.recipe(green.0, find));
    KNOWN.lock().converted.insert(context, green.0);
    let primary = primary_of(green.0);
    if primary != 0 {
        contexts::add_green(context, primary);
    }
    Ok(())
}

/// The primary context of a green one, or zero if that is not carried.
pub fn primary_of(green: usize) -> CUcontext {
    let record = record::lock();
    record.get(Key::Handle(green)).filter(|it| it.recipe().is_some()).map_or(0, |it| it.context)
}

/// The streams that the program has made in a green context, which `handle` names in either way.
pub fn streams_of(handle: usize) -> Vec<Stream> {
    let converted = KNOWN.lock().converted.clone();
    let green = converted.get(&handle).copied().unwrap_or(handle);
    let is_its = |parent| parent == green || converted.get(&parent) == Some(&green);
    let record = record::lock();
    let streams = record.entries.values().filter(|it| matches!(it.kind, Kind::Stream { .. }));
    let its = streams.filter(|it| it.recipe().is_some_and(|recipe| is_its(recipe.parent)));
    its.flat_map(|it| &it.handles).map(|&it| Stream::made(it)).collect()
}

pub fn create_stream(
    call: &Call,
    made: Out<CUstream>,
    green: Pointer,
    flags: u32,
    priority: i32,
) -> Outcome {
    call.forward()?;
    // SAFETY: the green context is back, and the place is the replay's.
    let make = move |made, green| unsafe {
        cu!(cuGreenCtxStreamCreate(made, Pointer(green), flags, priority))
    };
    let (handle, kind) = (made.read()?, Kind::Stream { flags, priority });
    let id = objects::note_made(call, call.recipe(green.0, make), handle, kind, Life::Context);
    let context = record::lock().entries.get(&id).map_or(0, |entry| entry.context);
    // The driver makes no such stream that waits for the default one.
    tracker::lock().ledger.add_stream(Stream::made(handle), context, true);
    Ok(())
}

pub fn destroy(call: &Call, green: usize) -> Outcome {
    // Its streams can no longer be asked about.
    let (held, mut streams) = (captures::STREAMS.lock(), streams_of(green));
    let mut known = KNOWN.lock();
    known.contexts.remove(&green);
    let converted: Vec<_> =
        known.converted.extract_if(|_, it| *it == green).map(|it| it.0).collect();
    drop(known);
    streams.extend(converted.iter().copied().map(Stream::legacy));
    streams.into_iter().for_each(|stream| tracker::lock().forget_stream(stream));
    converted.into_iter().for_each(contexts::remove);
    drop(held);
    objects::destroy(call, green)
}
