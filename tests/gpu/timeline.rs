//! The timeline and its deadlines, against the real driver's ways of blocking.

use crate::{driver, figure, open};
use relight::Isolation::{Private, Shared};
use relight::{Context, Deadline, Error, Overdue};
use std::time::{Duration, Instant};
use support::common::*;
use support::timeline as checks;

const PTX_HEADER: &str = ".version 7.0\n.target sm_70\n.address_size 64\n";

pub fn whoever_sees_stopped_work_finish_is_told() {
    checks::whoever_sees_stopped_work_finish_is_told(&open(Private).0);
    checks::whoever_sees_stopped_work_finish_is_told(&open(Shared).0);
}

pub fn a_kernel_that_outlasts_its_flag_does_not_leave_it_up() {
    checks::a_kernel_that_outlasts_its_flag_does_not_leave_it_up(&open(Shared).0);
}

pub fn a_busy_stream_holds_up_no_allocation() {
    checks::a_busy_stream_holds_up_no_allocation(&open(Private).0, |kit| kit.spin(LONG).unwrap());
}

pub fn finished_streams_are_given_back() {
    let (context, _) = open(Private);
    let before = context.free_memory().unwrap();
    checks::finished_streams_are_given_back(&context, 10_000);
    let taken = before.saturating_sub(context.free_memory().unwrap()) >> 20;
    figure(format!("{taken} MiB of device memory taken"));
    assert!(taken < 256);
}

pub fn ordered_streams_see_each_others_writes() {
    let builder = Context::builder(&driver()).isolation(Private).order_streams(true);
    checks::ordered_streams_see_each_others_writes(&builder.build().unwrap());
}

pub fn a_private_context_refuses_memory_of_the_shared_copy() {
    checks::a_private_context_refuses_memory_of_the_shared_copy(&open(Private).0, &open(Shared).0);
}

pub fn a_blocking_launch_is_killed() {
    // SAFETY: the process has no other thread yet.
    unsafe { std::env::set_var("CUDA_LAUNCH_BLOCKING", "1") };
    let (context, kit) = open(Private);
    let hang = || kit.spin(LONG).and_then(|()| kit.stream.synchronize());
    assert_eq!(overdue(Deadline::after(Duration::from_millis(200)).scope(hang)), Overdue::Killed);
    context.recover().unwrap();
    assert_works(&context);
}

pub fn a_slow_compilation_times_out_and_the_context_survives() {
    let (context, kit) = open(Private);
    // The process's number keeps it out of the driver's cache.
    let (nonce, divisions) = (std::process::id(), "div.rn.f64 %x, %y, %x;\n".repeat(3000));
    let ptx = format!(
        "{PTX_HEADER}.entry slow{nonce}(.param .u64 at) {{ .reg .f64 %x, %y; .reg .u64 %at;
         ld.param.u64 %at, [at]; ld.f64 %x, [%at]; ld.f64 %y, [%at+8];
         {divisions} st.f64 [%at], %x; ret; }}"
    );
    let (deadline, start) = (Deadline::after(Duration::from_millis(100)), Instant::now());
    kit.stream.fill(&kit.cell, 0).unwrap();
    assert_eq!(overdue(deadline.scope(|| context.load_module(&ptx))), Overdue::StillRunning);
    figure(format!("gave up after {:.1?}", start.elapsed()));
    assert_eq!(kit.echo(1).unwrap(), 1);
}

pub fn the_longest_names_do_not_crash_the_compiler() {
    let ((context, kit), name) = (open(Private), "a".repeat(24 << 10));
    let load = |name: &str| {
        let body = format!(".reg .b32 %r; mov.u32 %r, {name}; call {name}; bra {name};");
        let ptx = format!("{PTX_HEADER}.entry k() {{ {body} ret; }}");
        on_another_thread(|| context.load_module(ptx))
    };
    assert!(matches!(load(&name), Err(Error::Module { .. })));
    assert_invalid(load(&"a".repeat(200_000)), "shorten it");
    let name = "a".repeat(1 << 20);
    // SAFETY: it compiles.
    let module = unsafe { context.load_binary(format!("{PTX_HEADER}.entry {name}() {{ ret; }}")) };
    assert_eq!(module.as_ref().unwrap().function(&name).unwrap().name().len(), name.len());
    assert!(module.unwrap().function(&name[1..]).is_err());
    assert_eq!(kit.echo(1).unwrap(), 1);
}
