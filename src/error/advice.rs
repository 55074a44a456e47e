//! The next step to suggest for an error that left the context alone.

use relight_sys::{Class, Code};
use std::io;

/// The driver gives 304 when it runs out of descriptors.
pub(crate) const LIMITS: &str = "check the process's limits, first that on open files (ulimit -n)";

pub(super) fn for_code(code: Code) -> &'static str {
    match code {
        Code::OUT_OF_MEMORY => "free some device memory, or ask for less",
        Code::NO_BINARY_FOR_GPU => {
            "the image is for another architecture, so rebuild it or use PTX"
        }
        Code::INVALID_PTX | Code::INVALID_IMAGE => "correct the image",
        Code::UNSUPPORTED_PTX_VERSION => "lower the PTX version, or upgrade the driver",
        Code::NOT_FOUND => "check the name, which is mangled in C++ without extern \"C\"",
        Code::OPERATING_SYSTEM => LIMITS,
        Code::LAUNCH_OUT_OF_RESOURCES => "launch fewer threads in each block",
        Code::COOPERATIVE_LAUNCH_TOO_LARGE => "launch no more blocks than fit the GPU at once",
        _ => match code.class() {
            Class::CallerMistake => "check the call's arguments",
            Class::Retryable | Class::NotAnError => "try again later",
            _ => "run `relight doctor` for a diagnosis",
        },
    }
}

/// The driver has one code for a lack of device memory, of host memory and of addresses.
pub(super) fn for_lack_of_room(call: &str) -> &'static str {
    match call {
        "cuInit" | "cuMemAddressReserve" => {
            "check what limits or takes the host's address space, such as ulimit -v or a sanitizer"
        }
        "cuMemHostRegister_v2" => "free some host memory, or pin less",
        _ => for_code(Code::OUT_OF_MEMORY),
    }
}

pub(super) fn for_io(error: &io::Error) -> &'static str {
    const OUT_OF_DESCRIPTORS: [Option<i32>; 2] = [Some(23), Some(24)];
    match error.kind() {
        _ if OUT_OF_DESCRIPTORS.contains(&error.raw_os_error()) => "raise the limit on open files",
        io::ErrorKind::OutOfMemory => "free some memory, or ask for less",
        io::ErrorKind::StorageFull => "free some space there",
        io::ErrorKind::NotFound | io::ErrorKind::IsADirectory => "check the path",
        io::ErrorKind::PermissionDenied => "check the permissions",
        _ => "remove that obstacle and try again",
    }
}
