//! Sharing memory and events with other processes. A handle that is not the drop-in's goes to the
//! driver, and what that opens is not carried.

use super::call::Call;
use super::{losses, memory as allocations, objects};
use crate::carried::memory::chunks::Owner;
use crate::carried::memory::{self, Memory};
use crate::carried::record::{Key, Kind};
use crate::carried::sharing::events::{self, Page, Record};
use crate::carried::sharing::handles::{self, Handle, Subject};
use crate::carried::sharing::peers;
use crate::driver::settings::{SETTINGS, say};
use crate::driver::types::*;
use crate::driver::{Failure, Outcome, api};
use crate::locks::{Lock, Rank};
use crate::work::callbacks::{self, Callback};
use crate::work::effect::{Span, Stream};
use crate::work::notices::Question;
use crate::work::tracker;
use relight::Code;
use relight_sys::types::CU_EVENT_DISABLE_TIMING;
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

/// How often a wait for another process looks at its progress, and at whether it is alive.
const BETWEEN_LOOKS: Duration = Duration::from_micros(20);
const BETWEEN_KNOCKS: Duration = Duration::from_millis(50);

/// A handle that is opened again gives the same address, and must be closed as often.
struct Opened {
    address: usize,
    serial: u64,
    times: usize,
}

static OPENED: Lock<HashMap<(Handle, CUcontext), Opened>> = Lock::new(Rank::Clocks);

pub fn share_memory(call: &Call, handle: Out<CUipcMemHandle>, address: usize) -> Outcome {
    let Some(found) = memory::lock().chunks.find(address) else { return call.forward() };
    if !matches!(found.owner, Owner::Context(_)) {
        return Err(Code::INVALID_VALUE.into());
    }
    let reserved = Handle::new(Subject::Memory, found.start, found.serial)?.to_bytes();
    handle.write(CUipcMemHandle { reserved })
}

pub fn open_memory(call: &Call, made: Out<CUdeviceptr>, handle: CUipcMemHandle) -> Outcome {
    let Some(handle) = Handle::from_bytes(handle.reserved, Subject::Memory) else {
        return losses::make_memory(call, "memory of a process without the drop-in", made);
    };
    let context = call.context();
    if context == 0 || made.is_null() {
        return Err(if context == 0 { Code::INVALID_CONTEXT } else { Code::INVALID_VALUE }.into());
    }
    let Some(device) = allocations::kept_in(context) else {
        say("an IPC handle cannot be opened: its memory is kept, and this process's is not; give \
             --plain-memory to both processes or to neither");
        return Err(Code::NOT_SUPPORTED.into());
    };
    let (words, descriptor) = handle.open()?;
    let mut opened = OPENED.lock();
    let Memory { store, chunks, .. } = &mut *memory::lock();
    // What a context had open has gone with it.
    let is_alive =
        |it: &&mut Opened| chunks.find(it.address).is_some_and(|a| a.serial == it.serial);
    if let Some(known) = opened.get_mut(&(handle, context)).filter(is_alive) {
        known.times += 1;
        return made.write(known.address);
    }
    let [chunk_bytes, offset, bytes] = words.map(|word| word as usize);
    let part = span(offset, bytes);
    let found = chunks.open(store, context, device, descriptor.as_fd(), chunk_bytes, part)?;
    let (address, serial) = (found.start, found.serial);
    opened.insert((handle, context), Opened { address, serial, times: 1 });
    made.write(address)
}

pub fn close_memory(call: &Call, address: usize) -> Outcome {
    let Some(found) = memory::lock().chunks.find(address) else {
        return objects::release(call, Key::Allocation(address));
    };
    let mut opened = OPENED.lock();
    let is_it = |(_, it): &(_, &mut Opened)| (it.address, it.serial) == (address, found.serial);
    let (&key, known) = opened.iter_mut().find(is_it).ok_or(Code::INVALID_VALUE)?;
    known.times -= 1;
    if known.times == 0 {
        opened.remove(&key);
        drop(opened);
        let taken = memory::lock().chunks.remove(address);
        taken.inspect(|&allocation| allocations::free_taken(call, allocation));
    }
    Ok(())
}

fn without_page(error: std::io::Error) -> Failure {
    say(format_args!(
        "an event for other processes needs a shared page ({error}); raise the limit on open files"
    ));
    Code::OPERATING_SYSTEM.into()
}

/// Gives the event that `make` makes this page, which it shares with other processes.
fn make_with_page(
    call: &Call,
    (page, descriptor): (Page, OwnedFd),
    make: impl FnOnce() -> Outcome<CUevent>,
) -> Outcome {
    // Others must be able to see that whoever has recorded it is still alive.
    handles::serving()?;
    let descriptor = memory::lock().store.hold(descriptor.as_fd())?;
    match make() {
        Ok(event) => events::add(event, call.context(), page, descriptor),
        Err(failure) => {
            memory::lock().store.destroy(descriptor);
            return Err(failure);
        }
    }
    Ok(())
}

