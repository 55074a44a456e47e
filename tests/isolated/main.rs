//! Tests that need a process to themselves: the real loader on the simulator's shared library,
//! the life of the process, and workers.

mod allocation;
mod copies;
mod life;
mod machines;
mod misfit;
mod workers;

use relight::{Context, Driver, Isolation};
use std::process::ExitCode;
use support::common;
use support::harness::{self, Test, tests};

const TESTS: &[Test] = tests![
    allocation::a_launch_allocates_nothing,
    copies::a_thousand_cycles_leave_nothing_and_touch_nothing_of_the_hosts,
    copies::retirement_gives_back_each_kind_of_thing,
    copies::copies_on_several_threads_are_told_apart,
    copies::a_kill_ends_one_copy_and_spares_the_others,
    copies::a_driver_that_frees_twice_after_a_kill_harms_nobody,
    copies::the_system_copy_is_never_shadowed,
    copies::a_live_copy_keeps_no_image_of_its_own,
    copies::the_next_copy_comes_from_an_upgraded_file,
    copies::a_library_that_cannot_be_rebound_is_refused_with_the_reason,
    copies::released_copies_hold_no_device_open,
    copies::a_folder_can_stand_in_for_memfd,
    machines::a_private_copy_finds_libraries_on_the_drivers_own_search_path,
    machines::a_library_that_opens_no_device_gets_no_private_context,
    machines::a_fork_of_a_host_that_started_the_driver_is_refused_and_another_fork_is_not,
    machines::under_a_layer_private_copies_are_refused_and_the_drop_in_works,
    machines::the_legacy_layout_puts_no_host_memory_among_the_durable_addresses,
    machines::nvml_finds_a_mig_slice_and_loses_only_the_gpu_that_is_lost,
    machines::a_driver_that_cannot_tell_is_under_mps_if_the_daemons_socket_is_there,
    machines::a_remedy_takes_the_processs_limits_and_environment_into_account,
    misfit::what_retirement_cannot_be_sure_of_is_leaked_and_named,
    misfit::a_wait_by_the_clock_ends_at_the_cut_off,
    life::a_missing_driver_names_the_paths_that_were_tried,
    life::a_forked_child_gets_an_error_and_spares_its_parent,
    life::a_fork_after_a_failed_start_is_refused_too,
    life::handles_may_be_in_statics_and_thread_locals_at_exit,
    life::the_process_may_exit_during_a_recovery,
    life::the_process_may_exit_though_a_teardown_never_returns,
    life::every_descriptor_limit_gives_a_context_or_an_error,
    life::a_full_folder_is_an_error_and_leaves_no_file,
    workers::a_worker_that_misbehaves_fails_that_job_only,
    workers::a_mistake_or_a_panic_keeps_the_worker,
    workers::a_worker_that_was_killed_while_idle_costs_no_job,
    workers::a_job_that_closes_its_context_costs_only_its_worker,
    workers::a_cancelled_job_does_not_hold_up_the_next_or_open_the_breaker,
    workers::a_blocked_standard_error_delays_no_job,
    workers::closed_standard_streams_harm_neither_jobs_nor_durable_memory,
    workers::under_mps_the_dead_go_first_and_a_busy_worker_is_not_killed,
    workers::a_standby_takes_over_and_a_fallback_declares_itself,
    workers::a_kernel_that_polls_its_flag_saves_its_worker,
    workers::durable_memory_is_shared_without_a_copy_and_outlives_the_worker,
    workers::workers_die_with_their_parent,
    workers::a_program_that_offers_no_service_is_an_error,
];

/// The simulator's shared library, through the real loader.
fn driver() -> Driver {
    Driver::load().unwrap()
}

fn private() -> Context {
    Context::new(&driver(), Isolation::Private).unwrap()
}

fn set_env(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: tests call this while no other thread reads the environment.
    unsafe { std::env::set_var(name, value) };
}

fn main() -> ExitCode {
    workers::serve_if_worker();
    harness::serve(tests![
        workers::be_a_busy_parent,
        machines::be_under_a_layer,
        machines::recover_under_a_layer,
        machines::be_in_the_legacy_layout
    ]);
    harness::serve(TESTS);
    let trial = |&(name, _): &Test| {
        let mut command = harness::process_for(name);
        command.env("RELIGHT_DRIVER", common::sim_library());
        harness::trial(name, command)
    };
    harness::run(TESTS.iter().map(trial).collect())
}
