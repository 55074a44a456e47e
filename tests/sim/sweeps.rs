//! Fails every driver call of a whole life in turn, in every way.

use crate::Lab;
use crate::embedding::Runtime;
use relight::Isolation::{Private, Shared};
use relight::sim::{Injection, Profile};
use relight::{
    Access, Code, Context, ContextBuilder, DurableBuffer, DurableHost, Result, Teardown,
};
use relight::{CachePreference, Copy2d, Limit};
use std::time::Duration;
use support::common::*;

/// One code of each class, and an unknown one.
const CODES: [u32; 8] = [600, 1, 2, 46, 709, 700, 999, 4242];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Private,
    Owned,
    Primary,
    Borrowed,
}

/// What a life does with its context. A sweep's time grows with the square of its calls, so they
/// are shared out among several.
type Work = fn(&Context, &Kit) -> Result<()>;

fn use_resources(context: &Context, kit: &Kit) -> Result<()> {
    assert_eq!(kit.echo(3)?, 3);
    let (mut host, pool) = (context.alloc_host::<u64>(2)?, context.create_pool(0)?);
    let pooled = kit.stream.alloc_from(&pool, 2)?;
    kit.stream.fill(&pooled, 0x0102)?;
    kit.stream.copy_to_host(&mut host, &pooled)?;
    assert_eq!(host.as_slice()?, [0x0102; 2]);
    kit.stream.free(pooled)?;
    kit.stream.wait_event(&kit.stream.record_event()?)?;
    let mut graph = context.capture(|recording| recording.fill(&kit.cell, 0))?;
    // SAFETY: the buffer is still held.
    unsafe { kit.stream.replay(&mut graph) }?;
    let _attached = (
        DurableBuffer::<u8>::new(context, 1)?.attach(context, Access::ReadWrite)?,
        DurableHost::<u8>::new(1)?.attach(context)?,
        kit.stream.stop_flag()?,
    );
    context.synchronize()
}

fn use_copies_and_branches(context: &Context, kit: &Kit) -> Result<()> {
    let (stream, mut host) = (&kit.stream, context.alloc_host::<u64>(3)?);
    let (zeros, branch) = (stream.alloc_zeroed::<u64>(3)?, stream.fork()?);
    let mut graph = context.capture(|recording| recording.fork()?.fill(&kit.cell, u64::MAX))?;
    branch.upload_graph(&mut graph)?;
    // SAFETY: the buffer is still held.
    unsafe { branch.replay(&mut graph) }?;
    stream.join(&branch)?;
    stream.copy_2d(&zeros, &kit.cell, Copy2d::new(1, 2).target(0, 2))?;
    stream.copy_from_peer(&kit.cell, stream, &stream.duplicate(zeros.slice(1..)?)?)?;
    stream.copy_range_to_host(&mut host, 1.., &kit.cell)?;
    assert_eq!(host.as_slice()?, [0, 0, u64::MAX]);
    Ok(())
}

/// The recovery that follows sets them again.
fn use_settings(context: &Context, kit: &Kit) -> Result<()> {
    context.set_limit(Limit::StackSize, 2048)?;
    context.set_cache_preference(CachePreference::L1)?;
    assert_eq!(context.limit(Limit::StackSize)?, 2048);
    assert_eq!(context.cache_preference()?, CachePreference::L1);
    kit.put.set_cache_preference(CachePreference::Shared)?;
    assert_eq!(kit.put.available_shared_bytes(1, 32)?, 48 << 10);
    if context.driver_version().major >= 12 {
        assert_eq!(kit.stream.launch(&kit.put).max_cluster_size()?, 8);
        assert_eq!(kit.stream.launch(&kit.put).cluster(1).max_active_clusters()?, 256);
    }
    Ok(())
}

/// Set-up, use, probe, fault, recovery and teardown. Returns every report of a teardown, and
/// whether every creation succeeded. Calls may fail only if something `is_injected`.
fn life(
    builder: &ContextBuilder,
    work: Work,
    faults: bool,
    is_injected: bool,
    check: &dyn Fn(),
) -> (Vec<Teardown>, bool) {
    let Ok(context) = builder.build().inspect_err(|_| check()) else { return (vec![], false) };
    let used = Kit::new(&context).and_then(|kit| {
        work(&context, &kit)?;
        check();
        context.probe();
        Ok(faults && kit.fault().is_err_and(|error| error.is_sticky()))
    });
    assert!(is_injected || used.unwrap() == faults);
    check();
    let report = match context.renew() {
        Ok(report) => report,
        Err(relight::Error::Unrecovered(report)) => *report,
        Err(other) => panic!("{other}"),
    };
    let mut creation =
        report.steps.iter().filter(|step| ["create", "canary"].contains(&&*step.name));
    let is_whole = creation.all(|step| step.error.is_none());
    let teardowns = report.teardown.into_iter().chain([context.close().unwrap()]).collect();
    check();
    (teardowns, is_whole)
}

