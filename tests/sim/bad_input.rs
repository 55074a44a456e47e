//! Bad input gets a typed error that names the cause, and leaves the context healthy.

use crate::Lab;
use proptest::prelude::*;
use relight::Isolation::Private;
use relight::sim::Injection;
use relight::{Code, DurableBuffer, DurableHost, Error, kernels};
use support::common::*;

/// The smallest file with a cubin's structure: a header, names, and a table of two sections.
fn cubin(machine: u16) -> Vec<u8> {
    let mut file = vec![0; 64 + 16 + 128];
    let mut put = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, b"\x7fELF\x02\x01\x01");
    put(18, &machine.to_le_bytes());
    put(40, &[80]);
    put(58, &[64, 0, 2, 0, 1]);
    put(64, b"\0work_nothing\0");
    put(144 + 4, &[3]);
    put(144 + 24, &[64, 0, 0, 0, 0, 0, 0, 0, 16]);
    file
}

/// CuPy's compiler drops the last byte.
fn cupy_cubin() -> Vec<u8> {
    cubin(190).split_last().unwrap().1.into()
}

/// Tile IR with a version and no sections.
const TILE_IR: &[u8] = b"\x7fTileIR\0\x0d\x01\0\0\0";

fn fatbin(code: &[u8]) -> Vec<u8> {
    let size = |bytes: usize| (bytes as u64).to_le_bytes();
    let (header, entry) = ([0x50, 0xED, 0x55, 0xBA, 1, 0, 16, 0], [2, 0, 1, 1, 16, 0, 0, 0]);
    [&header, &size(16 + code.len()), &entry, &size(code.len()), code].concat()
}

#[test]
fn ordinary_variants_of_ptx_load() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let text = kernels::WORK;
    let wide = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    };
    let variants: [Vec<u8>; 8] = [
        text.replace('\n', "\r").into(),
        text.replace('\n', "\r\n").into(),
        format!("\u{feff}{text}").into(),
        format!("{text}\0\0").into(),
        text.trim_end().into(),
        format!("// /home/zoë/核.cu\n{text}").into(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
    ];
    for variant in variants {
        assert_eq!(
            context.load_module(variant).unwrap().function("work_put").unwrap().name(),
            "work_put"
        );
    }
}

#[test]
fn names_and_strings_that_could_overflow_the_compilers_messages_are_refused() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let (longest, with) = ("a".repeat(24 << 10), |tail: &str| format!("{}{tail}", kernels::WORK));
    let line = format!("line {} has a name", kernels::WORK.lines().count() + 1);
    for token in [
        format!("{longest}a"),
        format!("/* \" */ \"{}\"", " ".repeat(24 << 10)),
        format!("\"{}\"", "\n".repeat(200)),
        format!("ld.shared{}", "::a".repeat(10_000)),
    ] {
        assert_invalid(context.load_module(with(&token)), &line);
    }
    let comments = format!("// \"{longest}a\n/* {longest}a */ .global .u8 {longest};");
    assert_invalid(
        context.load_module(with(&comments)).unwrap().function(&longest.repeat(50)),
        "most",
    );
    // SAFETY: it compiles.
    unsafe { context.load_binary(with(&format!(".global .u8 {longest}a;"))) }.unwrap();
}

#[test]
fn bad_images_are_refused_before_the_driver_sees_them() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let loads = lab.sim.calls_to("cuModuleLoadDataEx");
    assert_invalid(context.load_module(""), "empty");
    assert_invalid(context.load_module(" \n\0"), "empty");
    assert_invalid(context.load_module(".version 6.0\0.target"), "NUL at byte 12");
    assert_invalid(context.load_module("__global__ void kernel() {}"), "not PTX");
    assert_invalid(context.load_module(cubin(190)), "use load_binary");
    // SAFETY: none of these reaches the driver.
    unsafe {
        assert_invalid(context.load_binary(cubin(62)), "another architecture");
        assert_invalid(context.load_binary(0x4662_43B1_u64.to_le_bytes().repeat(3)), "NUL");
        for (whole, magic) in [(cupy_cubin(), 4), (fatbin(&cubin(190)), 4), (TILE_IR.into(), 8)] {
            (magic..whole.len())
                .for_each(|end| assert_invalid(context.load_binary(&whole[..end]), "truncated"));
        }
        let huge = memmap2::MmapMut::map_anon((4 << 30) + 1).unwrap();
        assert_invalid(context.load_binary(&huge), "at most 4 GiB");
        assert_invalid(context.load_module(&huge), "at most 4 GiB");
    }
    assert_eq!((lab.sim.calls_to("cuModuleLoadDataEx"), context.is_healthy()), (loads, true));
}

#[test]
fn whole_binaries_load() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    for image in [cubin(190), cupy_cubin(), fatbin(&cubin(190))] {
        // SAFETY: the simulator reads only the outer structure, which is whole.
        let module = unsafe { context.load_binary(image) }.unwrap();
        assert_eq!(module.function("work_nothing").unwrap().parameter_sizes(), Some(&[][..]));
    }
    lab.sim.inject(Injection::new(Code::NO_BINARY_FOR_GPU).at("cuModuleLoadDataEx"));
    // SAFETY: the call fails without reading it.
    let refused = unsafe { context.load_binary(TILE_IR) }.unwrap_err();
    assert_eq!(refused.code(), Some(Code::NO_BINARY_FOR_GPU), "Tile IR reaches the driver");
}

