//! NVIDIA's real libraries and headers, on a machine with no GPU. `.ci/nvidia` fetches them into
//! the folder that `RELIGHT_NVIDIA` names, and runs this unprivileged.

mod drop_in;
mod headers;
mod libraries;
mod table;

use std::path::PathBuf;
use std::process::ExitCode;
use support::harness::{self, Test, tests};

const DRIVERS: &[Test] = tests![
    libraries::every_function_of_its_version_resolves,
    libraries::the_verdict_is_no_device,
    libraries::a_fork_after_the_failed_start_is_refused,
    libraries::a_fork_after_the_hosts_own_start_does_not_crash,
    libraries::a_hundred_copies_fail_to_start_and_leave_nothing,
    drop_in::a_hundred_restarts_in_place_leave_nothing,
    table::it_has_every_function_of_the_driver,
];
const STUB: &[Test] = tests![libraries::the_stub_is_named];
const HEADERS: &[Test] = tests![
    headers::constants_layouts_and_signatures_agree,
    table::it_has_every_function_of_the_header_with_its_arguments,
];
const DRIVERS_BEHIND_DROP_IN: &[Test] =
    tests![drop_in::each_cudart_starts_through_it, drop_in::a_forked_child_gets_the_usual_error];
const STUB_BEHIND_DROP_IN: &[Test] = tests![drop_in::the_stub_is_named_by_the_drop_in];

/// Where `.ci/nvidia` has put what it fetched.
fn folder() -> PathBuf {
    std::env::var_os("RELIGHT_NVIDIA").expect("run .ci/nvidia").into()
}

fn main() -> ExitCode {
    relight::Checkup::serve_if_child();
    let (drivers, stub) = (&["470", "535", "575", "595"][..], &["stub"][..]);
    let groups = [
        (DRIVERS, drivers, harness::process_for as fn(&str) -> _),
        (STUB, stub, harness::process_for),
        (HEADERS, &["11.8", "12.9", "13"], harness::process_for),
        (DRIVERS_BEHIND_DROP_IN, drivers, harness::under_drop_in),
        (STUB_BEHIND_DROP_IN, stub, harness::under_drop_in),
    ];
    groups.iter().for_each(|group| harness::serve(group.0));
    let mut trials = Vec::new();
    for (tests, subjects, command_for) in groups {
        for (subject, (name, _)) in
            subjects.iter().flat_map(|it| tests.iter().map(move |test| (it, test)))
        {
            let (mut command, folder) = (command_for(name), folder().join(subject));
            command.env("RELIGHT_DRIVER", folder.join("libcuda.so.1")).current_dir(folder);
            trials.push(harness::trial(format!("{name} ({subject})"), command));
        }
    }
    harness::run(trials)
}
