//! Real drivers, which find no device here.

use relight::{Action, Checkup, Code, Context, Driver, Error, Isolation};
use relight_sys::{Api, Library, Source};
use std::ffi::CString;
use support::common::*;
use support::footprint::Footprint;
use support::fork::assert_in_fork;

/// The functions that came after CUDA 11.4, and when.
pub const LATER: [(&str, (u32, u32)); 5] = [
    ("cuLogsDumpToMemory", (12, 9)),
    ("cuFuncGetParamInfo", (12, 4)),
    ("cuLaunchKernelEx", (11, 8)),
    ("cuOccupancyMaxPotentialClusterSize", (11, 8)),
    ("cuOccupancyMaxActiveClusters", (11, 8)),
];

pub fn every_function_of_its_version_resolves() {
    let (version, library) = (Driver::load().unwrap().version().unwrap(), Library::find().unwrap());
    let copy = library.private_copy().unwrap();
    let too_new = LATER.iter().filter(|(_, since)| *since > (version.major, version.minor));
    let too_new: Vec<_> = too_new.map(|(name, _)| name).collect();
    for api in [library.api(), copy.api()] {
        let is_missing = |name: &&&str| api.symbol(&CString::new(**name).unwrap()).is_none();
        assert_eq!(Api::FUNCTIONS.iter().filter(is_missing).collect::<Vec<_>>(), too_new);
    }
}

pub fn the_verdict_is_no_device() {
    let (driver, expected) =
        (Driver::load().unwrap(), (Action::CallOperator, Some(Code::NO_DEVICE)));
    for isolation in [Isolation::Private, Isolation::Shared] {
        let verdict = driver.diagnose(&Context::new(&driver, isolation).unwrap_err(), isolation);
        assert_eq!((verdict.action, verdict.code), expected);
    }
    let found = Checkup::new().run_in_child(LONG * 10).unwrap();
    assert_eq!(((found.verdict.action, found.verdict.code), found.simulated), (expected, false));
    assert_has(found.verdict, "a real driver");
}

pub fn a_fork_after_the_failed_start_is_refused() {
    let driver = Driver::load().unwrap();
    for isolation in [Isolation::Private, Isolation::Shared] {
        let start = || Context::new(&driver, isolation).unwrap_err();
        assert_eq!(start().code(), Some(Code::NO_DEVICE));
        assert_in_fork(|| matches!(start(), Error::Forked));
    }
}

pub fn a_fork_after_the_hosts_own_start_does_not_crash() {
    let start = || Context::new(&Driver::load().unwrap(), Isolation::Shared).unwrap_err();
    let host = Library::find().unwrap();
    assert_in_fork(|| start().code() == Some(Code::NO_DEVICE));
    // SAFETY: the flags are zero.
    unsafe { host.api().cuInit(0) }.unwrap_err();
    // Older drivers remember nothing of a start that failed.
    assert_in_fork(|| {
        let error = start();
        matches!(error, Error::Forked) || error.code() == Some(Code::NO_DEVICE)
    });
}

pub fn a_hundred_copies_fail_to_start_and_leave_nothing() {
    let library = Library::find().unwrap();
    let cycle = |_| {
        let copy = library.private_copy().unwrap();
        // SAFETY: the flags are zero, and no other thread knows of the copy.
        let (started, retired) = unsafe { (copy.api().cuInit(0), copy.retire()) };
        assert_eq!((started.unwrap_err().code, retired.leaked), (Some(Code::NO_DEVICE), vec![]));
    };
    let (before, ()) = (Footprint::now(), (0..10).for_each(cycle));
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let (tenth, mapped) = (Footprint::now(), mappings());
    (10..100).for_each(cycle);
    before.assert_back();
    tenth.assert_flat();
    assert_eq!(mappings(), mapped);
}

pub fn the_stub_is_named() {
    let error = Driver::load().unwrap_err();
    assert_eq!(error.code(), Some(Code::STUB_LIBRARY));
    assert_has(error, "stub/libcuda.so.1");
    let verdict = Checkup::new().run_in_child(LONG * 10).unwrap().verdict;
    assert_eq!((verdict.action, verdict.code), (Action::CallOperator, Some(Code::STUB_LIBRARY)));
}
