//! Putting a saved launch's memory back at its addresses, and launching it.
//!
//! Nothing is given back: the process ends soon, and a debugger may want to look first.

use crate::output::{Fallible, say};
use relight::dropin::internal::{Bundle, Region, SavedLaunch};
use relight::sys::*;
use relight::{Class, Code, Driver};
use serde::{Deserialize, Serialize};
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

/// Regions that are nearer to each other than this share a reservation, which has this alignment.
const NEAR: u64 = 1 << 40;
const RESERVATION: u64 = 1 << 30;

const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;

/// Who sees a fault before the program does.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Watcher {
    Nobody,
    /// A debugger or a sanitizer.
    Tool,
    /// The writer of core dumps.
    Dump,
}

impl Watcher {
    /// With a watcher the driver can call faulty work complete, and tell of the fault this much later.
    fn delay(self) -> Duration {
        Duration::from_secs(match self {
            Watcher::Nobody => 0,
            Watcher::Tool => 2,
            Watcher::Dump => 10,
        })
    }
}

#[derive(clap::Args)]
pub struct Options {
    limit_ms: u64,
    watcher: Watcher,
    bundle: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Ending {
    /// The fault, if there was one.
    pub code: Option<Code>,
    pub hung: bool,
    pub simulated: bool,
}

/// The child's side, which prints the ending or the error on a line of its own.
pub fn run(options: &Options) -> Fallible<bool> {
    let replay = || {
        launch(
            &Bundle::read(&options.bundle)?,
            Duration::from_millis(options.limit_ms),
            options.watcher,
        )
    };
    say(format_args!("\n{}", serde_json::to_string(&replay().map_err(|error| error.to_string()))?));
    Ok(true)
}

/// The regions of one kind, widened to whole `unit`s, and merged unless they are `apart`.
fn merged(regions: &[Region], pinned: bool, unit: u64, apart: u64) -> Vec<Range<u64>> {
    let regions = regions.iter().filter(|it| it.pinned == pinned).map(|it| &it.addresses);
    let mut ranges: Vec<_> =
        regions.map(|it| it.start / unit * unit..it.end.next_multiple_of(unit)).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let is_near = next.start < last.end + apart;
        last.end = if is_near { last.end.max(next.end) } else { last.end };
        is_near
    });
    ranges
}

fn taken(range: &Range<u64>) -> String {
    format!(
        "the addresses {range:#x?} are not free here; try again, and without a limit on address space"
    )
}

/// # Safety
/// A context on `device` must be current.
unsafe fn place_memory(api: &Api, device: CUdevice, bundle: &Bundle) -> Fallible<()> {
    let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: device };
    let properties = CUmemAllocationProp {
        type_: CU_MEM_ALLOCATION_TYPE_PINNED,
        location,
        ..Default::default()
    };
    let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let (regions, length) =
        (&bundle.launch.regions, |it: &Range<u64>| (it.end - it.start) as usize);
    let (mut page, mut start, mut handle) = (0, 0, 0);
    // SAFETY: the pointers are to live values. Only addresses that were free are mapped, and each
    // saved part lies within a region.
    unsafe {
        api.cuMemGetAllocationGranularity(&mut page, &properties, 0)?;
        for range in merged(regions, false, RESERVATION, NEAR) {
            let reserved = api.cuMemAddressReserve(&mut start, length(&range), 0, range.start, 0);
            reserved.ok().filter(|()| start == range.start).ok_or_else(|| taken(&range))?;
        }
        for range in merged(regions, false, page.max(1) as u64, 0) {
            api.cuMemCreate(&mut handle, length(&range), &properties, 0)?;
            api.cuMemMap(range.start, length(&range), 0, handle, 0)?;
            api.cuMemSetAccess(range.start, length(&range), &access, 1)?;
            api.cuMemsetD8Async(range.start, 0, length(&range), null_mut())?;
        }
        for range in merged(regions, true, libc::sysconf(libc::_SC_PAGESIZE) as u64, 0) {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            let wanted = range.start as *mut c_void;
            if libc::mmap(wanted, length(&range), libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
                != wanted
            {
                return Err(taken(&range).into());
            }
            api.cuMemHostRegister_v2(wanted, length(&range), CU_MEMHOSTREGISTER_DEVICEMAP)?;
        }
        for (address, bytes) in bundle.parts() {
            api.cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), null_mut())?;
        }
        Ok(api.cuCtxSynchronize()?)
    }
}

