//! Buffers, copies, branches, settings and arguments, against the real driver.

use crate::{driver, open};
use relight::Context;
use relight::Isolation::{Private, Shared};
use support::operations as checks;

macro_rules! in_both_isolations {
    ($($check:ident,)*) => {$(
        pub fn $check() {
            [Private, Shared].into_iter().for_each(|isolation| checks::$check(&open(isolation).0));
        }
    )*};
}

in_both_isolations! {
    empty_buffers_go_wherever_others_do,
    views_duplicates_and_ranges_reach_the_right_values,
    zeroed_memory_is_zero_even_if_it_was_used,
    rectangles_are_copied_in_every_direction,
    forks_and_joins_order_streams_and_graphs,
    a_failed_capture_with_branches_leaves_nothing,
    occupancy_agrees_with_what_can_be_launched,
}

pub fn settings_outlast_a_fault() {
    checks::settings_outlast_a_fault(&open(Private).0);
}

/// With one GPU, the two contexts share it.
pub fn a_copy_from_a_peer_waits_for_its_work() {
    let (driver, last) = (driver(), driver().devices().unwrap().len() as u32 - 1);
    let on = |device, isolation| Context::builder(&driver).device(device).isolation(isolation);
    for (ours, theirs) in [(Shared, Shared), (Private, Shared), (Private, Private)] {
        let (ours, theirs) = (on(0, ours).build().unwrap(), on(last, theirs).build().unwrap());
        checks::a_copy_from_a_peer_waits_for_its_work(&ours, &theirs);
        checks::a_copy_from_a_peer_waits_for_its_work(&ours, &ours);
    }
}

pub fn the_compiler_and_the_driver_take_the_largest_arguments() {
    checks::the_largest_and_the_oddest_arguments_arrive(&open(Private).0);
}
