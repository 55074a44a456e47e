//! Arrays, and the textures over them.

use relight::dropin::Options;
use relight_sys::drop_in_types::*;
use relight_sys::types::CU_MEMORYTYPE_HOST;
use support::common::assert_has;
use support::cuda::*;

/// Four words in each of three rows and two layers.
const EXTENT: [usize; 3] = [32, 3, 2];
type Words = [usize; 24];

/// Of an array that is `scale` times as large as `EXTENT` in each direction.
fn description(scale: usize) -> CUDA_ARRAY3D_DESCRIPTOR {
    CUDA_ARRAY3D_DESCRIPTOR {
        Width: scale * EXTENT[0] / 4,
        Height: scale * EXTENT[1],
        Depth: scale * EXTENT[2],
        Format: CU_AD_FORMAT_UNSIGNED_INT32,
        NumChannels: 1,
        Flags: CUDA_ARRAY3D_SURFACE_LDST,
    }
}

fn array() -> usize {
    made!(cuArray3DCreate_v2(&description(1)))
}

fn over(array: usize) -> CUDA_RESOURCE_DESC {
    let mut resource = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_ARRAY, ..Default::default() };
    resource.res[0] = array;
    resource
}

/// A part of an array that begins at `start`, and new pinned memory of the same extent.
fn sides(array: usize, [x, y, z]: [usize; 3], [pitch, height, _]: [usize; 3]) -> [Side3D; 2] {
    let (none, host) = (Side3D::default(), made!(cuMemAllocHost_v2(size_of::<Words>())));
    [
        Side3D { memoryType: CU_MEMORYTYPE_ARRAY, array, position: [x, y, z, 0], ..none },
        Side3D { memoryType: CU_MEMORYTYPE_HOST, host, pitch, height, ..none },
    ]
}

fn fill(array: usize, start: [usize; 3], extent: [usize; 3], words: Words, stream: usize) {
    let [dst, src] = sides(array, start, extent);
    // SAFETY: the pinned memory has room for these.
    unsafe { (src.host as *mut Words).write(words) };
    cu!(cuMemcpy3DAsync_v2(&CUDA_MEMCPY3D { src, dst, extent }, stream));
    cu!(cuStreamSynchronize(stream));
}

fn words_of(array: usize) -> Words {
    let [src, dst] = sides(array, [0; 3], EXTENT);
    cu!(cuMemcpy3DAsync_v2(&CUDA_MEMCPY3D { src, dst, extent: EXTENT }, 0));
    cu!(cuStreamSynchronize(0));
    // SAFETY: the copy has filled the pinned memory.
    unsafe { (dst.host as *const Words).read() }
}

pub fn an_array_comes_back_with_all_that_was_copied_into_it() {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    let (written, _never_written) = (array(), array());
    let mut expected: Words = std::array::from_fn(|at| 100 + at);
    fill(written, [0; 3], EXTENT, expected, 0);
    for value in 1..3 {
        // Two words of the second layer's last row.
        fill(written, [8, 2, 1], [16, 1, 1], [value; 24], stream);
        expected[21..23].fill(value);
        kit.fault();
        assert_eq!(recover().kept.objects["array"], 2);
        assert_eq!(words_of(written), expected);
    }
    kit.fault();
    cu!(cuArrayDestroy(written));
    assert_eq!(recover().kept.objects["array"], 1);
}

pub fn a_texture_keeps_its_array_and_may_outlive_it() {
    let kit = Kit::in_primary();
    let texture = |array| made!(cuTexObjectCreate(&over(array), &CUDA_TEXTURE_DESC::default(), 0));
    let arrays = [array(), array()];
    let [orphan, whole] = arrays.map(texture);
    cu!(cuArrayDestroy(arrays[0]));
    kit.fault();
    recover();
    let mut resource = CUDA_RESOURCE_DESC::default();
    cu!(cuTexObjectGetResourceDesc(&mut resource, whole));
    assert_eq!(resource.res[0], arrays[1]);
    assert!(![orphan, whole].contains(&texture(arrays[1])));
    cu!(cuTexObjectDestroy(orphan));
}

pub fn a_mipmap_comes_back_with_its_levels_and_its_texture() {
    let kit = Kit::in_primary();
    let mipmap = made!(cuMipmappedArrayCreate(&description(2), 3));
    let levels = || [0, 1].map(|level| made!(cuMipmappedArrayGetLevel(mipmap, level)));
    let (before, words) = (levels(), [100, 200].map(|first| std::array::from_fn(|at| first + at)));
    (0..2).for_each(|level| fill(before[level], [0; 3], EXTENT, words[level], 0));
    let resource = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_MIPMAPPED_ARRAY, ..over(mipmap) };
    let texture = made!(cuTexObjectCreate(&resource, &CUDA_TEXTURE_DESC::default(), 0));
    for _ in 0..2 {
        kit.fault();
        assert_eq!(recover().kept.objects["texture"], 1);
        assert_eq!((before.map(words_of), levels()), (words, before));
    }
    cu!(cuMipmappedArrayDestroy(mipmap));
    kit.fault();
    assert!(!recover().kept.objects.contains_key("array"));
    cu!(cuTexObjectDestroy(texture));
}

pub fn an_array_that_has_had_a_surface_is_named_and_lost_only_by_consent() {
    let kit = Kit::in_primary();
    let array = array();
    fill(array, [0; 3], EXTENT, [7; 24], 0);
    let texture = made!(cuTexObjectCreate(&over(array), &CUDA_TEXTURE_DESC::default(), 0));
    cu!(cuSurfObjectDestroy(made!(cuSurfObjectCreate(&over(array)))));
    kit.fault();
    assert_has(try_recover(Options::default()).unwrap_err(), "kernels may have written");
    recover_with(Options::default().accept_loss());
    cu!(cuTexObjectDestroy(texture));
    cu!(cuArrayDestroy(array));
    kit.assert_works();
}

/// Only the simulator runs this.
pub fn an_array_that_cannot_be_filled_fails_the_recovery_and_loses_nothing() {
    let (kit, array) = (Kit::in_primary(), array());
    fill(array, [0; 3], EXTENT, [7; 24], 0);
    kit.fault();
    set_env(FAIL, "cuMemcpy3DAsync_v2=1");
    assert_has(try_recover(Options::default()).unwrap_err(), "in the step \"arrays\"");
    set_env(FAIL, "");
    recover();
    assert_eq!(words_of(array), [7; 24]);

    kit.fault();
    set_env(FAIL, "cuMemcpy3DAsync_v2=1");
    assert_has(recover_with(Options::default().accept_loss()), "would not fill");
}
