//! Other kinds of machine, on mocks: Nix, WSL, preloaded layers, MIG, old drivers under MPS, and
//! processes with limits.

use crate::{driver, private, set_env};
use relight::Isolation::{Private, Shared};
use relight::sim::{Injection, Sim};
use relight::{Access, Code, Context, CopyError, Driver, DurableBuffer, Error, Monitor, Nvml};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use support::common::*;
use support::fork::assert_in_fork;
use support::harness;

/// Builds one of the C files in this folder as the library `file`.
fn build(source: &str, file: PathBuf, flags: &[&str]) -> PathBuf {
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/isolated").join(source);
    build_library(&source, file, &[&["-D_GNU_SOURCE"], flags, &["-ldl"]].concat())
}

fn mock_driver(file: PathBuf, flags: &[&str]) -> Driver {
    // SAFETY: the library does nothing when it is loaded.
    unsafe { Driver::open(build("mock_driver.c", file, flags)) }.unwrap()
}

pub fn a_private_copy_finds_libraries_on_the_drivers_own_search_path() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store");
    let whole = store.to_str().unwrap();
    for (number, (tags, path)) in
        [("enable", whole), ("disable", whole), ("enable", "/no:$ORIGIN/../store")]
            .iter()
            .enumerate()
    {
        let compiler = format!("libcompiler{number}.so.1");
        build("layer.c", store.join(&compiler), &[]);
        let needs = format!("-DCOMPILER={compiler:?}");
        let flag = format!("-Wl,--{tags}-new-dtags,-rpath,{path}");
        let driver =
            mock_driver(folder.path().join(format!("{number}/libcuda.so.1")), &[&flag, &needs]);
        for isolation in [Private, Shared] {
            assert_eq!(
                Context::new(&driver, isolation).unwrap_err().code(),
                Some(Code::NO_DEVICE),
                "{flag}"
            );
        }
    }
}

pub fn a_library_that_opens_no_device_gets_no_private_context() {
    let folder = tempfile::tempdir().unwrap();
    let error =
        Context::new(&mock_driver(folder.path().join("libcuda.so.1"), &[]), Private).unwrap_err();
    assert!(matches!(error, Error::Copy(CopyError::Unsupported(_))));
    assert_has(error, "as on WSL");
}

pub fn a_fork_of_a_host_that_started_the_driver_is_refused_and_another_fork_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let file = build("mock_driver.c", folder.path().join("libcuda.so.1"), &[]);
    // SAFETY: the library does nothing when it is loaded, and its `cuInit` takes flags.
    unsafe {
        let start = || Driver::open(&file).unwrap().shared_api().map(drop);
        let host = libloading::Library::new(&file).unwrap();
        assert_in_fork(|| start().is_ok());
        assert_eq!(host.get::<extern "C" fn(u32) -> i32>("cuInit").unwrap()(0), 0);
        assert_in_fork(|| matches!(start(), Err(Error::Forked)));
    }
}

pub fn be_under_a_layer() {
    assert_has(Context::new(&driver(), Private).unwrap_err(), "a preloaded layer answers");
    assert_works(&Context::new(&driver(), Shared).unwrap());
}

pub fn recover_under_a_layer() {
    Kit::new(&Context::builder(&driver()).primary().build().unwrap()).unwrap().fault().unwrap_err();
    // SAFETY: no other thread uses the driver.
    unsafe { relight::dropin::DropIn::find().unwrap().recover() }.unwrap();
    assert_works(&Context::builder(&driver()).primary().build().unwrap());
}

pub fn under_a_layer_private_copies_are_refused_and_the_drop_in_works() {
    let folder = tempfile::tempdir().unwrap();
    let layer = build("layer.c", folder.path().join("liblayer.so"), &[]);
    let with_driver = format!("{} {}", layer.display(), sim_library().display());
    let mut crate_alone = harness::process_for("machines::be_under_a_layer");
    assert!(crate_alone.env("LD_PRELOAD", with_driver).status().unwrap().success());
    let mut dropped_in = harness::under_drop_in("machines::recover_under_a_layer");
    assert!(dropped_in.env("LD_PRELOAD", layer).status().unwrap().success());
}

