//! Green contexts.

use relight_sys::drop_in_types::CUdevResource;
use support::common::LONG;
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

/// Makes a green context current, and returns it with its ordinary handle.
fn enter_green() -> (usize, usize) {
    let green = made!(cuGreenCtxCreate(half_of_the_gpu(), 0, 1));
    let converted = made!(cuCtxFromGreenCtx(green));
    cu!(cuCtxPushCurrent_v2(converted));
    (green, converted)
}

pub fn a_green_context_stays_current_and_what_was_made_in_it_outlives_it() {
    primary();
    let (green, converted) = enter_green();
    let (kit, stream) = (Kit::new(), made!(cuStreamCreate(0)));
    let count = made!(cuModuleGetFunction(kit.module, c"work_count"));
    let variable = made!(cuModuleGetGlobal_v2(0, kit.module, c"work_counter"));
    for (done, on) in [0, stream].into_iter().enumerate() {
        launch(count, on, &[]);
        cu!(cuCtxSynchronize());
        drop_in().kill().unwrap();
        assert!(suspects(&recover()).is_empty());
        assert_eq!(made!(cuCtxGetCurrent()), converted);
        let mut owner = 0usize;
        cu!(cuStreamGetGreenCtx(stream, &mut owner));
        assert_eq!((owner, made!(cuMemcpyDtoH_v2(variable, 4))), (green, done + 1));
    }
    cu!(cuCtxPopCurrent_v2(&mut 0usize));
    cu!(cuStreamDestroy_v2(stream));
    cu!(cuGreenCtxDestroy(green));
    kit.fault();
    recover();
    kit.assert_works();
}

pub fn a_wait_in_a_green_context_does_not_pass_other_work_off_as_done() {
    let (context, kit) = (primary(), Kit::new());
    let author = Worker::new(context);
    kit.assert_works();
    enter_green();
    kit.assert_works();
    author.run(move || kit.spin(0, LONG));
    launch(kit.put, 0, &[kit.cell + 8, 7]);
    cu!(cuStreamSynchronize(0));
    cu!(cuCtxSynchronize());
    drop_in().kill().unwrap();
    assert_eq!(suspects(&recover()), ["fault_hang"]);
    assert_eq!(author.run(|| code!(cuStreamSynchronize(0))), 702);
    assert_eq!(read(kit.cell + 8), 7);
}
