//! What each code means that starting the driver or making a context can give, and what cures it.
//! The same code has several causes, which the library's place and the process's state tell apart.

use super::diagnose::{RESET, Situation};
use super::{Host, KernelModule, process};
use crate::Action::{self, *};
use crate::context::Generation;
use crate::error::LIMITS;
use crate::{Class, Code, ComputeMode, Isolation, Verdict};
use std::path::Path;

/// An action, a reason and a remedy.
type Finding = (Action, String, &'static str);

fn say(action: Action, reason: &str, remedy: &'static str) -> Finding {
    (action, reason.into(), remedy)
}

const RELOAD_UVM: &str = "have every GPU process stopped and nvidia_uvm reloaded (modprobe -r nvidia_uvm; modprobe nvidia_uvm)";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

impl Situation<'_> {
    /// `is_from_init` says that `cuInit` gave the code, before any context was asked for.
    pub(super) fn for_code(&self, code: Code, is_from_init: bool) -> Verdict {
        let (action, reason, remedy) = self
            .whatever_came_before(code, is_from_init)
            .or_else(|| self.poisoned(code))
            .unwrap_or_else(|| self.in_a_fresh_copy(code));
        Verdict::new(action, Some(code), reason, remedy)
    }

    /// The codes that mean the same after a fault.
    fn whatever_came_before(&self, code: Code, is_from_init: bool) -> Option<Finding> {
        let mode = self.device.map(|device| device.compute_mode);
        Some(match code {
            Code::DEVICE_UNAVAILABLE | Code::UNKNOWN if mode == Some(ComputeMode::Prohibited) => {
                say(
                    CallOperator,
                    "the GPU's compute mode prohibits contexts",
                    "have it set to default with nvidia-smi",
                )
            }
            Code::DEVICE_UNAVAILABLE => say(
                Wait,
                "the GPU is busy: in exclusive mode with another owner, or being reset",
                "try again when its owner has let go or the reset is over; on a vGPU, check its licence",
            ),
            Code::UNKNOWN => self.unknown(),
            Code::NO_DEVICE => self.no_device(),
            Code::OUT_OF_MEMORY => out_of_memory(is_from_init),
            Code::NOT_PERMITTED => say(
                CallOperator,
                "the process may not use the GPU, as when a container loses its devices",
                "have the container made again, or access to /dev/nvidia* restored",
            ),
            Code::SYSTEM_DRIVER_MISMATCH | Code::COMPAT_NOT_SUPPORTED_ON_DEVICE => {
                self.mismatch(code)
            }
            Code::SYSTEM_NOT_READY | Code::FABRIC_NOT_READY => say(
                Wait,
                "the GPU fabric is not ready, or a confidential GPU has not been marked so",
                "try again once nvidia-fabricmanager is running, or the GPU has been attested",
            ),
            Code::MPS_SERVER_NOT_READY => self.mps_refusal(),
            Code::MPS_MAX_CLIENTS_REACHED | Code::MPS_MAX_CONNECTIONS_REACHED => {
                say(Wait, "the MPS server is full", "try again when a client has left")
            }
            Code::MPS_CONNECTION_FAILED | Code::MPS_RPC_FAILURE => say(
                CallOperator,
                "the MPS server does not answer, or is another user's",
                "have it restarted, or do without it by naming an empty folder in CUDA_MPS_PIPE_DIRECTORY",
            ),
            Code::DEINITIALIZED => {
                say(NewProcess, "the driver is shutting down with the process", "let it exit")
            }
            Code::ECC_UNCORRECTABLE | Code::NVLINK_UNCORRECTABLE => {
                say(CallOperator, "the hardware reports an uncorrectable error", RESET)
            }
            Code::JIT_COMPILER_NOT_FOUND => say(
                CallOperator,
                "the driver cannot find its PTX compiler, which the canary needs",
                "install the libnvidia-ptxjitcompiler of the driver's version beside it",
            ),
            Code::JIT_COMPILATION_DISABLED => say(
                CallOperator,
                "compiling PTX is switched off, and the canary is PTX",
                "unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
            ),
            _ => return None,
        })
    }

    fn poisoned(&self, code: Code) -> Option<Finding> {
        let is_poison = matches!(code.class(), Class::RelaunchProcess | Class::ContextUnusable)
            || self.fault.as_ref().is_some_and(|fault| fault.code == Some(code));
        let reason = format!("this copy of the driver is finished: a new context gets {code} too");
        let remedy = "restart the process, or use private or process isolation";
        (self.isolation == Isolation::Shared && is_poison).then_some((NewProcess, reason, remedy))
    }

    fn in_a_fresh_copy(&self, code: Code) -> Finding {
        let gives = format!("making a context gives {code}");
        let (reason, remedy) = match code {
            Code::NOT_INITIALIZED => ("the driver did not finish starting".into(), RELOAD_UVM),
            Code::STUB_LIBRARY => (
                "the library is the toolkit's stub".into(),
                "take its folder out of the library path, or set RELIGHT_DRIVER to the real driver",
            ),
            Code::INVALID_DEVICE => match std::env::var(VISIBLE) {
                Ok(list) if has_duplicate(&list) => (
                    format!("{VISIBLE} is {list:?}, which names a GPU twice"),
                    "name each one once",
                ),
                _ => (
                    "the driver cannot use one of the machine's GPUs".into(),
                    "have nvidia-smi checked for a dead one, and that one repaired or hidden",
                ),
            },
            Code::DEVICE_NOT_LICENSED => (
                "the vGPU has no licence".into(),
                "have nvidia-gridd and its licence server checked",
            ),
            Code::OPERATING_SYSTEM
                if !process::is_short_of_descriptors() && process::is_sandboxed() =>
            {
                (
                    "the system refused the driver something, and the process is in a sandbox"
                        .into(),
                    "allow it Unix sockets, memfd_create and /proc, and check its limits (ulimit -n)",
                )
            }
            Code::OPERATING_SYSTEM => ("the system refused the driver something".into(), LIMITS),
            Code::NOT_FOUND if self.has("dev/dxg") => (
                "the driver cannot find a part of itself, as in an outdated container on WSL"
                    .into(),
                "update NVIDIA's container toolkit to 1.14.4, or Docker Desktop to 4.31",
            ),
            _ if code.class() == Class::Retryable => return (Wait, gives, "try again later"),
            _ => (
                gives,
                "have nvidia-smi and the kernel log checked; restarting is unlikely to help",
            ),
        };
        (CallOperator, reason, remedy)
    }

    /// Whether the host has this file.
    fn has(&self, path: &str) -> bool {
        self.driver.host_root().is_some_and(|root| root.join(path).exists())
    }

    fn unknown(&self) -> Finding {
        if self.fault.as_ref().is_some_and(|fault| fault.code != Some(Code::UNKNOWN)) {
            let reason = "the GPU has not come back from its fault yet, as after a watchdog reset";
            say(Wait, reason, "try again in a few seconds")
        } else if self.has("dev/nvidiactl") && !self.has("dev/nvidia-uvm") {
            let remedy =
                "have nvidia-modprobe -c 0 -u run on the host, and any container made again";
            say(CallOperator, "the driver cannot start without /dev/nvidia-uvm", remedy)
        } else {
            let reason = "the driver cannot start and does not say why, as happens after a suspend";
            say(CallOperator, reason, RELOAD_UVM)
        }
    }

    fn mps_refusal(&self) -> Finding {
        const WHY: &str = "the MPS server takes no new client, as after a fault until all that it reached have gone";
        // The shared copy can never leave.
        let is_in_the_way = |it: &std::sync::Arc<Generation>| {
            !it.domain.is_private() && it.device.mps && it.check_for_fault().is_some()
        };
        match Generation::all_on(self.driver).iter().any(is_in_the_way) {
            true => (
                NewProcess,
                format!("{WHY}, and this process's shared copy is one"),
                "restart the process",
            ),
            false => say(
                Wait,
                WHY,
                "try again in a few seconds; if it lasts, have those ended, and this process too if \
                 another library in it used the GPU",
            ),
        }
    }

    fn no_device(&self) -> Finding {
        const WSL_LIBRARY: &str = "usr/lib/wsl/lib/libcuda.so.1";
        let host = Host::read(self.driver);
        let is_from_wsl = self.driver.path().to_string_lossy().contains("/wsl/");
        let (reason, remedy) = match (host.module, std::env::var(VISIBLE)) {
            (KernelModule::Absent | KernelModule::Unloading, _) => (
                "the library is a real driver, but the nvidia kernel module is not loaded".into(),
                "have the module loaded (modprobe nvidia), or use a machine with a GPU",
            ),
            _ if self.has(WSL_LIBRARY) && !is_from_wsl => (
                format!("{} is a driver for Linux, and this is WSL", self.driver.path().display()),
                "remove that driver, or put /usr/lib/wsl/lib first in the library path",
            ),
            (KernelModule::Loaded, _) if !host.has_access => (
                "the library is a real driver, but this process cannot open /dev/nvidiactl".into(),
                "pass the GPU to the container or service (--gpus, PrivateDevices=no), or join the group that owns it",
            ),
            (_, Ok(list)) => (
                format!("the driver finds no device, with {VISIBLE} set to {list:?}"),
                "unset that variable, or name a GPU that exists",
            ),
            _ => (
                "the library is a real driver, but it finds no device".into(),
                "check with nvidia-smi that a GPU is there and, in a container, passed through",
            ),
        };
        (CallOperator, reason, remedy)
    }

    fn mismatch(&self, code: Code) -> Finding {
        let host = Host::read(self.driver);
        let in_use = match self.isolation {
            Isolation::Shared => self.driver.release(),
            Isolation::Private => host.library_version.as_deref(),
        };
        let versions = format!(
            "the library is version {} and the kernel module {}",
            in_use.unwrap_or("unknown"),
            host.module_version.as_deref().unwrap_or("unknown"),
        );
        let is_upgraded_on_disk = in_use != host.library_version.as_deref();
        let (action, why, remedy) = if code == Code::COMPAT_NOT_SUPPORTED_ON_DEVICE {
            (
                CallOperator,
                "and this GPU has no forward compatibility",
                "take the compat library out of the library path, or reboot if the driver was upgraded",
            )
        } else if is_compat(self.driver.path()) {
            (
                CallOperator,
                "and the library is one for forward compatibility that does not fit",
                "take its folder out of the library path and of ld.so.conf, so that the host's own is found",
            )
        } else if is_upgraded_on_disk && host.library_version == host.module_version {
            (
                NewProcess,
                "since this process loaded it before an upgrade",
                "restart the process, or use a private copy, which comes from the new file",
            )
        } else if process::is_mount_point(self.driver.path()) {
            (
                CallOperator,
                "and a container keeps the library that it was started with",
                "have the container made again, after the host's kernel module is reloaded if that is the older",
            )
        } else {
            (
                CallOperator,
                "as after an upgrade without a reboot",
                "have the kernel module reloaded, or the machine rebooted",
            )
        };
        (action, format!("{versions}, {why}"), remedy)
    }
}

