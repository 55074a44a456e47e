//! `drill`, `matrix` and `bench`, as outside checks call them.

use crate::{Run, relight};
use serde_json::{Value, json};
use support::common::*;

const FOUR_KINDS: &str = "--fault illegal-address --fault misaligned --fault trap --fault assert";

fn figures(report: &Value) -> Value {
    ["jobs", "verified", "faults", "recoveries", "wrong"]
        .iter()
        .map(|key| report[key].clone())
        .collect()
}

#[test]
fn a_private_drill_survives_ten_faults_on_the_simulator_and_through_the_real_loader() {
    for source in ["--sim", ""] {
        let mut command = relight(&format!(
            "drill {source} --isolation private --jobs 100 --every 10 {FOUR_KINDS} --json"
        ));
        let run = Run::of(command.env("RELIGHT_DRIVER", sim_library()));
        let report = run.json();
        assert_eq!((run.status, figures(&report), &*run.err), (0, json!([100, 90, 10, 10, 0]), ""));
        assert_eq!([&report["simulated"], &report["same_process"]], [true, true]);
        assert_eq!(
            (&report["isolation"], &report["leaked"]),
            (&json!("private"), &json!({"fds": 0, "threads": 0}))
        );
    }
}

#[test]
fn drills_pass_with_all_five_kinds_in_both_isolations_that_can_kill() {
    for options in ["private --standby", "process", "process --standby"] {
        let mut command = relight(&format!("drill --deadline-ms 400 --json --isolation {options}"));
        let run = Run::of(command.env("RELIGHT_DRIVER", sim_library()));
        let report = run.json();
        assert_eq!((run.status, figures(&report)), (0, json!([50, 45, 5, 5, 0])), "{options}");
        assert_eq!(report["same_process"], options.starts_with("private"));
        assert_eq!(report["leaked"], json!({"fds": 0, "threads": 0}));
    }
}

#[test]
fn a_shared_drill_tells_the_truth_about_its_driver() {
    let run = Run::of(&mut relight("drill --sim --isolation shared"));
    assert_eq!(run.status, 1);
    assert_has(&run.out, "this copy of the driver is finished");
    let old = Run::of(
        relight(&format!("drill --sim --isolation shared {FOUR_KINDS} --json"))
            .env("RELIGHT_SIM_PROFILE", "old"),
    );
    assert_eq!((old.status, figures(&old.json())), (0, json!([50, 45, 5, 5, 0])));
}

#[test]
fn without_a_gpu_a_drill_says_so_first_and_simulates() {
    let run = Run::of(&mut relight("drill --jobs 3 --json"));
    assert_has(run.err.lines().next().unwrap(), "No usable GPU");
    assert_eq!((run.status, &run.json()["simulated"]), (0, &json!(true)));
}

#[test]
fn wrong_usage_exits_with_2() {
    let mistakes = [
        "",
        "dril",
        "drill --every 0",
        "drill --jobs -1",
        "drill --fault x",
        "drill --isolation x",
    ];
    for arguments in mistakes.into_iter().chain([
        "drill --deadline-ms 4000",
        "doctor --sim --driver x",
        "matrix --recipe x",
    ]) {
        let run = Run::of(&mut relight(arguments));
        assert_eq!((run.status, &*run.out, run.err.is_empty()), (2, "", false), "{arguments}");
    }
}

#[test]
fn matrix_and_bench_never_simulate_unasked() {
    for command in ["matrix --json", "bench --json"] {
        let run = Run::of(&mut relight(command));
        assert_eq!(run.status, 1);
        assert_has(&run.json()["error"], "/no/such/libcuda.so.1 does not exist");
    }
}

#[test]
fn the_matrix_filters_and_prints_markdown() {
    let run = Run::of(&mut relight(
        "matrix --sim --markdown --fault trap --recipe carry-on --recipe private-copy",
    ));
    assert_has(&run.out, "simulated");
    assert_has(
        &run.out,
        "| fault | code | carry-on | private-copy |\n|---|---|---|---|\n| trap | 719 | no, 719 | yes |",
    );
}

#[test]
fn a_cell_that_hangs_is_killed_and_the_matrix_goes_on() {
    let mut command = relight(
        "matrix --sim --json --timeout-ms 1000 --fault trap --recipe destroy-create --recipe private-copy",
    );
    let run = Run::of(command.env("RELIGHT_SIM_FAIL", "cuCtxDestroy_v2=hang"));
    let rows = &run.json()["rows"];
    assert_has(&rows[0]["error"], "killed");
    assert_eq!(
        (run.status, &rows[0]["recovered"], &rows[1]["recovered"]),
        (0, &json!(false), &json!(true))
    );
}

#[test]
fn a_simulated_bench_says_so_and_meets_no_target() {
    let run = Run::of(&mut relight("bench --sim --json"));
    let report = run.json();
    assert_eq!((run.status, &report["simulated"]), (0, &json!(true)), "{report}");
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 54);
    for row in rows {
        assert!(
            row["name"].is_string() && row["unit"].is_string() && row["met"].is_null(),
            "{row}"
        );
        assert!(row["ours"].is_number() && row["baseline"].is_number(), "{row}");
    }
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    for command in ["doctor --json", "doctor", "drill --sim --jobs 12"] {
        let full = std::fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
        let run = Run::of(relight(command).env("RELIGHT_DRIVER", sim_library()).stdout(full));
        assert_eq!(run.status, 1, "{command}");
        assert_has(run.err, "could not write the output");
    }
}

#[test]
fn a_closed_pipe_does_not_change_the_outcome() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(relight("drill --sim --jobs 12").stdout(writer).status().unwrap().code(), Some(0));
}
