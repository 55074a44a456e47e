//! Faults, health, stale handles and recovery.

use crate::{BOTH, Lab};
use relight::Isolation::{Private, Shared};
use relight::sim::{Injection, Profile};
use relight::sys::*;
use relight::{Action, Cause, Code, Context, CopyError, Driver, Error, Recovery};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use support::common::*;

fn names(report: &Recovery) -> Vec<&str> {
    report.steps.iter().map(|step| &*step.name).collect()
}

#[track_caller]
fn unrecovered(context: &Context) -> Box<Recovery> {
    match context.recover() {
        Err(Error::Unrecovered(report)) => report,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_lack_of_room_on_the_host_is_not_put_down_to_the_gpu() {
    for (function, part) in [
        ("cuInit", "host's address space"),
        ("cuMemAddressReserve", "host's address space"),
        ("cuMemHostRegister_v2", "host memory"),
        ("cuMemAlloc_v2", "device memory"),
    ] {
        let lab = Lab::new();
        lab.sim.inject(Injection::new(Code::OUT_OF_MEMORY).at(function).forever());
        let made = lab.builder(Private).build().and_then(|context| {
            let durable = relight::DurableBuffer::<u8>::new(&context, 1)?;
            durable.attach(&context, relight::Access::ReadOnly).map(drop)
        });
        assert_has(made.unwrap_err(), part);
    }
}

#[test]
fn loading_a_driver_starts_nothing() {
    let lab = Lab::new();
    assert_eq!(lab.driver.version().unwrap().to_string(), "13.0");
    assert_eq!(lab.sim.calls_to("cuInit"), 0);
    assert_eq!(lab.driver.devices().unwrap()[0].name, "Simulated GPU");
    assert_eq!(lab.sim.private_copies(), 0);
}

#[test]
fn a_private_context_comes_back_after_a_fault() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    assert_eq!(kit.fault().unwrap_err().code(), Some(Code::ILLEGAL_ADDRESS));
    assert_eq!(context.probe().action, Action::NewDriverCopy);
    let before = context.generation();
    let report = context.recover().unwrap();
    assert_eq!(names(&report), ["copy", "init", "create", "canary", "free", "retire"]);
    assert_eq!(report.steps[4].code, Code::ILLEGAL_ADDRESS);
    assert_eq!(report.teardown.unwrap().leaked, [""; 0]);
    assert!(context.is_healthy() && context.generation() > before && context.fault().is_none());
    assert_works(&context);
    assert_eq!(lab.sim.private_copies(), 1);
}

#[test]
fn the_shared_copy_of_driver_580_is_reported_as_finished() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    kit.fault().unwrap_err();
    assert_eq!(context.probe().action, Action::NewProcess);
    let report = unrecovered(&context);
    assert_eq!(names(&report), ["free", "destroy", "init", "create"]);
    assert_eq!(
        (report.verdict.action, report.verdict.code),
        (Action::NewProcess, Some(Code::ILLEGAL_ADDRESS))
    );
    assert!(!context.is_healthy());
    assert_works(&lab.open(Private).0);
}

#[test]
fn an_old_driver_recovers_because_teardown_frees_first() {
    let lab = Lab::with(Profile::OldDriver);
    let (context, kit) = lab.open(Shared);
    kit.fault().unwrap_err();
    assert_eq!(context.probe().action, Action::NewContext);
    assert_eq!(names(&context.recover().unwrap()), ["free", "destroy", "init", "create", "canary"]);
    assert_works(&context);
}

#[test]
fn an_old_driver_is_finished_by_memory_that_was_not_tracked() {
    let lab = Lab::with(Profile::OldDriver);
    let context = lab.builder(Shared).patience(Duration::ZERO).build().unwrap();
    // SAFETY: the pointer is to a live integer.
    context.with_raw(|api| unsafe { api.cuMemAlloc_v2(&mut 0, 64) }).unwrap();
    Kit::new(&context).unwrap().fault().unwrap_err();
    assert_eq!(unrecovered(&context).verdict.code, Some(Code::UNKNOWN));
}

#[test]
fn running_out_of_memory_is_not_sticky() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Shared);
    let error = context.alloc::<u8>(1 << 40).unwrap_err();
    assert_eq!((error.code(), error.is_sticky()), (Some(Code::OUT_OF_MEMORY), false));
    assert_eq!(context.probe().action, Action::Continue);
}

#[test]
fn an_allocation_that_fails_after_a_fault_is_never_out_of_memory() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    kit.put_at(8, 1).unwrap();
    lab.sim.inject(Injection::new(Code::OUT_OF_MEMORY).at("cuMemAlloc_v2"));
    let error = context.alloc::<u8>(1).unwrap_err();
    assert_eq!((error.code(), error.is_sticky()), (Some(Code::ILLEGAL_ADDRESS), true));
}

