//! Living beside a host runtime.

use crate::Lab;
use relight::Isolation::{Private, Shared};
use relight::sys::*;
use relight::{Action, Cause, Code, Context, Error, OnTimeout};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use support::common::*;

/// A runtime that has the primary context current, with a stream and a buffer.
pub struct Runtime<'a> {
    api: &'a Api,
    pub context: CUcontext,
    stream: CUstream,
    buffer: u64,
}

impl<'a> Runtime<'a> {
    pub fn start(lab: &'a Lab) -> Runtime<'a> {
        let api = lab.driver.shared_api().unwrap();
        let (mut context, mut stream, mut buffer) = (null_mut(), null_mut(), 0);
        // SAFETY: each pointer is to a live value.
        unsafe {
            api.cuDevicePrimaryCtxRetain(&mut context, 0)
                .and(api.cuCtxSetCurrent(context))
                .unwrap();
            api.cuStreamCreateWithPriority(&mut stream, 1, 0)
                .and(api.cuMemAlloc_v2(&mut buffer, 8))
                .unwrap();
            api.cuMemsetD8Async(buffer, 1, 8, stream).and(api.cuStreamSynchronize(stream)).unwrap();
        }
        Runtime { api, context, stream, buffer }
    }

    pub fn is_current(&self) -> bool {
        let mut current = null_mut();
        // SAFETY: the pointer is to a live value.
        unsafe { self.api.cuCtxGetCurrent(&mut current) }.unwrap();
        current == self.context
    }

    fn read(&self) -> u64 {
        let mut value = 0u64;
        // SAFETY: both sides have eight bytes.
        unsafe {
            self.api.cuMemcpyDtoHAsync_v2((&raw mut value).cast(), self.buffer, 8, self.stream)
        }
        .unwrap();
        value
    }

    fn borrowed(&self, lab: &Lab) -> Context {
        // SAFETY: the runtime keeps its reference throughout.
        unsafe { lab.builder(Shared).borrowed(self.context) }.build().unwrap()
    }
}

#[test]
fn the_hosts_context_is_current_after_every_call_and_its_things_are_untouched() {
    let lab = Lab::new();
    let host = Runtime::start(&lab);
    let before = lab.sim.device_bytes();
    let kinds = [lab.builder(Shared), lab.builder(Shared).primary(), lab.builder(Private)];
    for context in kinds.iter().map(|kind| kind.build().unwrap()).chain([host.borrowed(&lab)]) {
        assert!(host.is_current());
        assert_works(&context);
        assert!(host.is_current());
        assert!(context.alloc::<u8>(1 << 40).is_err() && host.is_current());
        let panicking = || context.with_raw::<()>(|_| std::panic::resume_unwind(Box::new(())));
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err()
                && host.is_current()
        );
        assert!(context.probe().action == Action::Continue && host.is_current());
        assert!(context.renew().is_ok() && context.close().unwrap().finished && host.is_current());
    }
    assert_eq!((host.read(), lab.sim.device_bytes()), (0x0101_0101_0101_0101, before));
    // SAFETY: this is the runtime's own reference, which must be the only one left.
    unsafe { host.api.cuDevicePrimaryCtxRelease_v2(0) }.unwrap();
    assert_eq!(lab.sim.device_bytes(), 0);
}

#[test]
fn a_hosts_stream_and_memory_can_be_used_and_are_never_freed() {
    let lab = Lab::new();
    let host = Runtime::start(&lab);
    let context = host.borrowed(&lab);
    // SAFETY: the runtime keeps both alive.
    let (stream, buffer) = unsafe {
        (context.borrow_stream(host.stream), context.borrow_memory::<u64>(host.buffer, 1))
    };
    stream.unwrap().fill(&buffer.unwrap(), 77).unwrap();
    assert_eq!(context.close().unwrap().leaked, [""; 0]);
    assert_eq!(host.read(), 77);
}

#[test]
fn a_fault_in_a_borrowed_context_gets_a_verdict_and_no_destruction() {
    let lab = Lab::new();
    let host = Runtime::start(&lab);
    let context = host.borrowed(&lab);
    Kit::new(&context).unwrap().fault().unwrap_err();
    assert_eq!(context.probe().action, Action::NewProcess);
    assert!(matches!(context.recover(), Err(Error::Unrecovered(_))) && host.is_current());
    assert_eq!(
        lab.sim.calls_to("cuCtxDestroy_v2") + lab.sim.calls_to("cuDevicePrimaryCtxReset_v2"),
        0
    );
}

#[test]
fn a_borrowed_context_that_was_closed_is_never_used_again() {
    let lab = Lab::new();
    let host = Runtime::start(&lab);
    let context = host.borrowed(&lab);
    context.close().unwrap();
    let calls = lab.sim.calls();
    for refused in [context.recover(), context.renew()] {
        assert_has(refused.unwrap_err(), "borrow");
    }
    assert_eq!(lab.sim.calls(), calls);
}

#[test]
fn the_per_thread_stream_cannot_be_borrowed() {
    let lab = Lab::new();
    let context = Runtime::start(&lab).borrowed(&lab);
    // SAFETY: the handle is the driver's own name for that stream.
    assert_invalid(unsafe { context.borrow_stream(2 as CUstream) }, "thread");
}

