//! Restarts in place and the drop-in driver, with real drivers and a real cudart.

use relight::Code;
use relight::dropin::Outcome;
use relight_sys::restart::{Restartable, heap};
use relight_sys::{Library, Source};
use support::common::assert_has;
use support::cuda::*;
use support::footprint::Footprint;
use support::fork::assert_in_fork;

pub fn a_hundred_restarts_in_place_leave_nothing() {
    // SAFETY: this is NVIDIA's driver.
    let copy = unsafe { Restartable::load(Library::find().unwrap().path()) }.unwrap();
    let cycle = |_| {
        // SAFETY: the flags are zero, and no other thread knows of the copy.
        let (started, retired) =
            unsafe { (copy.api().cuInit(0), copy.restart(heap::Kept::default(), &[]).unwrap()) };
        heap::finish_replay();
        assert_eq!((started.unwrap_err().code, retired.leaked), (Some(Code::NO_DEVICE), vec![]));
    };
    (0..10).for_each(cycle);
    let tenth = Footprint::now();
    (10..100).for_each(cycle);
    tenth.assert_back();
    tenth.assert_flat();
}

/// Without a device, cudart gets as far as `cuInit`. By then it has looked up all its functions.
pub fn each_cudart_starts_through_it() {
    // SAFETY: this is NVIDIA's driver, and its version can be asked for at any time.
    let version =
        unsafe { Library::behind_drop_in() }.map(|_| made!(cuDriverGetVersion())).unwrap();
    for (toolkit, major) in [("11.8", 11), ("12.9", 12), ("13", 13)] {
        let name = if major == 11 { "11.0".into() } else { major.to_string() };
        let file = crate::folder().join(format!("{toolkit}-lib/libcudart.so.{name}"));
        // SAFETY: this is NVIDIA's runtime.
        let cudart = unsafe { libloading::Library::new(file) };
        let cudart = Box::leak(Box::new(cudart.unwrap()));
        // SAFETY: only the address is taken.
        let count = unsafe { *cudart.get::<usize>("cudaGetDeviceCount").unwrap() };
        // 35 says that the driver is too old for this runtime.
        let expected = if version / 1000 < major { 35 } else { Code::NO_DEVICE.0 };
        assert_eq!(call(count, &[(&mut 0usize).word()]), expected, "{toolkit}");
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert_has(maps, "librelight_dropin.so");
    assert_eq!(try_recover(Default::default()).unwrap().outcome, Outcome::NothingWrong);
}

pub fn a_forked_child_gets_the_usual_error() {
    assert_eq!(code!(cuInit(0)), Code::NO_DEVICE.0);
    assert_in_fork(|| code!(cuInit(0)) == Code::NOT_INITIALIZED.0);
}

pub fn the_stub_is_named_by_the_drop_in() {
    assert_eq!(code!(cuInit(0)), Code::STUB_LIBRARY.0);
    let report = try_recover(Default::default()).unwrap_err();
    assert_eq!(report.outcome, Outcome::Unavailable);
    assert_has(report.verdict, "stub/libcuda.so.1");
}