/// # Safety
/// A context must be current, and the image must be one that a driver has accepted.
unsafe fn load(api: &Api, bundle: &Bundle, watcher: Watcher) -> Fallible<CUfunction> {
    let SavedLaunch { symbol, shape, arguments, .. } = &bundle.launch;
    // The driver wants it aligned, and text followed by a NUL.
    let mut image = vec![0u64; bundle.image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut image)[..bundle.image.len()].copy_from_slice(&bundle.image);
    let (mut module, mut kernel, mut offset, mut size) = (null_mut(), null_mut(), 0, 0);
    // SAFETY: passed on to the caller. The pointers are to live values, and the image stays.
    unsafe {
        api.cuModuleLoadDataEx(
            &mut module,
            image.leak().as_ptr().cast(),
            0,
            null_mut(),
            null_mut(),
        )
        .map_err(|error| {
            format!("the saved image does not load ({error}); replay on the same kind of GPU")
        })?;
        api.cuModuleGetFunction(&mut kernel, module, CString::new(&**symbol)?.as_ptr()).map_err(
            |error| format!("the saved image lacks its kernel ({error}); copy the bundle again"),
        )?;
        // The question about one too many is meant to fail, which a watcher would report.
        let asked = 0..arguments.len() + usize::from(watcher != Watcher::Tool);
        let sizes = asked.map_while(|at| {
            api.cuFuncGetParamInfo(kernel, at, &mut offset, &mut size).ok().map(|()| size)
        });
        if !sizes.eq(arguments.iter().map(Vec::len)) {
            return Err("the saved arguments do not fit the kernel; copy the bundle again, and replay with a driver for CUDA 12.4 or later".into());
        }
        // The launch fails, and says why, if it needed one of these and that was refused.
        if shape.shared_bytes > 0 {
            let _ = api.cuFuncSetAttribute(
                kernel,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shape.shared_bytes as i32,
            );
        }
        if shape.cluster.is_some() {
            let _ = api.cuFuncSetAttribute(kernel, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
        }
    }
    Ok(kernel)
}

/// # Safety
/// The arguments must fit the kernel.
unsafe fn start(api: &Api, kernel: CUfunction, saved: &SavedLaunch) -> Result<(), CallError> {
    let attribute = |id, words: &[u32]| {
        let mut value = CUlaunchAttributeValue::default();
        value.0[..words.len()].copy_from_slice(words);
        CUlaunchAttribute { id, value }
    };
    let shape = saved.shape;
    let cluster = shape.cluster.map(|it| attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &it));
    let cooperative = shape.cooperative.then(|| attribute(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &[1]));
    let mut attributes: Vec<_> = cluster.into_iter().chain(cooperative).collect();
    let config = CUlaunchConfig {
        gridDim: shape.grid,
        blockDim: shape.block,
        sharedMemBytes: shape.shared_bytes,
        hStream: null_mut(),
        attrs: attributes.as_mut_ptr(),
        numAttrs: attributes.len() as u32,
    };
    let mut list: Vec<_> = saved.arguments.iter().map(|it| it.as_ptr() as *mut c_void).collect();
    // SAFETY: passed on to the caller. The driver only reads the arguments.
    unsafe { api.cuLaunchKernelEx(&config, kernel, list.as_mut_ptr(), null_mut()) }
}

pub fn launch(bundle: &Bundle, limit: Duration, watcher: Watcher) -> Fallible<Ending> {
    let driver = Driver::load()?;
    let (api, mut device, mut context) = (driver.shared_api()?, 0, null_mut());
    // SAFETY: the pointers are to live values, and the image's checksum is that of one which loaded.
    // The kernel can reach only the memory that is made for it here.
    unsafe {
        api.cuInit(0)?;
        api.cuDeviceGet(&mut device, 0)?;
        api.cuCtxCreate_v2(&mut context, 0, device)?;
        place_memory(api, device, bundle)?;
        let launched = start(api, load(api, bundle, watcher)?, &bundle.launch);
        // Under CUDA_LAUNCH_BLOCKING the launch itself gives the fault.
        if let Some(error) = launched.err().filter(|it| !it.code.is_some_and(is_fault)) {
            return Err(format!(
                "the saved launch was refused ({error}); replay on the same kind of GPU"
            )
            .into());
        }
        let start = Instant::now();
        let is_running =
            || api.cuStreamQuery(null_mut()).is_err_and(|it| it.code == Some(Code::NOT_READY));
        while is_running() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (hung, end) = (is_running(), Instant::now());
        // Only a wait makes the driver print an assertion.
        let fault = || (!hung).then(|| api.cuCtxSynchronize().err()?.code).flatten();
        while !hung && fault().is_none() && end.elapsed() < watcher.delay() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let code = fault();
        Ok(Ending { code, hung, simulated: driver.is_simulated() })
    }
}

fn is_fault(code: Code) -> bool {
    matches!(code.class(), Class::RelaunchProcess | Class::ContextUnusable)
}
