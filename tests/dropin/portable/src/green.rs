//! Green contexts.

use relight::dropin::Options;
use relight_sys::drop_in_types::CUdevResource;
use support::common::assert_has;
use support::cuda::*;

fn count_in(resource: CUdevResource) -> usize {
    resource.words[2][0] as usize
}

fn resource_of(green: usize) -> CUdevResource {
    let mut resource = CUdevResource::default();
    cu!(cuGreenCtxGetDevResource(green, &mut resource, 1));
    resource
}

/// Describes about half of `whole`.
fn half_of(whole: CUdevResource) -> usize {
    let [mut half, mut rest] = [CUdevResource::default(); 2];
    cu!(cuDevSmResourceSplitByCount(
        &mut half,
        &mut 1u32,
        &whole,
        &mut rest,
        0,
        count_in(whole) / 2
    ));
    made!(cuDevResourceGenerateDesc(&half, 1))
}

fn half_of_the_gpu() -> usize {
    let mut whole = CUdevResource::default();
    cu!(cuDeviceGetDevResource(0, &mut whole, 1));
    half_of(whole)
}

/// As inference servers do, it splits a green context's share again, and keeps only the part.
pub fn a_green_context_comes_back_with_its_share_and_its_streams() {
    let (kit, half) = (Kit::in_primary(), half_of_the_gpu());
    let outer = made!(cuGreenCtxCreate(half, 0, 1));
    let green = made!(cuGreenCtxCreate(half_of(resource_of(outer)), 0, 1));
    let counts = [outer, green].map(|it| count_in(resource_of(it)));
    let (stream, converted) =
        (made!(cuGreenCtxStreamCreate(green, 1, 0)), made!(cuCtxFromGreenCtx(green)));
    cu!(cuGreenCtxDestroy(outer));
    for value in 1..3 {
        kit.fault();
        assert_eq!(recover().kept.objects["green context"], 1);
        let mut owner = 0usize;
        cu!(cuStreamGetGreenCtx(stream, &mut owner));
        assert_eq!((owner, count_in(resource_of(green))), (green, counts[1]));
        assert_eq!(made!(cuCtxFromGreenCtx(green)), converted);
        launch(kit.put, stream, &[kit.cell, value]);
        cu!(cuStreamSynchronize(stream));
        assert_eq!(read(kit.cell), value);
    }
    // A description from before the recoveries is still good.
    assert_eq!(count_in(resource_of(made!(cuGreenCtxCreate(half, 0, 1)))), counts[0]);
}

pub fn a_green_context_that_has_been_current_is_named_until_it_is_destroyed() {
    let kit = Kit::in_primary();
    let green = made!(cuGreenCtxCreate(half_of_the_gpu(), 0, 1));
    cu!(cuCtxPushCurrent_v2(made!(cuCtxFromGreenCtx(green))));
    cu!(cuCtxPopCurrent_v2(&mut 0usize));
    kit.fault();
    assert_has(try_recover(Options::default()).unwrap_err(), "has been made current");
    cu!(cuGreenCtxDestroy(green));
    recover();
    kit.assert_works();
}