/// Runs one life, and returns how many calls it made.
fn trial(kind: Kind, work: Work, injections: &[Injection], heals: bool) -> u64 {
    let lab = Lab::with(if kind == Kind::Owned { Profile::OldDriver } else { Profile::Driver580 });
    let host = Runtime::start(&lab);
    let builder = match kind {
        Kind::Private => lab.builder(Private),
        Kind::Owned => lab.builder(Shared),
        Kind::Primary => lab.builder(Shared).primary(),
        // SAFETY: the runtime keeps its reference throughout.
        Kind::Borrowed => unsafe { lab.builder(Shared).borrowed(host.context) },
    };
    let (builder, baseline, before) =
        (builder.patience(Duration::ZERO), lab.sim.device_bytes(), lab.sim.calls());
    injections.iter().for_each(|injection| lab.sim.inject(injection.clone()));
    // A driver that fails every call cannot be made to restore anything.
    let check =
        || assert!(!heals || lab.sim.uninjected(|| host.is_current()), "{kind:?} {injections:?}");
    let faults = matches!(kind, Kind::Private | Kind::Owned);
    let (teardowns, is_whole) = life(&builder, work, faults, !injections.is_empty(), &check);
    let calls = lab.sim.calls() - before;
    lab.sim.clear_injections();

    let case = format!("{kind:?} {injections:?} {teardowns:?}");
    let leaked = lab.sim.device_bytes() - baseline;
    let is_reported = teardowns.iter().any(|teardown| !teardown.leaked.is_empty());
    assert!(teardowns.iter().all(|teardown| teardown.finished), "{case}");
    assert_eq!((lab.sim.violations(), lab.sim.private_copies()), (vec![], 0), "{case}");
    match kind {
        Kind::Private => assert_eq!(leaked, 0, "{case}"),
        // A creation that fails can report only through `tracing`, so it must leave nothing
        // unless its own clean-up was made to fail too.
        _ if !is_whole => {
            assert!(leaked == 0 || is_reported || !heals || injections.len() > 1, "{case}")
        }
        _ => assert!(leaked == 0 || is_reported, "{case}"),
    }
    if kind != Kind::Owned || teardowns.is_empty() && calls < 30 {
        assert_works(&builder.build().expect(&case));
    }
    calls
}

fn sweep(kind: Kind) {
    sweep_with(kind, use_resources, &CODES);
    // These calls tell no codes apart, except "not ready" and a lack of memory.
    sweep_with(kind, use_copies_and_branches, &[600, 2]);
    sweep_with(kind, use_settings, &[2]);
}

fn sweep_with(kind: Kind, work: Work, codes: &[u32]) {
    let calls = trial(kind, work, &[], true);
    assert!(calls > 100);
    for (call, code) in (0..calls).flat_map(|call| codes.iter().map(move |&code| (call, code))) {
        let injection = Injection::new(Code(code)).after(call);
        trial(kind, work, std::slice::from_ref(&injection), true);
        // For ever "not ready" is a hang, which the tests of deadlines cover.
        if code != 600 {
            trial(kind, work, &[injection.forever()], false);
        }
    }
}

#[test]
fn every_call_of_a_private_context_can_fail() {
    sweep(Kind::Private);
}

#[test]
fn every_call_of_an_owned_context_can_fail() {
    sweep(Kind::Owned);
}

#[test]
fn every_call_of_a_primary_context_can_fail() {
    sweep(Kind::Primary);
}

#[test]
fn every_call_of_a_borrowed_context_can_fail() {
    sweep(Kind::Borrowed);
}

#[test]
fn a_second_call_can_fail_during_the_recovery_from_the_first() {
    for kind in [Kind::Private, Kind::Owned] {
        // Twice in a row, so that the second query fails too and the context is lost.
        for first in (40..trial(kind, use_resources, &[], true) / 2).step_by(17) {
            let loss = Injection::new(Code::ILLEGAL_ADDRESS).after(first).times(2);
            for second in first + 2..trial(kind, use_resources, std::slice::from_ref(&loss), false)
            {
                let code = Code(CODES[second as usize % CODES.len()]);
                trial(
                    kind,
                    use_resources,
                    &[loss.clone(), Injection::new(code).after(second)],
                    false,
                );
            }
        }
    }
}