/// A call that makes an event with these flags, through `make`.
pub fn create_event(call: &Call, flags: u32, make: impl FnOnce() -> Outcome<CUevent>) -> Outcome {
    match flags & CU_EVENT_INTERPROCESS != 0 && !SETTINGS.plain_memory {
        true => make_with_page(call, Page::create().map_err(without_page)?, make),
        false => make().map(drop),
    }
}

pub fn share_event(call: &Call, handle: Out<CUipcEventHandle>, event: CUevent) -> Outcome {
    let Some(serial) = events::serial_of(event) else {
        return losses::leave(call, "an event that other processes use", event);
    };
    let reserved = Handle::new(Subject::Event, event, serial)?.to_bytes();
    handle.write(CUipcEventHandle { reserved })
}

pub fn open_event(call: &Call, made: Out<CUevent>, handle: CUipcEventHandle) -> Outcome {
    let Some(handle) = Handle::from_bytes(handle.reserved, Subject::Event) else {
        return losses::make_handle(call, "an event of a process without the drop-in", made);
    };
    let (_, descriptor) = handle.open()?;
    let page = Page::open(&descriptor).map_err(without_page)?;
    // SAFETY: the pointer is to room for a handle.
    let make = |made| unsafe { cu!(cuEventCreate(made, CU_EVENT_DISABLE_TIMING)) };
    // SAFETY: as above.
    let pass_on = || unsafe { api::cuEventCreate(made, CU_EVENT_DISABLE_TIMING) };
    let instead = Call::new(call.function, false, call.local, &pass_on);
    let kind = Kind::Event { is_timed: false };
    make_with_page(call, (page, descriptor), || {
        objects::make_or_promise(&instead, made, kind, 0, make)
    })
}

/// Lets other processes follow a record of `event`, which has just been queued on `stream`. If that
/// comes behind work that this thread has lost, they all hear of it.
#[inline]
pub fn publish_record(call: &Call, event: CUevent, stream: Stream) -> Outcome {
    extern "C" fn end(_: CUstream, code: Code, record: *mut Record) {
        // SAFETY: the box was made for this callback, which runs once.
        unsafe { Box::from_raw(record) }.end(code);
    }
    let (Some(page), Some(own)) = (events::page_of(event), peers::own()) else { return Ok(()) };
    let record = page.begin(own);
    let told = call.check_device().map_or(Ok(()), |()| tracker::tell(call.local, Question::Own));
    let queued = told.and_then(|()| {
        let data = Box::into_raw(Box::new(record.duplicate()));
        let (function, after) = (end as *const () as usize, Span::Stream(stream, 0));
        let callback = Callback { function, data: data as usize, stream: Some(0), after };
        let (stand_in, number) = callbacks::add(callback);
        // SAFETY: the stream is the program's, and the box is freed only if its callback cannot run.
        unsafe {
            cu!(cuStreamAddCallback(stream.handle, Pointer(stand_in), Pointer(number), 0))
                .inspect_err(|_| _ = callbacks::remove(number).map(|_| Box::from_raw(data)))
        }
    });
    queued.inspect_err(|failure| record.end(failure.code)).unwrap_or(());
    record.publish();
    told
}

/// The latest record of `event`, if another process has made that.
#[inline]
fn foreign_record(event: CUevent) -> Option<Record> {
    events::page_of(event)?.latest().filter(|record| Some(record.recorder()) != peers::own())
}

/// `is_thorough` asks whether the recorder is still alive too.
fn look_at(record: &Record, is_thorough: bool) -> Outcome {
    let has_ended = is_thorough && record.ending().is_none() && record.recorder().has_ended();
    let why = match record.ending() {
        Some(Code::SUCCESS) => return Ok(()),
        None if !has_ended => return Err(Code::NOT_READY.into()),
        None => "that process has ended".into(),
        Some(code) => format!("that process lost it to {code}"),
    };
    say(format_args!("an event follows work of another process, and {why}; have it done again"));
    // The fault's own code would say that this process has one.
    Err(Code::ILLEGAL_STATE.into())
}

/// Fails unless the work of other processes before `event` has finished.
#[inline]
pub fn query_others(event: CUevent) -> Outcome {
    foreign_record(event).map_or(Ok(()), |record| look_at(&record, true))
}

/// Waits for the work of other processes before `event`. A stream's wait is done here too, on the
/// host, since a stream could neither fail nor give up on a process that has ended.
#[inline]
pub fn await_others(call: &Call, event: CUevent) -> Outcome {
    let Some(record) = foreign_record(event) else { return Ok(()) };
    let mut knocked = Instant::now();
    call.local.shared.waiting(|| {
        loop {
            let is_due = knocked.elapsed() > BETWEEN_KNOCKS;
            knocked = if is_due { Instant::now() } else { knocked };
            match call.check_device().and_then(|()| look_at(&record, is_due)) {
                Err(failure) if failure.code == Code::NOT_READY => {
                    std::thread::sleep(BETWEEN_LOOKS)
                }
                outcome => return outcome,
            }
        }
    })
}
