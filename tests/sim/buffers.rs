//! Empty buffers, views, and copies of ranges and rectangles.

use crate::{Lab, in_both_isolations};
use proptest::prelude::*;
use relight::Isolation::Private;
use relight::{Access, Copy2d, DurableBuffer, Error, Overdue};
use support::common::*;
use support::operations as checks;
use support::timeline::Squares;

#[test]
fn empty_buffers_go_wherever_others_do() {
    in_both_isolations(checks::empty_buffers_go_wherever_others_do);
}

#[test]
fn views_duplicates_and_ranges_reach_the_right_values() {
    in_both_isolations(checks::views_duplicates_and_ranges_reach_the_right_values);
}

#[test]
fn zeroed_memory_is_zero_even_if_it_was_used() {
    in_both_isolations(checks::zeroed_memory_is_zero_even_if_it_was_used);
}

#[test]
fn rectangles_are_copied_in_every_direction() {
    in_both_isolations(checks::rectangles_are_copied_in_every_direction);
}

#[test]
fn empty_buffers_are_foreign_lost_and_stale_like_others() {
    let lab = Lab::new();
    let ((context, kit), (_other, theirs)) = (lab.open(Private), lab.open(Private));
    let (device, host) = (context.alloc::<u8>(0).unwrap(), context.alloc_host::<u8>(0).unwrap());
    // SAFETY: there are no values.
    assert!(unsafe { context.borrow_memory::<u8>(0, 0) }.unwrap().is_empty());
    assert_invalid(theirs.stream.fill(&device, 0), "another context");
    assert_invalid(theirs.stream.duplicate(&device), "another context");
    kit.fault().unwrap_err();
    assert!(matches!(context.alloc::<u8>(0), Err(Error::Lost(_))));
    assert!(matches!(context.alloc_host::<u8>(0), Err(Error::Lost(_))));
    assert!(matches!(kit.stream.copy_to_device(&device, &host), Err(Error::Lost(_))));
    context.recover().unwrap();
    assert!(matches!(host.as_slice(), Err(Error::Stale { .. })));
    assert!(matches!(context.create_stream().unwrap().to_vec(&device), Err(Error::Stale { .. })));
}

#[test]
fn impossible_views_and_rectangles_are_refused() {
    let lab = Lab::new();
    let (context, Kit { stream, cell, .. }) = lab.open(Private);
    let (mut host, other) = (context.alloc_host(2).unwrap(), context.alloc(9).unwrap());
    let durable = DurableBuffer::<u64>::new(&context, 2).unwrap();
    let read_only = durable.attach(&context, Access::ReadOnly).unwrap();
    let (_elsewhere, foreign) = lab.open(Private);
    let (calls, bytes, one) = (lab.sim.calls(), cell.cast::<u8>().unwrap(), Copy2d::new(1, 1));
    assert_invalid(bytes.slice(4..).unwrap().slice(..13), "no part of 0..12");
    assert_invalid(cell.split_at(3), "no part");
    assert_invalid(cell.chunks(0).map(drop), "cannot be empty");
    assert_invalid(bytes.slice(..6).unwrap().cast::<u32>(), "6 bytes are no whole number of u32");
    assert_invalid(bytes.slice(2..6).unwrap().cast::<u32>(), "not aligned");
    assert_invalid(bytes.slice(..0).unwrap().cast::<()>(), "no whole number");
    assert_invalid(stream.fill(read_only.cast::<u8>().unwrap(), 0), "read-only");
    assert_invalid(stream.copy_range_to_device(&cell, &host, 1..3), "no part");
    assert_invalid(
        stream.copy_range_to_host(&mut host, 1.., &cell),
        "has 2 values and the other 1",
    );
    assert_invalid(stream.copy_2d(&read_only, &cell, one), "read-only");
    assert_invalid(stream.copy_2d(&cell, &foreign.cell, one), "another context");
    assert_invalid(stream.copy_2d(&other, &cell, Copy2d::new(2, 1).source(0, 1)), "source's pitch");
    assert_invalid(
        stream.copy_2d_to_host(&mut host, &other, Copy2d::new(1, 3)),
        "target's 2 values",
    );
    for huge in [one.source(usize::MAX, 1), Copy2d::new(1, 3).source(0, 1 << 63)] {
        assert_invalid(stream.copy_2d_to_device(&other, &host, huge), "pass the end");
    }
    assert_eq!(lab.sim.calls(), calls);
    stream.copy_2d(&other, &cell, one.source(1, usize::MAX)).unwrap();
    assert_invalid(context.capture(|it| it.alloc_zeroed::<u8>(1).map(drop)), "an allocation");
    assert_invalid(context.capture(|it| it.duplicate(&cell).map(drop)), "an allocation");
    assert_invalid(context.capture(|it| it.copy_2d_to_device(&cell, &host, one)), "host buffer");
}

#[test]
fn a_partial_copy_does_not_hide_stopped_work() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let squares = Squares::new(&context).unwrap();
    for is_rectangle in [false, true] {
        let mut host = context.alloc_host(Squares::MOST).unwrap();
        squares.launch(Squares::MOST).unwrap();
        squares.stream.copy_to_host(&mut host, &squares.out).unwrap();
        squares.stop_from_elsewhere();
        let copied = match is_rectangle {
            true => kit.stream.copy_2d_to_host(&mut host, &kit.cell, Copy2d::new(2, 1)),
            false => kit.stream.copy_range_to_host(&mut host, ..2, &kit.cell),
        };
        assert_eq!(overdue(copied.and_then(|()| host.as_slice().map(drop))), Overdue::Stopped);
    }
}

proptest! {
    #[test]
    fn a_rectangle_is_copied_exactly_or_refused(
        (width, height) in (1..4usize, 1..4usize),
        starts in [0..24usize, 0..24usize],
        pitches in [3..6usize, 3..6usize],
    ) {
        let lab = Lab::new();
        let context = lab.builder(Private).build().unwrap();
        let (stream, mut model) = (context.create_stream().unwrap(), Vec::from_iter(0..30u16));
        let [from, to] = [0, 1].map(|side| {
            let place = |at| starts[side] + at / width * pitches[side] + at % width;
            Vec::from_iter((0..width * height).map(place))
        });
        let shape = Copy2d::new(width, height).source(starts[0], pitches[0]);
        let buffer = stream.upload(&model).unwrap();
        let copied = stream.copy_2d(&buffer, &buffer, shape.target(starts[1], pitches[1]));
        if from.iter().chain(&to).any(|&at| at >= 30) {
            assert_invalid(copied, "pass the end");
        } else if from.iter().any(|at| to.contains(at)) {
            assert_invalid(copied, "overlap");
        } else if copied.is_ok() {
            to.iter().zip(&from).for_each(|(&to, &from)| model[to] = model[from]);
        } else {
            let interleave = from.first() <= to.last() && to.first() <= from.last();
            prop_assert!(interleave && pitches[0] != pitches[1], "{copied:?}");
        }
        prop_assert_eq!(stream.to_vec(&buffer).unwrap(), model);
    }
}
