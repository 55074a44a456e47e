//! The drop-in's tests that hold on any driver. `tests/dropin` runs them on the simulator, and
//! `tests/gpu_dropin` on a GPU.
#![allow(missing_docs)]

pub mod arrays;
mod carried;
mod conditions;
pub mod culprit;
mod differential;
pub mod graph_memory;
mod green;
mod lost_work;
mod objects;
pub mod other_threads;
mod recipes;
mod replay;
mod sharing;
mod variables;

use support::harness::{Test, tests};

pub const TESTS: &[Test] = tests![
    recipes::a_late_exit_handler_finds_that_the_driver_has_shut_down,
    recipes::destroy_then_create_works_and_libraries_stay,
    recipes::a_primary_reset_or_the_last_release_works,
    recipes::frees_and_destroys_succeed_after_a_fault_and_are_not_undone,
    recipes::bookkeeping_works_after_a_fault_and_what_it_made_is_there_after_the_recovery,
    recipes::a_kernel_that_is_first_used_after_a_fault_or_a_kill_works_after_the_recovery,
    recipes::no_function_is_promised_that_the_program_may_have_from_its_module,
    recipes::what_never_changes_is_told_after_a_kill,
    recipes::another_context_keeps_its_fault_through_a_reset_until_it_is_recovered,
    recipes::a_wait_past_the_deadline_gives_702_and_the_recipes_go_on,
    recipes::plain_memory_keeps_resets_working_and_a_recovery_says_why_it_refuses,
    recipes::the_drivers_own_file_leads_to_the_drop_in,
    recipes::relights_own_contexts_work_beside_the_programs,
    carried::nothing_is_done_while_nothing_is_wrong,
    carried::handles_settings_and_memory_come_back,
    carried::allocations_on_one_page_keep_identities_of_their_own,
    carried::the_programs_own_virtual_memory_comes_back,
    carried::events_keep_their_times,
    carried::the_nodes_of_many_graphs_keep_their_handles,
    carried::a_graph_may_name_memory_that_has_been_freed,
    carried::graphs_come_back_with_their_edges_and_their_changes,
    carried::a_capture_that_was_under_way_is_ended_and_counted,
    carried::the_report_names_what_may_not_have_run,
    carried::small_allocations_share_pages_and_give_them_back,
    carried::thousands_of_allocations_recover_under_a_limit_of_1024_open_files,
    objects::a_user_object_is_destroyed_once_with_its_last_holder,
    objects::a_user_object_is_destroyed_after_a_fault_without_any_recovery,
    objects::textures_keep_their_numbers,
    arrays::an_array_comes_back_with_all_that_was_copied_into_it,
    arrays::a_texture_keeps_its_array_and_may_outlive_it,
    arrays::a_mipmap_comes_back_with_its_levels_and_its_texture,
    arrays::an_array_that_has_had_a_surface_is_named_and_lost_only_by_consent,
    green::a_green_context_comes_back_with_its_share_and_its_streams,
    green::a_green_context_stays_current_and_what_was_made_in_it_outlives_it,
    green::a_wait_in_a_green_context_does_not_pass_other_work_off_as_done,
    conditions::an_executable_graph_keeps_its_nested_conditions_and_its_changes,
    conditions::a_graph_that_is_half_built_can_be_finished_after_each_recovery,
    graph_memory::a_graph_that_frees_what_it_allocates_comes_back,
    graph_memory::a_graph_whose_memory_outlives_its_launch_is_named,
    sharing::either_process_recovers_and_both_go_on_with_the_same_memory,
    sharing::a_handle_that_cannot_be_opened_gives_an_error,
    sharing::another_user_cannot_open_a_handle,
    sharing::an_event_tells_another_process_what_finished_and_what_was_lost,
    sharing::virtual_memory_is_exported_and_imported_through_recoveries,
    other_threads::idle_and_blocked_threads_get_through_kills,
    other_threads::a_thread_that_slept_through_the_loss_of_its_work_is_told_once,
    other_threads::a_thread_that_waits_for_the_lost_work_of_another_is_told_once,
    other_threads::threads_that_keep_calling_get_a_right_value_or_an_error,
    other_threads::of_threads_that_recover_at_once_one_does_it,
    other_threads::no_thread_of_the_driver_takes_the_programs_signals,
    other_threads::a_forked_child_gets_the_usual_error_and_holds_no_device,
    variables::what_a_kernel_wrote_is_kept_however_the_program_saw_it_finish,
    variables::what_a_copy_or_a_fill_wrote_is_kept_without_any_wait,
    variables::a_library_that_only_a_launch_has_loaded_keeps_its_variables,
    variables::variables_keep_their_addresses_whatever_was_loaded_and_unloaded,
    variables::the_heap_of_a_kernels_malloc_is_named_and_lost_only_by_consent,
    lost_work::every_question_fails_once_for_its_author_and_for_others,
    lost_work::later_work_or_a_destroyed_stream_hides_nothing,
    lost_work::a_thread_that_depends_on_none_of_it_is_not_told,
    lost_work::a_wait_for_an_event_is_lost_only_with_the_work_before_that,
    lost_work::a_kernel_without_arguments_spoils_only_variables,
    lost_work::a_frameworks_watchdog_gets_no_error_before_or_after_the_recovery,
    differential::each_read_gives_the_plain_runs_value_or_an_error,
];
