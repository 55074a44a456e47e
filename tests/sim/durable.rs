//! Memory that outlives its context.

use crate::Lab;
use relight::Access::{ReadOnly, ReadWrite};
use relight::Isolation::Private;
use relight::{Code, Commits, DurableBuffer, DurableHost};
use support::common::*;

#[test]
fn read_only_memory_keeps_its_address_and_contents_through_a_wild_store_and_a_kill() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let weights = DurableBuffer::<u64>::new(&context, 3).unwrap();
    kit.stream.write(&weights.attach(&context, ReadWrite).unwrap(), &[1, 2, 3]).unwrap();
    for is_kill in [false, true, false] {
        let (kit, attached) =
            (Kit::new(&context).unwrap(), weights.attach(&context, ReadOnly).unwrap());
        assert_eq!(attached.address(), weights.address());
        assert_eq!(kit.stream.to_vec(&attached).unwrap(), [1, 2, 3]);
        assert_invalid(kit.stream.fill(&attached, 0), "read-only");
        if is_kill { kit.spin(LONG) } else { kit.put_at(attached.address(), 9) }.unwrap();
        let code = kit.stream.synchronize_by(&soon()).unwrap_err().fault().unwrap().code;
        assert_eq!(code, (!is_kill).then_some(Code::ILLEGAL_ADDRESS));
        context.recover().unwrap();
        assert!(!weights.is_suspect());
    }
}

#[test]
fn writable_memory_comes_back_marked_as_suspect() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let results = DurableBuffer::<u64>::new(&context, 1).unwrap();
    let attached = results.attach(&context, ReadWrite).unwrap();
    kit.put_at(attached.address(), 4).unwrap();
    assert!(!results.is_suspect());
    kit.fault().unwrap_err();
    assert!(results.is_suspect());
    context.recover().unwrap();
    let attached = results.attach(&context, ReadWrite).unwrap();
    assert_eq!(context.create_stream().unwrap().to_vec(&attached).unwrap(), [4]);
    assert!(results.is_suspect());
    results.clear_suspect();
    context.renew().unwrap();
    assert!(!results.is_suspect());
}

#[test]
fn a_fault_that_only_teardown_notices_marks_it_too() {
    let lab = Lab::new();
    let ((context, kit), out) = (lab.open(Private), DurableHost::<u8>::new(1).unwrap());
    let _attached = out.attach(&context).unwrap();
    kit.put_at(8, 1).and(context.close()).unwrap();
    assert!(out.is_suspect());
}

#[test]
fn a_taken_address_and_another_gpu_are_refused() {
    let lab = Lab::new();
    lab.sim.set_devices(2);
    let (context, _kit) = lab.open(Private);
    let buffer = DurableBuffer::<u8>::new(&context, 1).unwrap();
    let first = buffer.attach(&context, ReadOnly).unwrap();
    assert_invalid(buffer.attach(&context, ReadOnly), "is taken");
    assert_ne!(buffer.attach_anywhere(&context, ReadOnly).unwrap().address(), first.address());
    assert_ne!(DurableBuffer::<u8>::new(&context, 1).unwrap().address(), buffer.address());
    assert_invalid(
        buffer.attach(&lab.builder(Private).device(1).build().unwrap(), ReadOnly),
        "another GPU",
    );
}

#[test]
fn host_memory_is_checked_and_shared_by_its_attachments() {
    let lab = Lab::new();
    let ((context, kit), host) = (lab.open(Private), DurableHost::<u64>::new(2).unwrap());
    let (first, second) = (host.attach(&context).unwrap(), host.attach(&context).unwrap());
    host.write(1, &[6]).and(kit.put_at(first.address(), 5)).unwrap();
    assert_eq!(
        (kit.stream.to_vec(&second).unwrap(), host.get(0), host.get(2)),
        (vec![5, 6], Some(5), None)
    );
    assert_invalid(host.write(1, &[0, 0]), "pass the end");
    assert_invalid(host.read(usize::MAX, &mut [0]), "pass the end");
}

#[test]
fn commit_markers_can_be_taken_back() {
    let commits = Commits::new(4).unwrap();
    commits.markers().write(1, &[1, 0xBAD, 1]).unwrap();
    assert_eq!(commits.completed(), [1, 3]);
    commits.clear();
    assert_eq!(commits.completed(), [0usize; 0]);
}
