//! The driver watch, on stand-in trees.

use crate::Lab;
use proptest::prelude::*;
use relight::Change::*;
use relight::Isolation::Shared;
use relight::{Driver, Host, KernelModule, Watch};
use std::fs;
use std::path::{Path, PathBuf};
use support::common::*;

/// Stand-ins for /proc, /sys and /dev, and a folder for the library.
pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn with_module(version: &str) -> Tree {
        let tree = Tree(tempfile::tempdir().unwrap());
        tree.write("sys/module/ext4/initstate", "live\n");
        tree.load_module(version);
        tree
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }

    fn load_module(&self, version: &str) {
        self.write("sys/module/nvidia/initstate", "live\n");
        self.write(
            "proc/driver/nvidia/version",
            format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Mon\n"),
        );
        self.write("proc/driver/nvidia/gpus/0000:01:00.0/information", "");
        self.write("dev/nvidiactl", "");
    }

    /// The old folder is kept elsewhere, so that the next cannot get its inode.
    pub fn unload_module(&self) {
        let attic = tempfile::tempdir_in(self.root()).unwrap().keep();
        fs::rename(self.root().join("sys/module/nvidia"), attic.join("nvidia")).unwrap();
        fs::remove_dir_all(self.root().join("proc/driver/nvidia")).unwrap();
    }

    /// Installs the simulator's library as a package manager would, and returns the link to it.
    pub fn install(&self, version: &str) -> PathBuf {
        let (file, link) = (format!("libcuda.so.{version}"), self.root().join("libcuda.so.1"));
        fs::copy(sim_library(), self.root().join(&file)).unwrap();
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(file, &link).unwrap();
        link
    }

    fn watch(&self, driver: &Driver) -> Watch {
        Watch::new(&driver.clone().with_host_root(self.root()))
    }
}

#[test]
fn the_module_is_seen_to_go_to_come_back_and_to_be_reloaded() {
    let (lab, tree, bus) = (Lab::new(), Tree::with_module("580.178.04"), "0000:01:00.0".to_owned());
    let mut watch = tree.watch(&lab.driver);
    assert_eq!(
        (watch.changes(), watch.host().module_version.as_deref()),
        (vec![], Some("580.178.04"))
    );
    tree.write("sys/module/nvidia/initstate", "going\n");
    assert_eq!(watch.changes(), [ShuttingDown]);
    tree.unload_module();
    assert_eq!(
        (watch.changes(), watch.host().module),
        (vec![ModuleUnloaded, DeviceGone(bus.clone())], KernelModule::Absent)
    );
    tree.load_module("580.178.04");
    assert_eq!(watch.changes(), [ModuleLoaded, DeviceAdded(bus)]);
    tree.unload_module();
    tree.load_module("580.178.04");
    assert_eq!((watch.changes(), lab.sim.calls()), (vec![ModuleReloaded], 0));
}

#[test]
fn access_is_seen_to_be_lost_and_restored() {
    let (lab, tree) = (Lab::new(), Tree::with_module("580.178.04"));
    let mut watch = tree.watch(&lab.driver);
    fs::remove_file(tree.root().join("dev/nvidiactl")).unwrap();
    assert_eq!(watch.changes(), [AccessLost]);
    tree.write("dev/nvidiactl", "");
    assert_eq!(watch.changes(), [AccessRestored]);
}

#[test]
fn the_control_device_is_opened_only_while_the_module_is_live() {
    let (lab, tree) = (Lab::new(), Tree::with_module("580.178.04"));
    let has_access = || tree.watch(&lab.driver).host().has_access;
    for (state, is_live) in [("going", false), ("coming", false), ("live", true)] {
        tree.write("sys/module/nvidia/initstate", state);
        assert_eq!(has_access(), is_live);
    }
    // A container keeps its copy of the version file.
    fs::remove_dir_all(tree.root().join("sys/module/nvidia")).unwrap();
    assert_eq!(
        (has_access(), tree.watch(&lab.driver).host().module),
        (false, KernelModule::Absent)
    );
}