#[test]
fn the_second_query_decides_whatever_the_code() {
    for code in [Code::EXTERNAL_DEVICE, Code::UNKNOWN, Code(4242)] {
        let lab = Lab::new();
        let (context, _kit) = lab.open(Private);
        lab.sim.inject(Injection::new(code).at("cuMemAlloc_v2").forever());
        assert!(!context.alloc::<u8>(1).unwrap_err().is_sticky());
        lab.sim.inject(Injection::new(code).at("cuStreamQuery"));
        assert_eq!(context.alloc::<u8>(1).unwrap_err().fault().unwrap().code, Some(code));
    }
}

#[test]
fn a_fault_names_the_line_that_noticed_and_the_launches_since_the_last_clean_wait() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    kit.echo(1).unwrap();
    kit.launch_nothing().unwrap();
    let (launched, line) = (kit.put_at(8, 1), line!());
    let error = launched.and(kit.stream.synchronize()).unwrap_err();
    let fault = error.fault().unwrap();
    let kernels: Vec<_> = fault.suspects.iter().map(|suspect| &*suspect.kernel).collect();
    assert_eq!((kernels, &*fault.call), (vec!["work_nothing", "work_put"], "cuStreamQuery"));
    assert_has(&fault.suspects[1].location, &format!("recovery.rs:{line}:"));
    assert_has(&fault.location, &format!("recovery.rs:{}:", line + 1));
    assert_has(fault.driver_log.as_ref().unwrap(), "faulted");
}

#[test]
fn only_the_latest_suspects_are_listed() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    (0..39).try_for_each(|_| kit.launch_nothing()).unwrap();
    let error = kit.fault().unwrap_err();
    assert_eq!(
        (error.fault().unwrap().suspects.len(), error.fault().unwrap().earlier_suspects),
        (16, 24)
    );
}

#[test]
fn a_device_that_is_unavailable_after_a_watchdog_reset_is_waited_for() {
    for (isolation, code) in BOTH.into_iter().zip([Code::UNKNOWN, Code::DEVICE_UNAVAILABLE]) {
        let lab = Lab::with(Profile::Watchdog { code, attempts: 4 });
        let (context, kit) = lab.open(isolation);
        let error = kit.spin(LONG).and(kit.stream.synchronize()).unwrap_err();
        assert_eq!(error.code(), Some(Code::LAUNCH_TIMEOUT));
        let report = context.recover().unwrap();
        assert_eq!(
            report.steps.iter().filter(|step| step.name == "create" && step.code == code).count(),
            4
        );
        assert!(names(&report).contains(&"wait"));
        assert_works(&context);
    }
}

#[test]
fn a_device_that_stays_unavailable_gets_a_verdict_to_wait() {
    for code in [Code::UNKNOWN, Code::DEVICE_UNAVAILABLE] {
        let lab = Lab::with(Profile::Watchdog { code, attempts: u32::MAX });
        let context = lab.builder(Shared).patience(Duration::from_millis(50)).build().unwrap();
        let kit = Kit::new(&context).unwrap();
        kit.spin(LONG).and(kit.stream.synchronize()).unwrap_err();
        assert_eq!(context.probe().action, Action::Wait);
        let verdict = unrecovered(&context).verdict;
        assert_eq!((verdict.action, verdict.code), (Action::Wait, Some(code)));
        assert!(lab.sim.calls_to("cuCtxCreate_v2") < 10);
    }
}

#[test]
fn garbage_without_an_error_fails_the_canary() {
    for isolation in BOTH {
        let lab = Lab::with(Profile::Garbage);
        let (bystander, _) = lab.open(Private);
        let (context, kit) = lab.open(isolation);
        kit.fault().unwrap_err();
        let verdict = unrecovered(&context).verdict;
        assert_eq!(verdict.action, Action::CallOperator);
        assert_has(verdict.reason, "wrong answer");
        assert_eq!(bystander.probe().action, Action::CallOperator);
        assert_eq!(bystander.fault().unwrap().cause, Cause::WrongAnswer);
    }
}

#[test]
fn the_canary_covers_every_multiprocessor() {
    let lab = Lab::new();
    lab.sim.set_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132);
    assert_eq!(lab.open(Private).0.canary().unwrap(), 132);
}

#[test]
fn a_canary_that_does_not_run_cannot_pass_on_its_last_answer() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    lab.sim.inject(Injection::new(Code::SUCCESS).at("cuLaunchKernel"));
    assert_eq!(context.canary().unwrap_err().fault().unwrap().cause, Cause::WrongAnswer);
}

#[test]
fn ten_thousand_objects_drop_during_a_panic_with_one_root_cause() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    let buffers: Vec<_> = (0..10_000).map(|_| context.alloc::<u8>(16).unwrap()).collect();
    let error = kit.fault().unwrap_err();
    let calls = lab.sim.calls();
    let dropping = std::panic::AssertUnwindSafe(buffers);
    let panic = std::panic::catch_unwind(move || {
        let _held = dropping;
        std::panic::resume_unwind(Box::new("the first panic"))
    });
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"the first panic"));
    assert_eq!((error.fault().unwrap().follow_on_errors(), lab.sim.calls()), (10_000, calls));
    assert_eq!(context.close().unwrap().inventory.objects["memory"], 10_002);
    assert_eq!(lab.sim.device_bytes(), 0);
}