#[test]
fn ptx_that_does_not_compile_comes_with_the_log() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let cut_short = &kernels::WORK[..kernels::WORK.rfind('}').unwrap()];
    for (ptx, complaint) in
        [(cut_short, "syntax error"), (&kernels::WORK.replace("sm_50", "sm_120"), ".target")]
    {
        let error = context.load_module(ptx).unwrap_err();
        assert!(
            matches!(&error, Error::Module { code: Code::INVALID_PTX, log, .. } if log.contains(complaint))
        );
        assert_has(error, complaint);
    }
    let module = context.load_module(kernels::WORK).unwrap();
    assert_invalid(module.function("absent"), "no kernel \"absent\"");
    assert_invalid(module.function("work_put\0"), "no kernel");
    assert!(context.is_healthy());
}

#[test]
fn impossible_sizes_and_ranges_are_refused() {
    let lab = Lab::new();
    let (context, Kit { stream, cell, .. }) = lab.open(Private);
    let (calls, backwards) = (lab.sim.calls(), std::ops::Range { start: 2, end: 1 });
    assert_invalid(context.alloc_host::<()>(0), "zero");
    assert_invalid(context.alloc::<()>(9), "zero");
    assert_invalid(context.alloc::<u64>(usize::MAX / 4), "overflow");
    assert_invalid(context.alloc_host::<u8>(1 << 50), "cannot be pinned");
    assert_invalid(DurableHost::<u32>::new(usize::MAX), "overflow");
    assert_invalid(DurableBuffer::<u8>::new(&context, 0), "zero");
    assert_invalid(cell.slice(1..3), "no part of 0..2");
    assert_invalid(cell.slice(backwards), "no part");
    assert_invalid(cell.slice(..=usize::MAX), "no part");
    assert_invalid(stream.write(&cell, &[1, 2, 3]), "has 2 values and the other 3");
    assert_invalid(stream.read(&mut [0], &cell), "has 2 values and the other 1");
    assert_invalid(stream.copy(&cell, &cell), "overlap");
    assert_eq!(lab.sim.calls(), calls);
    assert_invalid(DurableBuffer::<u8>::new(&context, 1 << 60), "10 TiB");
    assert_works(&context);
}

#[test]
fn impossible_launches_are_refused() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (calls, launch) = (lab.sim.calls(), || kit.stream.launch(&kit.nothing));
    // SAFETY: none of these reaches the driver.
    unsafe {
        assert_invalid(launch().grid(0).run(), "a grid of [0, 1, 1]");
        assert_invalid(launch().grid((1, 65536)).run(), "a grid of");
        assert_invalid(launch().block((1, 1, 65)).run(), "a block of");
        assert_invalid(launch().block((64, 32)).run(), "at most 1024 threads");
        assert_invalid(launch().grid(6).cluster(4).run(), "must divide");
        assert_invalid(launch().cluster(0).run(), "must divide");
        assert_invalid(
            kit.stream.launch(&kit.put).arg(&kit.cell).run(),
            "arguments of [8] bytes; it takes [8, 8]",
        );
        assert_invalid(kit.stream.launch(&kit.put).arg(&kit.cell).arg(1u32).run(), "[8, 4]");
    }
    assert_eq!(lab.sim.calls(), calls);
    assert_eq!(kit.nothing.set_attribute(777, 1).unwrap_err().code(), Some(Code::INVALID_VALUE));
    assert_eq!(context.attribute(u32::MAX).unwrap_err().code(), Some(Code::INVALID_VALUE));
    assert_works(&context);
}

#[test]
fn handles_of_another_context_are_refused() {
    let lab = Lab::new();
    let ((context, ours), (other, theirs)) = (lab.open(Private), lab.open(Private));
    let (event, pool) = (theirs.stream.record_event().unwrap(), other.create_pool(0).unwrap());
    let (host, flag) =
        (other.alloc_host(2).unwrap(), context.create_stream().unwrap().stop_flag().unwrap());
    let (calls, stream) = (lab.sim.calls(), &ours.stream);
    assert_invalid(stream.to_vec(&theirs.cell), "buffer belongs to another context");
    assert_invalid(stream.copy_to_device(&ours.cell, &host), "host buffer belongs");
    assert_invalid(stream.wait_event(&event), "event belongs");
    assert_invalid(stream.alloc_from::<u8>(&pool, 1), "pool belongs");
    // SAFETY: none of these reaches the driver.
    unsafe {
        assert_invalid(stream.launch(&theirs.nothing).run(), "kernel belongs");
        assert_invalid(
            stream.launch(&ours.put).arg(&theirs.cell).arg(0u64).run(),
            "buffer belongs",
        );
        assert_invalid(stream.launch(&ours.put).arg(&flag).arg(0u64).run(), "another stream's");
    }
    assert_eq!(lab.sim.calls(), calls);
}

proptest! {
    /// The simulator trusts an image's headers as the driver does, so it would read out of bounds
    /// in any damaged one that got through.
    #[test]
    fn damaged_images_never_panic_or_harm_the_context(
        which in 0..3usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..8),
        keep in prop::option::of(any::<prop::sample::Index>()),
    ) {
        let mut image = [cubin(190), fatbin(&cubin(190)), kernels::COOPERATE.into()][which].clone();
        for (at, byte) in changes {
            *at.get_mut(&mut image) = byte;
        }
        image.truncate(keep.map_or(usize::MAX, |keep| keep.index(image.len())));
        let lab = Lab::new();
        let context = lab.builder(Private).build().unwrap();
        // SAFETY: the simulator reads only the outer structure, which relight checks.
        let loaded = unsafe { context.load_binary(&image) };
        let is_typed = matches!(loaded, Ok(_) | Err(Error::Invalid(_) | Error::Module { .. }));
        prop_assert!(is_typed && context.is_healthy(), "{loaded:?}");
    }
}
