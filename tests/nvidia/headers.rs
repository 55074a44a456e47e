//! Writes what relight believes as C++ assertions, and compiles them against a `cuda.h`.

use crate::libraries::LATER;
use relight::Code;
use relight_sys::drop_in_types::{self, *};
use relight_sys::types::{self, *};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::process::Command;

/// Describes a function by the size of each parameter, and of what it points to if it is a pointer
/// to a complete type.
const PRELUDE: &str = "
#include <cstddef>
#include <type_traits>
#include <cuda.h>
#if CUDA_VERSION < 13000
using OldCreate = decltype(&cuCtxCreate_v2);
#else
using OldCreate = CUresult (*)(CUcontext*, unsigned, CUdevice);
#endif
template <size_t...> struct Sizes {};
template <class T, class = void> constexpr size_t target = 0;
template <class T> constexpr size_t target<T*, std::enable_if_t<!std::is_void_v<T>, decltype(void(sizeof(T)))>> = sizeof(T);
template <class... T> Sizes<(target<T> * 100 + sizeof(T))...> sizes(CUresult (*)(T...));
";

fn describe<T>(name: &str) -> usize {
    macro_rules! target_among {
        ($($target:ty),*) => {
            [$((std::any::type_name::<$target>(), size_of::<$target>())),*]
        };
    }
    let target = name.strip_prefix("*mut ").or(name.strip_prefix("*const "));
    let known = target_among!(
        i8,
        u8,
        i32,
        u32,
        f32,
        u64,
        usize,
        CUuuid,
        CUmemPoolProps,
        CUmemAllocationProp,
        CUmemAccessDesc,
        CUlaunchConfig,
        CUDA_MEMCPY2D
    );
    let target_size = match target {
        Some(target) if target.starts_with('*') => size_of::<usize>(),
        _ => known.iter().find(|(known, _)| Some(*known) == target).map_or(0, |(_, size)| *size),
    };
    target_size * 100 + size_of::<T>()
}

fn signatures(header: &str) -> Vec<String> {
    macro_rules! table {
        ($($name:ident($($param:ident: $type:ty),*);)*) => {
            [$((stringify!($name), vec![$(describe::<$type>(std::any::type_name::<$type>()).to_string()),*])),*]
        };
    }
    let claim = |(name, sizes): (&str, Vec<String>)| {
        // CUDA 13 still exports this one, but declares only its successor.
        let function = if name == "cuCtxCreate_v2" { "OldCreate()" } else { name };
        let is_later = LATER.iter().any(|(later, _)| *later == name) && !header.contains(name);
        let sizes = sizes.join(", ");
        (!is_later).then(|| format!("std::is_same_v<decltype(sizes({function})), Sizes<{sizes}>>"))
    };
    relight_sys::with_functions!(table).into_iter().filter_map(claim).collect()
}

