//! What outlives a context, and what must not.

use crate::{driver, figure, open};
use relight::{Access, Code, DurableBuffer, Isolation, Overdue, kernels};
use std::time::Instant;
use support::common::*;
use support::footprint::soak;

pub fn buffers_of_any_size_have_their_address_in_every_copy() {
    let places = [Isolation::Private, Isolation::Private, Isolation::Shared].map(open);
    let sizes = [1, 1, (2 << 20) + 1, 33 << 20, 64 << 20, 100 << 20, 1];
    let buffers = sizes.map(|len| DurableBuffer::<u8>::new(&places[0].0, len).unwrap());
    let mut held = Vec::new();
    for (turn, (context, kit)) in (1..).zip(&places) {
        let attach =
            |buffer: &DurableBuffer<u8>| buffer.attach(context, Access::ReadWrite).unwrap();
        drop(buffers.iter().rev().map(attach).collect::<Vec<_>>());
        for attached in buffers.iter().map(attach) {
            let last = attached.slice(attached.len() - 1..).unwrap();
            assert!(turn == 1 || kit.stream.to_vec(last).unwrap() == [turn - 1]);
            kit.stream.write(last, &[turn]).unwrap();
            held.push(attached);
        }
    }
}

pub fn read_only_memory_keeps_its_checksum_and_address() {
    let (context, kit) = open(Isolation::Private);
    let most = if driver().is_simulated() { 4 << 20 } else { 8 << 30 };
    let len = (context.free_memory().unwrap() as usize / 2).min(most) / 8 / 1024 * 1024;
    let weights = DurableBuffer::<u64>::new(&context, len).unwrap();
    let writable = weights.attach(&context, Access::ReadWrite).unwrap();
    let (piece, mut expected) = (len / 1024, 0u64);
    for index in 0..1024 {
        let (start, end) = (index * piece, (index + 1) * piece);
        let value = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        kit.stream.fill(writable.slice(start..end).unwrap(), value).unwrap();
        // The weights 2i + 1 add up to a difference of squares.
        expected = expected.wrapping_add(value.wrapping_mul((end * end - start * start) as u64));
    }
    kit.stream.synchronize().unwrap();
    drop(writable);

    for trouble in ["a wild store", "a kill", "nothing"] {
        let (kit, work) = (Kit::new(&context).unwrap(), context.load_module(kernels::WORK));
        let (checksum, start) = (work.unwrap().function("work_checksum").unwrap(), Instant::now());
        let attached = weights.attach(&context, Access::ReadOnly).unwrap();
        figure(format!("{} MiB attached in {:.2?}", len >> 17, start.elapsed()));
        kit.stream.fill(&kit.cell, 0).unwrap();
        let mut launch = kit.stream.launch(&checksum);
        // SAFETY: the kernel reads the weights and adds to the cell.
        unsafe { launch.grid(1024).block(256).arg(&kit.cell).arg(&attached).arg(len).run() }
            .unwrap();
        let found = (attached.address(), kit.stream.to_vec(&kit.cell).unwrap()[0]);
        assert_eq!((found, weights.is_suspect()), ((weights.address(), expected), false));
        match trouble {
            "a wild store" => {
                let stored =
                    kit.put_at(attached.address(), 0).and_then(|()| kit.stream.synchronize());
                assert_eq!(stored.unwrap_err().code(), Some(Code::ILLEGAL_ADDRESS));
            }
            "a kill" => {
                kit.spin(LONG).unwrap();
                assert_eq!(overdue(kit.stream.synchronize_by(&soon())), Overdue::Killed);
            }
            _ => {}
        }
        context.recover().unwrap();
    }
}

pub fn a_thousand_cycles_leave_nothing() {
    figure(soak(&driver(), |cycles| cycles()));
}