#[test]
fn a_remedy_takes_the_machine_and_the_librarys_place_into_account() {
    let (lab, tree) = (Lab::new(), Tree::with_module("580.178.04"));
    let error = |code| {
        lab.sim.inject(relight::sim::Injection::new(relight::Code(code)));
        lab.builder(Shared).build().unwrap_err()
    };
    let verdict =
        |code| lab.driver.clone().with_host_root(tree.root()).diagnose(&error(code), Shared);
    assert_has(verdict(999), "nvidia-modprobe -c 0 -u");
    tree.write("dev/nvidia-uvm", "");
    assert_has(verdict(999), "after a suspend");
    fs::remove_file(tree.root().join("dev/nvidiactl")).unwrap();
    assert_has(verdict(100), "cannot open /dev/nvidiactl");

    let compat = tree.root().join("cuda/compat/libcuda.so.570.1");
    tree.write("cuda/compat/libcuda.so.570.1", fs::read(sim_library()).unwrap());
    // SAFETY: it is the simulator.
    let driver = unsafe { Driver::open(compat) }.unwrap().with_host_root(tree.root());
    assert_has(driver.diagnose(&error(803), Shared), "take its folder out of the library path");

    tree.unload_module();
    tree.write("dev/dxg", "");
    tree.write("usr/lib/wsl/lib/libcuda.so.1", "");
    assert_has(verdict(100), "put /usr/lib/wsl/lib first");
    assert_has(verdict(500), "container toolkit");
}

#[test]
fn missing_files_mean_unknown_and_not_absent() {
    let (lab, tree) = (Lab::new(), Tree::with_module("580.178.04"));
    tree.unload_module();
    tree.write("dev/dxg", "");
    assert_eq!(tree.watch(&lab.driver).host().module, KernelModule::Unknown);
    assert_eq!(
        Host::read(&lab.driver.clone().with_host_root("/no/such")).module,
        KernelModule::Unknown
    );
}

#[test]
fn an_upgrade_is_seen_and_the_verdict_names_both_versions() {
    let (lab, tree) = (Lab::new(), Tree::with_module("580.178.04"));
    // SAFETY: it is the simulator.
    let driver =
        unsafe { Driver::open(tree.install("580.178.04")) }.unwrap().with_host_root(tree.root());
    let mut watch = Watch::new(&driver);
    tree.install("595.45.04");
    let changes: Vec<_> = watch.changes().iter().map(ToString::to_string).collect();
    assert_eq!(
        changes,
        [
            "the library was replaced on disk",
            "the library is version 595.45.04 and the kernel module 580.178.04"
        ]
    );
    assert_eq!(watch.changes(), []);

    lab.sim.inject(relight::sim::Injection::new(relight::Code(803)));
    let mismatch = lab.builder(Shared).build().unwrap_err();
    tree.unload_module();
    tree.load_module("595.45.04");
    let verdict = driver.diagnose(&mismatch, Shared);
    assert_eq!(verdict.action, relight::Action::NewProcess);
    assert_has(verdict.reason, "version 580.178.04 and the kernel module 595.45.04");
}

proptest! {
    #[test]
    fn any_text_in_proc_gives_a_plain_version_or_none(
        text in prop_oneof![prop::collection::vec(any::<u8>(), 0..300), "[0-9. \r\n\u{feff}a]{0,40}".prop_map(String::into_bytes)],
    ) {
        let (lab, tree) = (Lab::new(), Tree::with_module("1"));
        for file in ["proc/driver/nvidia/version", "sys/module/nvidia/version", "sys/module/nvidia/initstate"] {
            tree.write(file, &text);
        }
        let version = tree.watch(&lab.driver).host().module_version.clone();
        prop_assert!(version.iter().flat_map(|it| it.split('.')).all(|part| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit())));
    }
}
