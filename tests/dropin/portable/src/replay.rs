//! Saving the launch that faulted, and running it again.

use crate::replay;
use relight::dropin::internal::Bundle;
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use support::common::{assert_has, relight_program};
use support::cuda::*;
use support::harness::{self, Test, tests};

pub const TESTS: &[Test] = tests![
    replay::a_saved_launch_faults_again_with_its_own_memory,
    replay::a_program_that_exits_or_aborts_at_its_fault_leaves_a_bundle,
    replay::a_bundle_keeps_to_its_limit_and_one_that_cannot_be_written_fails_no_recovery,
    replay::an_assertion_and_a_hang_are_replayed_too,
    replay::a_damaged_bundle_gets_a_clear_error,
];

pub const PROGRAMS: &[Test] = tests![recovers, exits, aborts, asserts_and_hangs];

/// Sums a table of 3 MiB, and 4 MiB more that are not there.
fn overrun() -> Kit {
    let (kit, table) = (Kit::in_primary(), made!(cuMemAlloc_v2(3 << 20)));
    write(table + 8, 0xABCD);
    write(kit.cell, made!(cuMemAllocHost_v2(64)));
    let sum = made!(cuModuleGetFunction(kit.module, c"work_checksum"));
    launch(sum, 0, &[kit.cell + 8, table + 8, 7 << 17]);
    assert_eq!(code!(cuCtxSynchronize()), 700);
    kit
}

fn recovers() {
    let kit = overrun();
    println!("{}", recover().blame.incident.unwrap_or_default());
    kit.assert_works();
}

fn exits() {
    overrun();
}

fn aborts() {
    overrun();
    // SAFETY: it has no preconditions. Like an abort it runs no handlers, and it dumps no core.
    unsafe { libc::_exit(0) };
}

fn asserts_and_hangs() {
    let kit = Kit::in_primary();
    let module = made!(cuModuleLoadData(&*image(relight::kernels::FAULTS)));
    launch(made!(cuModuleGetFunction(module, c"fault_assert")), 0, &[kit.cell, 0]);
    recover();
    drop_in().set_deadline(Some(Duration::from_millis(600))).unwrap();
    kit.spin(0, Duration::from_secs(4));
    recover();
}

/// Runs `program` after the shell command `before`, and returns its bundles and what it printed.
fn save(folder: &Path, before: &str, program: &str) -> (Vec<PathBuf>, String) {
    let (mut command, folder) = (Command::new("sh"), folder.join(format!("it's {program}")));
    command.args(["-ec", &format!(r#"{before}; exec "$@""#), "sh"]).arg(relight_program());
    command.args(["run", "--incidents"]).arg(&folder).arg(std::env::current_exe().unwrap());
    let output = command.env(harness::TEST, program).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
    let mut entries: Vec<_> =
        folder.read_dir().into_iter().flatten().map(|it| it.unwrap().path()).collect();
    entries.sort();
    (entries, printed)
}

fn replay(bundle: &Path, options: &[&str]) -> Value {
    let mut command = Command::new(relight_program());
    command.env("RELIGHT_SIM_PRINT", "1");
    let output = command.args(["replay", "--json"]).arg(bundle).args(options).output().unwrap();
    let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.success(), findings["error"].is_null(), "{findings}");
    findings
}

fn a_saved_launch_faults_again_with_its_own_memory() {
    let folder = tempfile::tempdir().unwrap();
    let (bundles, printed) = save(folder.path(), "umask 0", "recovers");
    let [path] = &bundles[..] else { panic!("{bundles:?}: {printed}") };
    assert_has(&printed, &format!("{}\n", path.display()));
    assert_has(&printed, r"it'\''s recovers/incident-");
    for file in path.read_dir().unwrap().map(|it| it.unwrap().path()).chain([path.clone()]) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    // The pinned memory is found through the pointer in the cell.
    let mut bundle = Bundle::read(path).unwrap();
    let parts: Vec<_> = bundle.parts().map(|it| it.1).collect();
    assert_eq!(parts.iter().map(|it| it.len()).collect::<Vec<_>>(), [16, 64, 3 << 20]);
    assert_eq!(parts[2][8..10], [0xCD, 0xAB]);
    for options in [&[][..], &["--in-process"]] {
        let found = replay(path, options);
        assert_eq!([&found["reproduced"], &found["has_all_memory"]], [true; 2], "{found}");
        assert_eq!((&found["kernel"], &found["code"]), (&"work_checksum".into(), &700.into()));
        assert!(found["file"].is_null() && found["line"].is_null());
    }
    let mut nested = Command::new(relight_program());
    let nested = nested.arg("run").arg(relight_program()).arg("replay").arg(path).output().unwrap();
    assert_has(String::from_utf8_lossy(&nested.stdout), "work_checksum faulted again");
    // With a length that fits, the same pointers work.
    bundle.launch.arguments[2] = 1000u64.to_ne_bytes().into();
    let mended = bundle.write(&relight::Incidents::new(folder.path()), None).unwrap();
    assert_eq!(replay(&mended, &[])["reproduced"], false);
}

fn a_program_that_exits_or_aborts_at_its_fault_leaves_a_bundle() {
    let folder = tempfile::tempdir().unwrap();
    for (program, has_memory) in [("exits", true), ("aborts", false)] {
        let (bundles, printed) = save(folder.path(), "true", program);
        assert_has(printed, "culprit: work_checksum");
        let found = replay(&bundles[0], &[]);
        assert_eq!([&found["reproduced"], &found["has_all_memory"]], [true, has_memory]);
        assert_eq!(bundles.len(), 1);
    }
}

fn a_bundle_keeps_to_its_limit_and_one_that_cannot_be_written_fails_no_recovery() {
    let folder = tempfile::tempdir().unwrap();
    let (bundles, _) = save(folder.path(), "export RELIGHT_INCIDENT_LIMIT_MIB=1", "recovers");
    let bundle = Bundle::read(&bundles[0]).unwrap();
    assert!(bundle.input.len() + bundle.image.len() <= 1 << 20 && !bundle.launch.is_whole);
    assert_eq!(bundle.parts().last().unwrap().1[..2], [0xCD, 0xAB]);
    std::fs::write(folder.path().join("file"), "").unwrap();
    let (_, printed) = save(&folder.path().join("file"), "true", "recovers");
    assert_has(&printed, "the launch is not saved in");
    assert_has(&printed, "relight: recovered from");
}

fn an_assertion_and_a_hang_are_replayed_too() {
    let folder = tempfile::tempdir().unwrap();
    let (bundles, _) = save(folder.path(), "true", "asserts_and_hangs");
    let [asserted, hung] = [0, 1].map(|at| replay(&bundles[at], &[]));
    assert_eq!((&asserted["assertion"], &asserted["line"]), (&"deliberate".into(), &1.into()));
    assert_eq!([&asserted["block"], &asserted["thread"]], [&serde_json::json!([0, 0, 0]); 2]);
    assert_eq!([&hung["reproduced"], &hung["hung"]], [true; 2], "{hung}");
}

fn a_damaged_bundle_gets_a_clear_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = &save(folder.path(), "true", "recovers").0[0];
    let error = |path: &Path| replay(path, &[])["error"].to_string();
    for (name, part) in [
        ("input.bin", "truncated"),
        ("image.bin", "truncated"),
        ("incident.json", "not an incident"),
    ] {
        std::fs::File::options().write(true).open(path.join(name)).unwrap().set_len(100).unwrap();
        assert_has(error(path), &format!("{name} is {part}"));
    }
    assert_has(error(&folder.path().join("missing")), "missing");
}