#[test]
fn a_scope_binds_the_context_once_and_gives_the_thread_back() {
    let lab = Lab::new();
    let (host, (context, kit)) = (Runtime::start(&lab), lab.open(Shared));
    let bindings = lab.sim.calls_to("cuCtxSetCurrent");
    assert_eq!(
        context.while_current(|| (kit.echo(4).unwrap(), host.is_current())).unwrap(),
        (4, false)
    );
    assert_eq!(lab.sim.calls_to("cuCtxSetCurrent"), bindings);
    assert!(host.is_current());
    // Another library takes the thread over, and then the context is closed within the scope.
    let disturbed = context.while_current(|| {
        let before = context.inventory();
        let made = (context.alloc::<u8>(64).unwrap(), context.create_stream().unwrap());
        // SAFETY: the host's context is alive.
        unsafe { host.api.cuCtxSetCurrent(host.context) }.unwrap();
        drop(made);
        assert_eq!(context.inventory(), before);
        (kit.echo(5).unwrap(), context.close().unwrap().finished)
    });
    assert_eq!((disturbed.unwrap(), host.is_current()), ((5, true), true));
    let error = context.while_current(|| ()).unwrap_err();
    assert_eq!(error.reason(), "this belongs to a context that was torn down");
}

#[test]
fn someone_elses_reset_of_the_primary_context_is_noticed() {
    let lab = Lab::new();
    let context = lab.builder(Shared).primary().build().unwrap();
    let (kit, raw) = (Kit::new(&context).unwrap(), context.as_raw().unwrap());
    // SAFETY: no call is in flight.
    unsafe { lab.driver.shared_api().unwrap().cuDevicePrimaryCtxReset_v2(0) }.unwrap();
    let host = Runtime::start(&lab);
    assert_eq!(host.context, raw);
    assert_eq!(kit.echo(1).unwrap_err().fault().unwrap().cause, Cause::Reset);
    assert_eq!(context.probe().action, Action::NewContext);
    context.recover().unwrap();
    assert_works(&context);
    assert_eq!(host.read(), 0x0101_0101_0101_0101);
}

#[test]
fn the_primary_context_is_reset_only_on_request() {
    let lab = Lab::new();
    let context = lab.builder(Shared).primary().build().unwrap();
    Runtime::start(&lab);
    // SAFETY: the runtime is not used again.
    unsafe {
        assert_invalid(lab.open(Private).0.reset_primary(), "not the shared primary");
        context.reset_primary().unwrap();
    }
    assert_eq!(lab.sim.device_bytes(), 0);
    context.recover().unwrap();
    assert_works(&context);
}

#[test]
fn probes_and_waits_leave_a_hosts_capture_intact() {
    let lab = Lab::new();
    let host = Runtime::start(&lab);
    let context = host.borrowed(&lab);
    // SAFETY: the runtime's handles are alive, and the pointer is to a live value.
    unsafe {
        let stream = context.borrow_stream(host.stream).unwrap();
        host.api.cuStreamBeginCapture_v2(host.stream, CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(context.probe().action, Action::Continue);
                assert_works(&context);
                assert!(stream.synchronize_by(&soon().on_timeout(OnTimeout::Leave)).is_err());
            });
        });
        host.api.cuStreamEndCapture(host.stream, &mut null_mut()).unwrap();
    }
}

#[test]
fn any_function_can_be_called_and_its_result_is_judged() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let synchronize = |api: &Api| {
        let address =
            api.symbol(c"cuCtxSynchronize").ok_or(CallError::missing("cuCtxSynchronize"))?;
        // SAFETY: that is the function's signature.
        let function: unsafe extern "C" fn() -> Code = unsafe { std::mem::transmute(address) };
        // SAFETY: it takes no arguments.
        CallError::check("cuCtxSynchronize", unsafe { function() })
    };
    context.with_raw(synchronize).unwrap();
    kit.stream.with_raw("a library call", |_, _| Ok(())).and(kit.put_at(8, 1)).unwrap();
    let error = context.with_raw(synchronize).unwrap_err();
    let fault = error.fault().unwrap();
    assert_eq!((&*fault.call, &*fault.suspects[0].kernel), ("cuCtxSynchronize", "a library call"));
    assert!(kit.stream.as_raw().is_err());
}

#[test]
fn foreign_resources_are_cleaned_up_once_and_the_latest_first() {
    let lab = Lab::new();
    let ((context, _kit), order) = (lab.open(Shared), Arc::new(Mutex::new(Vec::new())));
    let track = |number| {
        let order = order.clone();
        let clean_up = move |_: &Api| {
            order.lock().unwrap().push(number);
            if number == 3 { std::panic::resume_unwind(Box::new(())) } else { Ok(()) }
        };
        context.track(clean_up).unwrap()
    };
    let (first, second) = (track(1), track(2));
    drop(first);
    let later = (track(3), track(4));
    assert_has(context.close().unwrap().steps[0].error.as_ref().unwrap(), "panicked");
    drop((second, later));
    assert_eq!(*order.lock().unwrap(), [1, 4, 3, 2]);
}
