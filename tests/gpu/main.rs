//! What only hardware can prove: `cargo test --release --test gpu`.
//!
//! It causes about 96 kernel faults and kills, each in a process of its own, and no kernel runs
//! for over 4 s. It prints its figures. With `RELIGHT_DRIVER` naming the simulator's library it
//! checks its own logic, at small sizes.

mod compiled;
mod lasting;
mod neighbours;
mod operations;
mod resources;
mod stopping;
mod threads;
mod timeline;

use relight::{Context, Driver, Isolation};
use std::process::ExitCode;
use support::common;
use support::harness::{self, Test, tests};

const TESTS: &[Test] = tests![
    resources::copies_fills_events_and_globals_give_the_right_values,
    resources::pools_graphs_and_special_launches_work_before_and_after_a_fault,
    resources::bad_input_leaves_the_context_healthy,
    resources::pool_memory_of_a_lost_shared_context_is_freed_or_reported,
    operations::empty_buffers_go_wherever_others_do,
    operations::views_duplicates_and_ranges_reach_the_right_values,
    operations::zeroed_memory_is_zero_even_if_it_was_used,
    operations::rectangles_are_copied_in_every_direction,
    operations::forks_and_joins_order_streams_and_graphs,
    operations::a_failed_capture_with_branches_leaves_nothing,
    operations::occupancy_agrees_with_what_can_be_launched,
    operations::settings_outlast_a_fault,
    operations::a_copy_from_a_peer_waits_for_its_work,
    operations::the_compiler_and_the_driver_take_the_largest_arguments,
    stopping::a_kernel_that_fills_the_gpu_is_killed_whatever_another_thread_is_blocked_in,
    stopping::the_deadline_holds_when_the_launch_queue_is_full,
    stopping::a_kernel_that_polls_its_flag_keeps_its_context,
    stopping::the_shared_copy_says_still_running_until_a_trap_is_asked_for,
    timeline::whoever_sees_stopped_work_finish_is_told,
    timeline::a_kernel_that_outlasts_its_flag_does_not_leave_it_up,
    timeline::a_busy_stream_holds_up_no_allocation,
    timeline::finished_streams_are_given_back,
    timeline::ordered_streams_see_each_others_writes,
    timeline::a_private_context_refuses_memory_of_the_shared_copy,
    timeline::a_blocking_launch_is_killed,
    timeline::a_slow_compilation_times_out_and_the_context_survives,
    timeline::the_longest_names_do_not_crash_the_compiler,
    neighbours::the_hosts_context_and_buffers_are_untouched,
    neighbours::launches_and_frees_go_to_their_own_context_when_the_host_has_taken_a_scope_over,
    neighbours::a_probe_leaves_another_threads_capture_intact,
    neighbours::a_reset_of_the_primary_context_is_noticed,
    neighbours::a_forked_child_spares_the_copies_of_its_parent,
    compiled::nvcc_output_loads_faults_and_recovers,
    compiled::nvcc_compiles_the_header_and_its_kernel_cooperates,
    compiled::triton_output_loads_faults_and_recovers,
    threads::eight_threads_work_through_fifty_faults_and_kills,
    threads::good_jobs_go_on_beside_hung_ones,
    threads::a_fault_among_busy_jobs_costs_one_failover,
    threads::threads_that_read_without_pause_hold_up_no_launch,
    threads::two_threads_can_drop_a_pool_and_its_buffer_at_once,
    threads::mixed_work_through_faults_and_kills_keeps_no_heap,
    lasting::buffers_of_any_size_have_their_address_in_every_copy,
    lasting::read_only_memory_keeps_its_checksum_and_address,
    lasting::a_thousand_cycles_leave_nothing,
];

/// Parts of the names of the tests that need the real driver's compiler, its way of blocking, or kernels
/// that run by themselves.
const NOT_SIMULATED: [&str; 5] =
    ["compiled::", "compilation", "the_compiler", "blocking_launch", "one_failover"];

fn driver() -> Driver {
    Driver::load().unwrap()
}

fn open(isolation: Isolation) -> (Context, common::Kit) {
    let context = Context::new(&driver(), isolation).unwrap();
    let kit = common::Kit::new(&context).unwrap();
    (context, kit)
}

/// Prints a measurement, unless it is simulated.
fn figure(text: impl std::fmt::Display) {
    if !driver().is_simulated() {
        print!("[{text}] ");
    }
}

fn main() -> ExitCode {
    harness::serve(TESTS);
    let found = Driver::load().and_then(|driver| Ok((driver.devices()?, driver.is_simulated())));
    match &found {
        Ok((devices, _)) => println!("On {}.", devices[0].name),
        Err(error) => println!("The GPU tests are skipped, because there is no GPU: {error}"),
    }
    let trial = |&(name, _): &Test| {
        let needs_hardware = NOT_SIMULATED.iter().any(|part| name.contains(part));
        let can_run = found.as_ref().is_ok_and(|&(_, simulated)| !(simulated && needs_hardware))
            && compiled::can_run(name);
        harness::trial(name, harness::process_for(name)).with_ignored_flag(!can_run)
    };
    harness::run(TESTS.iter().map(trial).collect())
}
