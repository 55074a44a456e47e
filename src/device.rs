//! GPUs and their attributes.

use crate::attribute::attribute;
use crate::{Error, Result};
use relight_sys::types::*;
use relight_sys::{Api, CallError, Code};
use std::ffi::CStr;
use std::fmt::Write;

/// Who may have a context on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum ComputeMode {
    /// Anyone.
    Default,
    /// One owner at a time, which rules out standbys.
    Exclusive,
    /// Nobody.
    Prohibited,
}

/// A description of a GPU. [`Context::attribute`](crate::Context::attribute) reads the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Device {
    /// Its position in the driver's list, which can change when a GPU goes away.
    pub ordinal: u32,
    /// Its product name.
    pub name: String,
    /// Its identity, as `nvidia-smi -L` prints it, except that a MIG slice's begins with `GPU-` too.
    pub uuid: String,
    /// Its memory, in bytes.
    pub memory: u64,
    /// Its compute capability: major and minor.
    pub capability: (u32, u32),
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// How many threads each of them can hold.
    pub threads_per_multiprocessor: u32,
    /// The most threads in one block.
    pub max_threads_per_block: u32,
    /// The largest block in each dimension.
    pub max_block: [u32; 3],
    /// The largest grid in each dimension.
    pub max_grid: [u32; 3],
    /// Who may use it.
    pub compute_mode: ComputeMode,
    /// Whether the system ends kernels that run for long.
    pub watchdog: bool,
    /// Whether it is shared through MPS. Before CUDA 12.3, whether the daemon's socket is there.
    pub mps: bool,
}

/// Which GPU to use.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "process", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Choice {
    Ordinal(u32),
    Uuid(String),
}

impl Device {
    /// Under MPS, a client that vanishes or traps can take the server's other clients with it.
    pub(crate) fn allows_kills(&self, even_under_mps: bool) -> bool {
        !self.mps || even_under_mps
    }

    /// Why a context's successor must wait for it to go, and a standby is of no use, if that is so.
    pub(crate) fn obstacle_to_overlap(&self) -> Option<&'static str> {
        if self.mps {
            Some("under MPS a fault reaches every context")
        } else {
            (self.compute_mode != ComputeMode::Default)
                .then_some("the compute mode allows one context")
        }
    }

    pub(crate) fn all(api: &Api) -> Result<Vec<Device>> {
        (0..count(api)?).map(|ordinal| Ok(Device::read(api, ordinal)?.1)).collect()
    }

    pub(crate) fn find(api: &Api, choice: &Choice) -> Result<(CUdevice, Device)> {
        let count = count(api)?;
        match choice {
            Choice::Ordinal(ordinal) if *ordinal < count => Device::read(api, *ordinal),
            Choice::Ordinal(ordinal) => {
                Error::invalid(format!("there is no GPU {ordinal}; choose one below {count}"))
            }
            Choice::Uuid(uuid) => {
                let all = (0..count).map(|ordinal| Device::read(api, ordinal));
                let (all, wanted) = (all.collect::<Result<Vec<_>>>()?, bare_uuid(uuid));
                let fits = |it: &&(CUdevice, Device)| bare_uuid(&it.1.uuid).starts_with(&wanted);
                let problem = match all.iter().filter(fits).collect::<Vec<_>>()[..] {
                    [only] if !wanted.is_empty() => return Ok(only.clone()),
                    [_, _, ..] if !wanted.is_empty() => "more than one",
                    _ => "no",
                };
                let present: Vec<_> = all.iter().map(|(_, device)| &*device.uuid).collect();
                Error::invalid(format!(
                    "there is {problem} GPU {uuid}; choose from {}",
                    present.join(", ")
                ))
            }
        }
    }

    fn read(api: &Api, ordinal: u32) -> Result<(CUdevice, Device)> {
        describe(api, ordinal).map_err(Error::unjudged)
    }
}

/// A UUID, or the start of one, in small letters and without its prefix.
pub(crate) fn bare_uuid(text: &str) -> String {
    let text = text.trim().to_lowercase();
    ["gpu-", "mig-"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(&text).into()
}

fn count(api: &Api) -> Result<u32> {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { api.cuDeviceGetCount(&mut count) }.map_err(Error::unjudged)?;
    match u32::try_from(count) {
        Ok(count @ 1..) => Ok(count),
        _ => Err(Error::Driver { call: "cuDeviceGetCount", code: Code::NO_DEVICE }),
    }
}

fn describe(api: &Api, ordinal: u32) -> Result<(CUdevice, Device), CallError> {
    let (mut raw, mut name, mut uuid, mut memory) = (0, [0u8; 256], CUuuid::default(), 0);
    // SAFETY: each pointer is to a live value, and the name has the stated room.
    unsafe {
        api.cuDeviceGet(&mut raw, ordinal as i32)?;
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, raw)?;
        api.cuDeviceGetUuid_v2(&mut uuid, raw)?;
        api.cuDeviceTotalMem_v2(&mut memory, raw)?;
    }
    let get = |which| attribute(api, raw, which).map(i32::unsigned_abs);
    let three = |first| Ok([get(first)?, get(first + 1)?, get(first + 2)?]);
    let device = Device {
        ordinal,
        name: c_text(&name),
        uuid: format_uuid(&uuid),
        memory: memory as u64,
        capability: (
            get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        threads_per_multiprocessor: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
        max_threads_per_block: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        max_block: three(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
        max_grid: three(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
        compute_mode: match get(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? {
            0 => ComputeMode::Default,
            CU_COMPUTEMODE_PROHIBITED => ComputeMode::Prohibited,
            _ => ComputeMode::Exclusive,
        },
        watchdog: get(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
        mps: crate::mps::is_client(api, raw)?,
    };
    Ok((raw, device))
}

/// The text before the first NUL of a buffer that the driver filled.
pub(crate) fn c_text(buffer: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(buffer).map_or(buffer, CStr::to_bytes);
    String::from_utf8_lossy(text).trim_end().to_owned()
}

fn format_uuid(uuid: &CUuuid) -> String {
    let mut text = String::from("GPU");
    for (index, byte) in uuid.bytes.iter().enumerate() {
        let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
        let _ = write!(text, "{dash}{byte:02x}");
    }
    text
}