pub fn be_in_the_legacy_layout() {
    let (context, on_heap) = (private(), vec![0u8; 1 << 30]);
    let (address, range) = (on_heap.as_ptr() as u64, relight_sys::DURABLE_ADDRESSES);
    assert!(address < 0x7000_0000_0000 && !range.contains(&address), "{address:#x}");
    let kept = DurableBuffer::upload(&context, &[7u8]).unwrap().attach(&context, Access::ReadOnly);
    assert_eq!(context.create_stream().unwrap().to_vec(&kept.unwrap()).unwrap(), [7]);
}

pub fn the_legacy_layout_puts_no_host_memory_among_the_durable_addresses() {
    let mut command = harness::process_for("machines::be_in_the_legacy_layout");
    // SAFETY: it is one system call.
    let set_layout = || match unsafe { libc::personality(libc::ADDR_COMPAT_LAYOUT as _) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    };
    // SAFETY: as above.
    match unsafe { command.pre_exec(set_layout) }.status() {
        Ok(status) => assert!(status.success()),
        Err(error) => harness::skip(format!("the layout cannot be chosen here: {error}")),
    }
}

pub fn nvml_finds_a_mig_slice_and_loses_only_the_gpu_that_is_lost() {
    let (folder, sim) = (tempfile::tempdir().unwrap(), Sim::default());
    let file =
        build("mock_nvml.c", folder.path().join("nvml.so"), &["-Wl,-soname,libnvidia-ml.so.1"]);
    sim.set_devices(3);
    let devices = Driver::simulated(&sim).devices().unwrap();
    set_env("MOCK_GPU", &devices[1].uuid);
    set_env("MOCK_SLICE", devices[2].uuid.replace("GPU-", "MIG-"));
    // SAFETY: the library does nothing when it is loaded.
    let _mock = unsafe { libloading::Library::new(file) }.unwrap();
    let nvml = Nvml::open().unwrap();
    let statuses =
        devices.iter().map(|it| nvml.status(it).map(|it| (it.lost, it.uncorrected_ecc)).unwrap());
    assert_eq!(statuses.collect::<Vec<_>>(), [(true, None), (false, Some(5)), (false, Some(5))]);
}

pub fn a_driver_that_cannot_tell_is_under_mps_if_the_daemons_socket_is_there() {
    let (folder, sim) = (tempfile::tempdir().unwrap(), Sim::default());
    set_env("CUDA_MPS_PIPE_DIRECTORY", folder.path());
    let is_under_mps = || Driver::simulated(&sim).devices().unwrap()[0].mps;
    let socket = folder.path().join("control");
    let _daemon = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert!(!is_under_mps());
    sim.remove_attribute(relight::sys::CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
    assert!(is_under_mps());
    std::fs::remove_file(socket).unwrap();
    assert!(!is_under_mps());
}

pub fn a_remedy_takes_the_processs_limits_and_environment_into_account() {
    let verdict_on = |code| {
        let sim = Sim::default();
        sim.inject(Injection::new(code).at("cuInit"));
        let driver = Driver::simulated(&sim);
        driver.diagnose(&Context::new(&driver, Private).unwrap_err(), Private)
    };
    assert_has(verdict_on(Code::INVALID_DEVICE), "a dead one");
    set_env("CUDA_VISIBLE_DEVICES", "1,2, 2");
    assert_has(verdict_on(Code::INVALID_DEVICE), "names a GPU twice");
    assert_has(verdict_on(Code::OUT_OF_MEMORY), "wait: the driver cannot get the address space");
    let lower = |resource, limit| {
        let limits = libc::rlimit { rlim_cur: limit, rlim_max: limit };
        // SAFETY: the pointer is to a live value.
        assert_eq!(unsafe { libc::setrlimit(resource, &limits) }, 0);
    };
    lower(libc::RLIMIT_AS, 64 << 30);
    assert_has(
        verdict_on(Code::OUT_OF_MEMORY),
        "call-operator: the driver cannot reserve its addresses",
    );
    lower(libc::RLIMIT_NOFILE, 32);
    assert_has(verdict_on(Code::OPERATING_SYSTEM), "first that on open files");
}
