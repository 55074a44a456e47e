//! The drop-in driver in front of the simulator's shared library, each test in its own process.

mod launcher;
mod simulated;

use portable::{arrays, culprit, graph_memory};
use std::process::ExitCode;
use support::common;
use support::harness::{self, Test, tests};

const SIMULATED: &[Test] = tests![
    simulated::a_failure_at_any_call_of_a_recovery_loses_nothing,
    simulated::a_function_pointer_that_the_program_has_read_is_lost_only_by_consent,
    simulated::a_sandbox_that_forbids_membarrier_changes_nothing,
    simulated::a_recovery_that_hangs_is_cut_off_at_its_limit,
    simulated::a_signal_handler_waits_for_the_end_of_a_recovery,
    simulated::a_call_through_an_export_table_never_meets_a_restarting_driver,
    simulated::a_reset_whose_restart_fails_is_done_by_the_next_context,
    simulated::a_gpu_that_cannot_run_the_canary_is_no_recovery,
    simulated::handles_that_a_replay_moves_are_put_right,
    simulated::what_is_not_carried_is_named_and_lost_only_by_consent,
    simulated::a_lookup_gives_the_drivers_choice_and_an_unknown_function_is_not_carried,
    simulated::both_gpus_come_back_with_their_peer_access,
    simulated::each_kind_of_copy_works_between_gpus_without_peer_access,
    arrays::an_array_that_cannot_be_filled_fails_the_recovery_and_loses_nothing,
    graph_memory::a_graph_whose_memory_cannot_be_had_is_named_and_a_later_recovery_has_it,
    graph_memory::what_stands_in_for_a_graphs_memory_goes_with_the_graph,
    simulated::a_multicast_object_comes_back_as_nccl_uses_it,
    simulated::a_function_that_the_driver_lacks_is_not_found,
    simulated::making_and_destroying_things_keeps_the_record_bounded,
    simulated::two_hundred_recoveries_leave_nothing,
];

/// These are not under the drop-in themselves.
const LAUNCHER: &[Test] = tests![
    launcher::it_becomes_the_program,
    launcher::under_mps_nothing_is_killed_without_opting_in,
    launcher::nothing_happens_until_the_first_call,
    launcher::a_program_still_finds_libraries_by_its_own_search_path,
    launcher::each_recovery_prints_one_line_unless_it_is_quiet,
    launcher::odd_paths_work_and_a_missing_library_says_how_to_get_it,
    launcher::a_driver_that_is_missing_or_unfit_gets_one_clear_message,
    launcher::the_search_passes_over_the_drop_in,
    launcher::the_c_header_serves_a_program_with_and_without_the_drop_in,
];

fn main() -> ExitCode {
    [portable::TESTS, SIMULATED, LAUNCHER, launcher::PROGRAMS].into_iter().for_each(harness::serve);
    culprit::serve();
    let under =
        portable::TESTS.iter().chain(SIMULATED).map(|it| (it.0, harness::under_drop_in(it.0)));
    let trials = under
        .chain(culprit::commands())
        .chain(LAUNCHER.iter().map(|it| (it.0, harness::process_for(it.0))))
        .map(|(name, mut command)| {
            command.env("RELIGHT_DRIVER", common::sim_library());
            harness::trial(name, command)
        });
    harness::run(trials.collect())
}
