//! Streams and their attributes.

use super::call::Call;
use super::losses;
use super::objects::{self, Make};
use crate::carried::memory::{self, pools};
use crate::carried::record::{self, Key, Kind, Life, Recipe};
use crate::driver::types::*;
use crate::driver::{Function, Outcome, contexts};
use crate::locks::{Lock, Rank};
use crate::work::{captures, tracker};
use relight::Code;
use relight_sys::types::CU_STREAM_NON_BLOCKING;

/// The least and the greatest priority on the device of the latest context.
static PRIORITIES: Lock<[i32; 2]> = Lock::new(Rank::Leaf);

pub fn create(
    call: &Call,
    made: Out<CUstream>,
    flags: u32,
    priority: i32,
    make: impl Make,
) -> Outcome {
    let green = Some(call.bound()).filter(|&it| contexts::is_green(it)).unwrap_or(0);
    let handle =
        objects::make_or_promise(call, made, Kind::Stream { flags, priority }, green, make)?;
    let (stream, context) = (call.stream(handle), call.context());
    tracker::lock().ledger.add_stream(stream, context, flags & CU_STREAM_NON_BLOCKING != 0);
    Ok(())
}

pub fn destroy(call: &Call, handle: CUstream) -> Outcome {
    let stream = call.stream(handle);
    if !stream.is_default() {
        let _streams = captures::STREAMS.lock();
        if pools::are_used() {
            memory::lock().pools.forget_stream(stream);
        }
        captures::end(stream);
        tracker::lock().forget_stream(stream);
    }
    objects::destroy(call, handle)
}

/// What can be asked about a stream.
pub struct Description {
    pub context: CUcontext,
    pub device: CUdevice,
    pub flags: u32,
    pub priority: i32,
}

/// A question about a stream. After a fault, `answer` answers it from the record.
pub fn describe(
    call: &Call,
    handle: CUstream,
    answer: impl FnOnce(Description) -> Outcome,
) -> Outcome {
    call.forward_or(|| {
        let known =
            record::lock().get(Key::Handle(handle)).map(|entry| (entry.context, entry.kind));
        let (context, flags, priority) = match known {
            Some((context, Kind::Stream { flags, priority })) => (context, flags, priority),
            _ if call.stream(handle).is_default() => (call.context(), 0, 0),
            _ => return call.check_device(),
        };
        let device = contexts::device_of(context).ok_or(Code::INVALID_CONTEXT)?;
        let [least, greatest] = *PRIORITIES.lock();
        answer(Description { context, device, flags, priority: priority.min(least).max(greatest) })
    })
}

/// Must follow the making of a context, since a driver with a fault no longer tells.
pub fn learn_priorities(context: CUcontext) {
    let (mut least, mut greatest) = (0, 0);
    // SAFETY: the context is new, and the pointers are to live values.
    let _ = unsafe {
        contexts::within(context, || cu!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest)))
    };
    *PRIORITIES.lock() = [least, greatest];
}

pub fn get_priority_range(call: &Call, least: Out<i32>, greatest: Out<i32>) -> Outcome {
    call.forward_or(|| {
        let known = *PRIORITIES.lock();
        least.write_if_wanted(known[0]).and(greatest.write_if_wanted(known[1]))
    })
}

fn note_attribute(call: &Call, handle: CUstream, which: u32, value: CUlaunchAttributeValue) {
    let (stream, context) = (call.stream(handle), call.context());
    if stream.is_private() {
        let key = Key::Use(call.function as usize, context);
        let what = "an attribute of the default stream of a thread or of a green context";
        return losses::note(call, what, key, context);
    }
    let parent = if stream.is_default() { 0 } else { handle };
    // SAFETY: the stream is back, or null, and the pointer is to a live value.
    let set = move |_, stream| unsafe { cu!(cuStreamSetAttribute(stream, which, &value)) };
    let recipe = Recipe::new(Function::cuStreamSetAttribute, parent, set);
    objects::note_setting(call, recipe, Life::Context, [which, 0]);
}

/// The driver's own value is recorded, since the program's may be shorter than the present type.
fn read_attribute(call: &Call, handle: CUstream, which: u32) -> Option<CUlaunchAttributeValue> {
    let mut value = CUlaunchAttributeValue::default();
    // SAFETY: the stream is the program's, and the pointer is to room for any attribute.
    unsafe { cu!(cuStreamGetAttribute(call.stream(handle).handle, which, &mut value)) }.ok()?;
    Some(value)
}

pub fn set_attribute(call: &Call, stream: CUstream, which: u32) -> Outcome {
    call.forward()?;
    read_attribute(call, stream, which)
        .inspect(|&value| note_attribute(call, stream, which, value));
    Ok(())
}

pub fn copy_attributes(call: &Call, to: CUstream) -> Outcome {
    let all = || -> Vec<_> {
        (1..=CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE)
            .map(|which| (which, read_attribute(call, to, which)))
            .collect()
    };
    let before = all();
    call.forward()?;
    for (which, value) in all().into_iter().filter(|it| !before.contains(it)) {
        value.inspect(|&value| note_attribute(call, to, which, value));
    }
    Ok(())
}