/// `cuInit` takes no device memory to speak of, but reserves about 13 GiB of addresses.
fn out_of_memory(is_from_init: bool) -> Finding {
    match (is_from_init, process::has_address_limit()) {
        (true, true) => say(
            CallOperator,
            "the driver cannot reserve its addresses within the process's limit",
            "lift the limit on address space (ulimit -v), and limit memory with a cgroup instead",
        ),
        (true, _) if process::guards_shadow_gap() => say(
            CallOperator,
            "AddressSanitizer holds addresses that the driver needs",
            "set ASAN_OPTIONS=protect_shadow_gap=0",
        ),
        (true, _) => say(
            Wait,
            "the driver cannot get the address space or the memory that it needs on the host",
            "try again when host memory has been freed; if it lasts, look for what takes the \
             process's addresses, such as a sanitizer, a sandbox or strict overcommit",
        ),
        (false, true) => say(
            Wait,
            "there is no room for a context, on the GPU or within the process's limit on addresses",
            "try again when memory has been freed, or lift that limit (ulimit -v)",
        ),
        (false, false) => {
            say(Wait, "the GPU has no room for a context", "try again when memory has been freed")
        }
    }
}

fn has_duplicate(list: &str) -> bool {
    let mut seen = std::collections::HashSet::new();
    !list.split(',').all(|name| seen.insert(name.trim()))
}

/// NVIDIA's packages keep it in `compat`, and conda's in `cuda-compat`.
fn is_compat(library: &Path) -> bool {
    let file = library.canonicalize().unwrap_or(library.into());
    file.ancestors().skip(1).take(2).any(|folder| folder.to_string_lossy().ends_with("compat"))
}
