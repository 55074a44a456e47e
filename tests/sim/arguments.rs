//! Arguments that are large, many or padded.

use crate::Lab;
use relight::Isolation::Private;
use relight::sim::{Kernel, Progress};
use relight::{Code, Context, Function};
use support::common::*;
use support::operations as checks;

/// Defines a kernel that stores what `find` gives at its first argument.
fn define(lab: &Lab, name: &str, others: &[usize], find: fn(&Kernel<'_>) -> Result<u64, Code>) {
    lab.sim.twin(name, &[&[8], others].concat(), move |kernel| {
        kernel.store(kernel.arg(0)?, find(kernel)?).map(|()| Progress::Done)
    });
}

fn load(context: &Context, name: &str) -> Function {
    let module = context.load_module(format!(".version 8.1 .target sm_70 .entry {name}"));
    module.unwrap().function(name).unwrap()
}

#[test]
fn the_largest_and_the_oddest_arguments_arrive() {
    let lab = Lab::new();
    define(&lab, "largest", &[32_756], |kernel| Ok(kernel.arg::<[u32; 8189]>(1)?[8188].into()));
    define(&lab, "many", &[4; 1000], |kernel| {
        Ok((1..=1000).filter(|&at| at > 1 && kernel.arg(at) == Ok(at as u32 - 1)).count() as u64)
    });
    define(&lab, "odd", &[1, 16], |kernel| {
        Ok(u64::from(kernel.arg::<u8>(1)?) + kernel.arg::<[u64; 2]>(2)?[1])
    });
    checks::the_largest_and_the_oddest_arguments_arrive(&lab.open(Private).0);
}

#[test]
fn buffers_are_tracked_at_every_place_in_a_long_list() {
    let lab = Lab::new();
    lab.sim.twin("touch", &[8; 200], |kernel| {
        (0..200).try_for_each(|at| kernel.store(kernel.arg(at)?, 1u8)).map(|()| Progress::Done)
    });
    let (context, kit) = lab.open(Private);
    let (touch, pool) = (load(&context, "touch"), context.create_pool(0).unwrap());
    let allocate = |_| kit.stream.alloc_from::<u8>(&pool, 1).unwrap();
    let buffers = Vec::from_iter((0..200).map(allocate));
    kit.stream.synchronize().unwrap();
    let mut launch = kit.stream.launch(&touch);
    // SAFETY: the kernel stores one byte in each buffer.
    unsafe { buffers.iter().fold(&mut launch, |launch, buffer| launch.arg(buffer)).run() }.unwrap();
    drop(launch);
    // Pool memory that no work is known to use is freed at once.
    drop(buffers);
    assert_eq!(lab.sim.calls_to("cuMemFree_v2"), 0);
    kit.stream.synchronize().unwrap();
    assert_eq!(lab.sim.calls_to("cuMemFree_v2"), 200);
}

#[test]
fn too_much_is_refused_and_a_mismatch_in_a_long_list_is_located() {
    let lab = Lab::new();
    define(&lab, "many", &[4; 200], |_| Ok(0));
    let (context, kit) = lab.open(Private);
    let many = load(&context, "many");
    let (calls, launch) = (lab.sim.calls(), || kit.stream.launch(&many));
    // SAFETY: none of these reaches the driver.
    unsafe {
        assert_invalid(launch().arg_bytes(&[0; 32_765]).run(), "at most 32764 bytes");
        assert_invalid(launch().arg(0u64).arg_bytes(&[0; 32_756]).arg(true).run(), "32764 bytes");
        assert_invalid(launch().arg_bytes(&vec![0; 1 << 20]).arg(&kit.cell).run(), "32764 bytes");
        assert_invalid((0..40_000).fold(&mut launch(), |it, _| it.arg_bytes(&[])).run(), "at most");
        let mut short = launch();
        (0..199).fold(short.arg(0u64), |launch, _| launch.arg(0u32));
        assert_invalid(short.run(), "[] bytes from index 200 on; it takes [4]");
        assert_invalid(short.arg(0u8).run(), "[1] bytes from index 200 on");
    }
    assert_eq!(lab.sim.calls(), calls);
}
