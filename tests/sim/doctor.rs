//! `relight doctor`.

use crate::verdicts::STARTS;
use crate::watch::Tree;
use crate::{Run, relight};
use serde_json::{Value, json};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use support::common::*;

#[track_caller]
fn unhealthy(command: &mut Command) -> Value {
    let run = Run::of(command);
    let report = run.json();
    assert_eq!(run.status, 1, "{report}");
    assert!(
        report["verdict"] != "healthy"
            && report["remedy"].as_str().is_some_and(|it| !it.is_empty())
    );
    report
}

fn failing(calls: &str) -> Value {
    unhealthy(relight("doctor --sim --json --timeout-ms 3000").env("RELIGHT_SIM_FAIL", calls))
}

#[test]
fn a_healthy_driver_at_an_odd_path_exits_with_0() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"my \"lib\" $HOME \xFF.so"));
    std::fs::copy(sim_library(), &path).unwrap();
    let run = Run::of(
        relight("doctor --json --driver").arg(path.file_name().unwrap()).current_dir(&folder),
    );
    let report = run.json();
    assert_eq!(
        (run.status, &report["verdict"], &report["code"]),
        (0, &json!("healthy"), &json!(0)),
        "{report}"
    );
    assert_eq!(
        (&report["library"], &report["driver_version"]),
        (&json!(path.to_string_lossy()), &json!("13.0"))
    );
    assert_eq!([&report["simulated"], &report["gpus"][0]["private_copies_work"]], [true, true]);
    assert_eq!(report["drop_in"], json!({"works": true, "problem": null}));
}

#[test]
fn a_missing_drop_in_is_named_and_leaves_the_machine_healthy() {
    let run = Run::of(relight("doctor --sim --json").env("RELIGHT_DROPIN", "/no/such/library.so"));
    let drop_in = &run.json()["drop_in"];
    assert_eq!((run.status, &drop_in["works"]), (0, &json!(false)));
    assert_has(&drop_in["problem"], "cargo build --release --workspace");
}

#[test]
fn the_text_covers_each_finding() {
    let run = Run::of(&mut relight("doctor --sim"));
    for part in [
        "simulated",
        "Compute mode",
        "Watchdog",
        "MPS",
        "on 8 of 8",
        "Private copies work",
        "Drop-in          works",
        "healthy",
    ] {
        assert_has(&run.out, part);
    }
}

#[test]
fn each_kind_of_wrong_file_gets_its_own_message() {
    let (folder, library) = (tempfile::tempdir().unwrap(), std::fs::read(sim_library()).unwrap());
    let file = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    for (path, message) in [
        (folder.path().join("absent"), "does not exist"),
        (folder.path().to_owned(), "is a directory"),
        (file("empty", b""), "is an empty file"),
        (file("short", &library[..20_000]), "truncated"),
        (file("text", "not a library".repeat(50).as_bytes()), "not a"),
        (libc.into(), "not a CUDA driver"),
        ("/dev/zero".into(), "not a regular file"),
    ] {
        let report = unhealthy(relight("doctor --json --driver").arg(&path));
        assert_has(&report["reason"], message);
        assert_eq!((&report["library"], &report["simulated"]), (&json!(path), &json!(false)));
    }
}

#[test]
fn the_stub_is_named_with_its_remedy() {
    let mut command = relight("doctor --json");
    let report = unhealthy(
        command
            .env("RELIGHT_DRIVER", sim_library())
            .env("RELIGHT_SIM_FAIL", "cuDriverGetVersion=34"),
    );
    assert_eq!((&report["code"], &report["library"]), (&json!(34), &json!(sim_library())));
    assert_has(&report["reason"], "stub");
    assert_has(&report["remedy"], "out of the library path");
}

#[test]
fn the_search_takes_the_versioned_name_from_the_loader() {
    let tree = Tree::with_module("580.178.04");
    let link = tree.install("580.178.04");
    std::fs::write(tree.root().join("libcuda.so"), "").unwrap();
    let report = Run::of(
        relight("doctor --json").env_remove("RELIGHT_DRIVER").env("LD_LIBRARY_PATH", tree.root()),
    )
    .json();
    assert_eq!(
        (&report["library"], &report["origin"]),
        (&json!(link), &json!("found by the system's loader"))
    );
}

#[test]
fn each_way_of_not_starting_gets_the_librarys_verdict() {
    for (code, action, remedy) in STARTS {
        let report = failing(&format!("cuInit={code}"));
        assert_eq!((&report["verdict"], &report["code"]), (&json!(action), &json!(code)));
        assert_has(&report["remedy"], remedy);
    }
    assert_eq!(failing("cuCtxCreate_v2=46")["verdict"], "wait");
}

#[test]
fn a_mismatch_names_both_versions_and_an_unloaded_module_is_picked_up_again() {
    let tree = Tree::with_module("580.178.04");
    let mut command = relight("doctor --json --driver");
    command.arg(tree.install("595.45.04")).arg("--host-root").arg(tree.root());
    let report = unhealthy(command.env("RELIGHT_SIM_FAIL", "cuInit=803"));
    assert_has(&report["reason"], "version 595.45.04 and the kernel module 580.178.04");
    assert_has(
        &unhealthy(command.env("RELIGHT_SIM_FAIL", "cuInit=100"))["reason"],
        "finds no device",
    );
    tree.unload_module();
    assert_has(&unhealthy(&mut command)["reason"], "kernel module is not loaded");
    assert_eq!(Run::of(command.env_remove("RELIGHT_SIM_FAIL")).status, 0);
}

#[test]
fn garbage_without_an_error_calls_the_operator_and_resets_nothing() {
    let report = failing("cuLaunchKernel=0");
    assert_eq!(report["verdict"], "call-operator");
    assert_has(&report["remedy"], "nvidia-smi --gpu-reset");
}

#[test]
fn a_library_that_crashes_or_hangs_is_a_verdict() {
    assert_has(&failing("cuInit=crash")["reason"], "starting the driver: it ended with signal: 6");
    assert_has(
        &failing("cuLaunchKernel=hang")["reason"],
        "running the canary: it did not answer in time",
    );
}

#[test]
fn an_old_driver_is_healthy_without_its_missing_functions() {
    let report = Run::of(relight("doctor --sim --json").env("RELIGHT_SIM_PROFILE", "old")).json();
    assert_eq!([&report["verdict"], &report["driver_version"]], ["healthy", "11.4"]);
}