fn layouts(header: &str) -> Vec<String> {
    let mut claims = Vec::new();
    macro_rules! layouts {
        ($($name:ident: $($field:ident $(as $theirs:ident)?),*;)*) => {$(
            let name = stringify!($name);
            claims.push(format!("sizeof({name}) == {}", size_of::<$name>()));
            claims.push(format!("alignof({name}) == {}", align_of::<$name>()));
            $(
                let field = [$(stringify!($theirs),)? stringify!($field)][0];
                claims.push(format!("offsetof({name}, {field}) == {}", offset_of!($name, $field)));
            )*
        )*};
    }
    layouts! {
        CUuuid: bytes;
        CUmemLocation: type_ as type, id;
        CUmemAllocationProp: type_ as type, requestedHandleTypes, location, win32HandleMetaData, allocFlags;
        CUmemAccessDesc: location, flags;
        CUmemPoolProps: allocType, handleTypes, location, win32SecurityAttributes;
        CUlaunchAttribute: id, value;
        CUlaunchConfig: gridDim as gridDimX, blockDim as blockDimX, sharedMemBytes, hStream, attrs, numAttrs;
        CUDA_MEMSET_NODE_PARAMS: dst, pitch, value, elementSize, width, height;
        CUDA_MEMCPY2D: src as srcXInBytes, dst as dstXInBytes, extent as WidthInBytes;
        CUDA_MEMCPY3D: src as srcXInBytes, dst as dstXInBytes, extent as WidthInBytes;
    }
    if header.contains("CUDA_KERNEL_NODE_PARAMS_v2") {
        layouts! {
            CUDA_KERNEL_NODE_PARAMS_v2: func, gridDim as gridDimX, blockDim as blockDimX,
                sharedMemBytes, kernelParams, extra, kern, ctx;
        }
    }
    layouts! {
        CUipcMemHandle: reserved;
        CUipcEventHandle: reserved;
        CUDA_BATCH_MEM_OP_NODE_PARAMS: ctx, count, paramArray, flags;
        CUstreamBatchMemOpParams: pad;
        CUDA_RESOURCE_DESC: resType, res, flags;
        CUDA_TEXTURE_DESC: words as addressMode;
        CUDA_RESOURCE_VIEW_DESC: words as format;
        CUDA_ARRAY_DESCRIPTOR: Width, Height, Format, NumChannels;
        CUDA_ARRAY3D_DESCRIPTOR: Width, Height, Depth, Format, NumChannels, Flags;
        CUDA_LAUNCH_PARAMS: function, gridDim as gridDimX, hStream, kernelParams;
        CUDA_MEM_ALLOC_NODE_PARAMS: poolProps, accessDescs, bytesize, dptr;
    }
    if header.contains("CUDA_MEMCPY3D_BATCH_OP") {
        layouts! {
            CUDA_MEMCPY3D_BATCH_OP: src, dst, extent, srcAccessOrder, flags;
            CUmemcpy3DOperand: type_ as type, ptr as op;
        }
    }
    if header.contains("CUDA_CONDITIONAL_NODE_PARAMS") {
        layouts! {
            CUDA_CONDITIONAL_NODE_PARAMS: handle, type_ as type, size, phGraph_out, ctx;
            CUgraphNodeParams: type_ as type, conditional;
        }
    }
    if header.contains("CUdevResource") {
        claims.push(format!("sizeof(CUdevResource) == {}", size_of::<CUdevResource>()));
    }
    macro_rules! sides {
        ($($side:ident in $name:ident: $($field:ident as $theirs:ident),*;)*) => {$($(
            let (name, field) = (stringify!($name), stringify!($theirs));
            claims.push(format!("offsetof({name}, {field}) == {}", offset_of!($side, $field)));
        )*)*};
    }
    sides! {
        Side2D in CUDA_MEMCPY2D: memoryType as srcMemoryType, host as srcHost, device as srcDevice,
            array as srcArray, pitch as srcPitch;
        Side3D in CUDA_MEMCPY3D_PEER: memoryType as srcMemoryType, host as srcHost,
            device as srcDevice, array as srcArray, reserved as srcContext, pitch as srcPitch,
            height as srcHeight;
    }
    claims
}

pub fn constants_layouts_and_signatures_agree() {
    let header = std::fs::read_to_string("cuda.h").unwrap();
    let words: std::collections::HashSet<_> =
        header.split(|it: char| it != '_' && !it.is_ascii_alphanumeric()).collect();
    let codes = Code::known().map(|code| (code.name().unwrap(), code.0));
    let constants = [types::CONSTANTS, drop_in_types::CONSTANTS].concat();
    let (known, newer): (Vec<_>, Vec<_>) =
        codes.chain(constants).partition(|(name, _)| words.contains(name));
    let is_latest = header.contains("#define CUDA_VERSION 13");
    assert!(newer.len() <= if is_latest { 0 } else { 40 }, "{newer:?}");

    let values = known.iter().map(|(name, value)| format!("{name} == {value}"));
    let claims = values.chain(layouts(&header)).chain(signatures(&header));
    assert_compiles(PRELUDE, claims);
}

/// Compiles `prelude` and each of `claims` as a static assertion.
pub fn assert_compiles(prelude: &str, claims: impl IntoIterator<Item = String>) {
    let source: String = claims.into_iter().map(|it| format!("static_assert({it});\n")).collect();
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, format!("{prelude}{source}")).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-Wno-deprecated-declarations", "-I."]);
    assert!(compiler.arg(file.path()).status().unwrap().success());
}