#[test]
fn health_turns_bad_for_every_thread_stays_bad_and_notifies_once() {
    let (lab, notices) = (Lab::new(), Arc::new(AtomicUsize::new(0)));
    let counter = notices.clone();
    let context =
        lab.builder(Private).on_fault(move |_| _ = counter.fetch_add(1, SeqCst)).build().unwrap();
    let (kit, host) = (Kit::new(&context).unwrap(), context.alloc_host::<u8>(4).unwrap());
    kit.put_at(8, 1).unwrap();
    let errors: Vec<Error> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|_| scope.spawn(|| kit.stream.to_vec(&kit.cell))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap_err()).collect()
    });
    assert!(
        errors.iter().all(|error| Arc::ptr_eq(error.fault().unwrap(), &context.fault().unwrap()))
    );
    let calls = lab.sim.calls();
    assert!(!context.is_healthy() && host.as_slice().unwrap_err().is_sticky());
    assert!(kit.stream.to_vec(&kit.cell).is_err() && !context.is_healthy());
    assert_eq!((notices.load(SeqCst), lab.sim.calls()), (1, calls));
}

#[test]
fn a_fault_reaches_siblings_on_the_shared_copy_only_where_the_driver_poisons_them() {
    for (profile, survives) in [(Profile::Driver580, false), (Profile::OldDriver, true)] {
        let lab = Lab::with(profile);
        let (first, sibling, private) = (lab.open(Shared), lab.open(Shared), lab.open(Private));
        first.1.fault().unwrap_err();
        assert_eq!((sibling.0.is_healthy(), private.0.is_healthy()), (survives, true));
    }
}

#[test]
fn a_stale_handle_never_reaches_the_driver_though_its_address_is_reused() {
    let lab = Lab::new();
    let (context, old) = lab.open(Private);
    let address = old.cell.address();
    context.renew().unwrap();
    let new = Kit::new(&context).unwrap();
    assert_eq!(new.cell.address(), address);
    let calls = lab.sim.calls();
    // SAFETY: the kernel does nothing.
    let cached = unsafe { new.stream.launch(&old.nothing).run() };
    for result in
        [cached, old.launch_nothing(), old.stream.synchronize(), new.stream.fill(&old.cell, 0)]
    {
        assert!(matches!(result, Err(Error::Stale { fault: None, .. })), "{result:?}");
    }
    drop(old);
    assert_eq!(lab.sim.calls(), calls);
    assert_eq!(new.echo(5).unwrap(), 5);
}

#[test]
fn live_handles_do_not_keep_a_dropped_context_alive() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    drop(context);
    assert_eq!((lab.sim.device_bytes(), lab.sim.private_copies()), (0, 0));
    assert!(matches!(kit.echo(1), Err(Error::Stale { .. })));
}

#[test]
fn many_threads_may_ask_for_one_recovery() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    kit.fault().unwrap_err();
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| context.recover().unwrap())));
    assert_eq!(lab.sim.calls_to("cuCtxCreate_v2"), 2);
}

#[test]
fn a_missing_function_fails_only_the_call_that_needs_it() {
    let lab = Lab::new();
    lab.sim.remove_function("cuMemPoolCreate");
    let (context, kit) = lab.open(Private);
    assert!(matches!(context.create_pool(0), Err(Error::Missing { call: "cuMemPoolCreate", .. })));
    assert_eq!(kit.echo(3).unwrap(), 3);
}

#[test]
fn private_isolation_is_refused_with_the_reason_and_never_changed() {
    let lab = Lab::new();
    lab.sim.forbid_private_copies();
    let error = Context::new(&lab.driver, Private).unwrap_err();
    assert!(matches!(error, Error::Copy(CopyError::Unsupported(_))));
    assert_eq!(lab.sim.calls_to("cuInit"), 0);
}

#[test]
fn in_exclusive_mode_the_old_owner_goes_before_its_replacement_starts() {
    let lab = Lab::new();
    lab.sim.set_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 3);
    let (context, kit) = lab.open(Private);
    let busy = Context::new(&Driver::simulated(&lab.sim), Shared).unwrap_err();
    assert_eq!(lab.driver.diagnose(&busy, Shared).action, Action::Wait);
    kit.fault().unwrap_err();
    assert_eq!(
        names(&context.recover().unwrap()),
        ["free", "retire", "copy", "init", "create", "canary"]
    );
}

#[test]
fn with_room_for_one_context_the_old_one_makes_way() {
    let lab = Lab::new();
    lab.sim.set_memory(100 << 20);
    let (context, kit) = lab.open(Private);
    kit.fault().unwrap_err();
    context.recover().unwrap();
    assert_works(&context);
}

#[test]
fn a_recovering_mps_server_is_waited_for() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    kit.fault().unwrap_err();
    lab.sim.inject(Injection::new(Code::MPS_SERVER_NOT_READY).at("cuInit").times(3));
    context.recover().unwrap();
    assert_works(&context);
}
