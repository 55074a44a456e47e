//! Limits, cache preferences and occupancy.

use crate::{Lab, in_both_isolations};
use relight::Isolation::{Private, Shared};
use relight::sim::{Injection, Profile};
use relight::{CachePreference, Code, Error, Limit, OnTimeout, Overdue};
use support::common::*;
use support::operations as checks;

#[test]
fn occupancy_agrees_with_what_can_be_launched() {
    in_both_isolations(checks::occupancy_agrees_with_what_can_be_launched);
}

#[test]
fn settings_outlast_a_fault() {
    for (profile, isolation) in [(Profile::Driver580, Private), (Profile::OldDriver, Shared)] {
        let lab = Lab::with(profile);
        checks::settings_outlast_a_fault(&lab.builder(isolation).build().unwrap());
    }
}

#[test]
fn a_builder_gives_its_settings_to_each_context_and_takes_none_back() {
    let lab = Lab::new();
    let plain = lab.builder(Private);
    let builder = plain.clone().limit(Limit::StackSize, 64).limit(Limit::StackSize, 2048);
    let builder = builder.cache_preference(CachePreference::Equal);
    builder.build().unwrap().set_limit(Limit::StackSize, 8192).unwrap();
    let second = builder.build().unwrap();
    assert_eq!(second.limit(Limit::StackSize).unwrap(), 2048);
    assert_eq!(second.cache_preference().unwrap(), CachePreference::Equal);
    assert_eq!(plain.build().unwrap().limit(Limit::StackSize).unwrap(), 1024);
}

#[test]
fn no_context_is_made_or_recovered_without_its_settings() {
    let lab = Lab::new();
    let refused = lab.builder(Private).limit(Limit::DeviceRuntimeSyncDepth, 4).build();
    assert_eq!(refused.unwrap_err().code(), Some(Code::UNSUPPORTED_LIMIT));
    assert_eq!((lab.sim.private_copies(), lab.sim.device_bytes()), (0, 0));

    let (context, kit) = lab.open(Private);
    context.set_limit(Limit::MallocHeapSize, 1 << 30).unwrap();
    kit.fault().unwrap_err();
    lab.sim.inject(Injection::new(Code::OUT_OF_MEMORY).at("cuCtxSetLimit").forever());
    assert!(matches!(context.recover(), Err(Error::Unrecovered(_))));
    lab.sim.clear_injections();
    context.recover().unwrap();
    assert_eq!(context.limit(Limit::MallocHeapSize).unwrap(), 1 << 30);
}

#[test]
fn a_primary_context_that_has_kept_a_limit_is_not_given_it_again() {
    let lab = Lab::new();
    let _other_user = lab.builder(Shared).primary().build().unwrap();
    let context = lab.builder(Shared).primary().limit(Limit::StackSize, 2047).build().unwrap();
    context.renew().unwrap();
    assert_eq!(context.limit(Limit::StackSize).unwrap(), 2048);
    assert_eq!(lab.sim.calls_to("cuCtxSetLimit"), 1);
}

#[test]
fn a_limit_keeps_its_deadline_on_the_shared_copy() {
    let lab = Lab::new();
    lab.sim.twin("work_nothing", &[], |_| Ok(relight::sim::Progress::Running));
    let (context, kit) = lab.open(Shared);
    kit.launch_nothing().unwrap();
    let deadline = soon().on_timeout(OnTimeout::Leave);
    let set = deadline.scope(|| context.set_limit(Limit::StackSize, 2048));
    assert_eq!((overdue(set), lab.sim.calls_to("cuCtxSetLimit")), (Overdue::StillRunning, 0));
    // This ends the kernel, so that the teardown need not wait for it.
    kit.stream.synchronize_by(&soon().on_timeout(OnTimeout::Trap)).unwrap_err();
}

#[test]
fn the_best_block_keeps_the_most_threads_running() {
    let lab = Lab::new();
    let (_context, Kit { nothing: kernel, .. }) = lab.open(Private);
    let best = |most, shared: fn(u32) -> u32| {
        kernel.best_block_size(most, shared).map(|best| (best.threads, best.blocks))
    };
    assert_eq!(best(u32::MAX, |_| 0).unwrap(), (1024, 16));
    assert_eq!(best(1000, |_| 0).unwrap(), (512, 32));
    assert_eq!(best(20, |_| 0).unwrap(), (20, 256));
    assert_invalid(best(0, |_| 0), "no block of up to 0");
    assert_invalid(best(1024, |_| 100 << 10), "allow_shared_bytes");
    kernel.allow_shared_bytes(100 << 10).unwrap();
    assert_eq!(best(1024, |_| 100 << 10).unwrap(), (1024, 16));
}

#[test]
fn impossible_questions_about_occupancy_are_refused() {
    let (lab, old) = (Lab::new(), Lab::with(Profile::OldDriver));
    let ((_context, kit), (_other, theirs)) = (lab.open(Private), old.open(Shared));
    assert_invalid(kit.put.max_active_blocks(0, 0), "from 1 to 1024");
    assert_invalid(kit.put.available_shared_bytes(1, u32::MAX), "from 1 to 1024");
    assert_invalid(kit.put.available_shared_bytes(0, 1024), "from 1 to 2");
    assert_invalid(kit.put.available_shared_bytes(u32::MAX, 1024), "from 1 to 2");
    assert_invalid(kit.stream.launch(&kit.put).grid(3).cluster(2).max_active_clusters(), "divide");
    assert_invalid(kit.stream.launch(&theirs.put).max_cluster_size(), "another context");
    let without_size = kit.stream.launch(&kit.put).max_active_clusters();
    assert_eq!(without_size.unwrap_err().code(), Some(Code::INVALID_CLUSTER_SIZE));
    let too_old = theirs.stream.launch(&theirs.put).max_cluster_size();
    assert!(matches!(too_old, Err(Error::Missing { .. })));
}
