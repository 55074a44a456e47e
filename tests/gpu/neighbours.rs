//! Beside a host that uses the shared copy directly.

use crate::{driver, open};
use relight::sys::*;
use relight::{Action, Cause, Context, Error, Isolation};
use std::ptr::null_mut;
use support::common::*;
use support::fork::assert_in_fork;

fn current(api: &Api) -> CUcontext {
    let mut context = null_mut();
    // SAFETY: the pointer is to a live value.
    unsafe { api.cuCtxGetCurrent(&mut context) }.unwrap();
    context
}

/// Makes the primary context current, and a stream in it, as the runtime API does.
fn become_host(api: &Api) -> (CUcontext, CUstream) {
    let (mut context, mut stream) = (null_mut(), null_mut());
    // SAFETY: each pointer is to a live value.
    unsafe {
        api.cuDevicePrimaryCtxRetain(&mut context, 0).unwrap();
        api.cuCtxSetCurrent(context).unwrap();
        api.cuStreamCreateWithPriority(&mut stream, 0, 0).unwrap();
    }
    (context, stream)
}

pub fn launches_and_frees_go_to_their_own_context_when_the_host_has_taken_a_scope_over() {
    let driver = driver();
    let (api, (context, kit)) = (driver.shared_api().unwrap(), open(Isolation::Shared));
    let in_scope = || {
        let (before, made) =
            (context.inventory(), (context.alloc::<u8>(1 << 30), context.create_stream()));
        let (host, _) = become_host(api);
        assert_eq!((kit.echo(5).unwrap(), current(api)), (5, host));
        drop((made.0.unwrap(), made.1.unwrap()));
        assert_eq!((context.inventory(), current(api)), (before, host));
    };
    context.while_current(in_scope).unwrap();
}

pub fn the_hosts_context_and_buffers_are_untouched() {
    let (driver, mut address, mut found) = (driver(), 0, 0u32);
    let api = driver.shared_api().unwrap();
    let (host, stream) = become_host(api);
    // SAFETY: the buffer holds one word, and the host's context outlives the borrowed one.
    let borrowed = unsafe {
        api.cuMemAlloc_v2(&mut address, 4).unwrap();
        api.cuMemsetD32Async(address, 77, 1, stream).unwrap();
        Context::builder(&driver).borrowed(host)
    };
    let builder = || Context::builder(&driver);
    for builder in
        [builder(), builder().isolation(Isolation::Shared), builder().primary(), borrowed]
    {
        let context = builder.build().unwrap();
        let steps: [&dyn Fn(); 6] = [
            &|| assert_works(&context),
            &|| assert!(context.alloc::<u8>(1 << 46).is_err()),
            &|| assert_eq!(context.probe().action, Action::Continue),
            &|| {
                let is_private = context.isolation() == Isolation::Private;
                assert!(!is_private || Kit::new(&context).unwrap().fault().is_err());
            },
            &|| assert!(context.renew().is_ok()),
            &|| assert!(context.close().unwrap().finished),
        ];
        for step in steps {
            step();
            assert_eq!(current(api), host);
        }
    }
    // SAFETY: both sides hold one word. The host's one reference is its own to release.
    unsafe {
        api.cuMemcpyDtoHAsync_v2((&raw mut found).cast(), address, 4, stream).unwrap();
        api.cuStreamSynchronize(stream).unwrap();
        api.cuDevicePrimaryCtxRelease_v2(0).unwrap();
        assert!(api.cuDevicePrimaryCtxRelease_v2(0).is_err(), "a reference was left");
    }
    assert_eq!(found, 77);
}

pub fn a_probe_leaves_another_threads_capture_intact() {
    let driver = driver();
    let (api, context) = (driver.shared_api().unwrap(), Context::builder(&driver).primary());
    let ((_, stream), context) = (become_host(api), context.build().unwrap());
    let (kit, mut graph, mut executable) = (Kit::new(&context).unwrap(), null_mut(), null_mut());
    // SAFETY: the handles are alive, and the fill is of the kit's cell.
    unsafe {
        api.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        api.cuMemsetD8Async(kit.cell.address(), 1, 16, stream).unwrap();
        let probe =
            || (context.probe().action, kit.echo(5).unwrap(), context.synchronize().is_ok());
        let found = on_another_thread(probe);
        assert_eq!(found, (Action::Continue, 5, true));
        api.cuStreamEndCapture(stream, &mut graph).unwrap();
        api.cuGraphInstantiateWithFlags(&mut executable, graph, 0).unwrap();
        api.cuGraphLaunch(executable, stream).unwrap();
        api.cuStreamSynchronize(stream).unwrap();
    }
    assert_eq!(kit.stream.to_vec(&kit.cell).unwrap(), [0x0101_0101_0101_0101; 2]);
}

pub fn a_reset_of_the_primary_context_is_noticed() {
    let driver = driver();
    let (api, context) = (driver.shared_api().unwrap(), Context::builder(&driver).primary());
    let ((before, _), context) = (become_host(api), context.build().unwrap());
    let kit = Kit::new(&context).unwrap();
    // SAFETY: nothing of the host's is used again.
    unsafe { api.cuDevicePrimaryCtxReset_v2(0) }.unwrap();
    assert_eq!(become_host(api).0, before);
    // A second context takes the addresses that the first one's things had.
    let newcomer = Context::builder(&driver).primary().build().unwrap();
    let theirs = Kit::new(&newcomer).unwrap();
    assert_eq!(kit.echo(1).unwrap_err().fault().unwrap().cause, Cause::Reset);
    context.recover().unwrap();
    assert_works(&context);
    assert_eq!(theirs.echo(2).unwrap(), 2);
}

pub fn a_forked_child_spares_the_copies_of_its_parent() {
    let (context, _) = open(Isolation::Private);
    context.renew().unwrap();
    let kit = Kit::new(&context).unwrap();
    assert_in_fork(|| matches!(kit.echo(1), Err(Error::Forked)));
    assert_eq!(kit.echo(2).unwrap(), 2);
}
