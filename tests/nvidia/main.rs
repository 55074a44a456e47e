//! NVIDIA's real libraries and headers, on a machine with no GPU. `.ci/nvidia` fetches them into
//! the folder that `RELIGHT_NVIDIA` names, and runs this unprivileged.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../common/footprint.rs"]
mod footprint;
#[path = "../common/fork.rs"]
mod fork;
#[path = "../common/harness.rs"]
mod harness;

mod headers;
mod libraries;

use harness::{Test, tests};
use std::path::PathBuf;
use std::process::ExitCode;

const DRIVERS: &[Test] = tests![
    libraries::every_function_of_its_version_resolves,
    libraries::the_verdict_is_no_device,
    libraries::a_fork_after_the_failed_start_is_refused,
    libraries::a_hundred_copies_fail_to_start_and_leave_nothing,
];
const STUB: &[Test] = tests![libraries::the_stub_is_named];
const HEADERS: &[Test] = tests![headers::constants_layouts_and_signatures_agree];

fn main() -> ExitCode {
    relight::Checkup::serve_if_child();
    [DRIVERS, STUB, HEADERS].into_iter().for_each(harness::serve);
    let folder = PathBuf::from(std::env::var_os("RELIGHT_NVIDIA").expect("run .ci/nvidia"));
    let mut trials = Vec::new();
    for (tests, subjects) in [
        (DRIVERS, &["470", "535", "575", "595"][..]),
        (STUB, &["stub"]),
        (HEADERS, &["11.8", "12.9", "13"]),
    ] {
        for (subject, (name, _)) in
            subjects.iter().flat_map(|it| tests.iter().map(move |test| (it, test)))
        {
            let (mut command, folder) = (harness::process_for(name), folder.join(subject));
            command.env("RELIGHT_DRIVER", folder.join("libcuda.so.1")).current_dir(folder);
            trials.push(harness::trial(format!("{name} ({subject})"), command));
        }
    }
    harness::run(trials)
}
