//! Verdicts on a driver that will not start, and what a monitor adds to them.

use crate::Lab;
use relight::Action::{self, *};
use relight::Isolation::Private;
use relight::sim::Injection;
use relight::{Cancel, Code, Deadline, Device, Error, GpuStatus, Monitor};
use std::collections::HashSet;
use support::common::*;

/// A code from `cuInit`, its action, and a part of its remedy.
pub const STARTS: [(u32, Action, &str); 13] = [
    (999, CallOperator, "nvidia_uvm"),
    (800, CallOperator, "container"),
    (803, CallOperator, "module reloaded"),
    (804, CallOperator, "compat library"),
    (802, Wait, "fabricmanager"),
    (807, Wait, "few seconds"),
    (46, Wait, "owner"),
    (4, NewProcess, "exit"),
    (101, CallOperator, "a dead one"),
    (102, CallOperator, "nvidia-gridd"),
    (221, CallOperator, "ptxjitcompiler"),
    (223, CallOperator, "CUDA_DISABLE_PTX_JIT"),
    (805, CallOperator, "CUDA_MPS_PIPE_DIRECTORY"),
];

#[test]
fn each_way_of_not_starting_has_its_own_verdict_and_one_attempt() {
    let mut reasons = HashSet::new();
    for (code, action, remedy) in STARTS {
        let lab = Lab::new();
        lab.sim.inject(Injection::new(Code(code)).at("cuInit").forever());
        let verdict = lab.driver.diagnose(&lab.builder(Private).build().unwrap_err(), Private);
        assert_eq!((verdict.action, verdict.code), (action, Some(Code(code))));
        assert_has(&verdict.remedy, remedy);
        assert!(reasons.insert(verdict.reason));
        assert_eq!((lab.sim.calls_to("cuInit"), lab.sim.private_copies()), (1, 0));
    }
}

#[test]
fn a_gpu_is_chosen_by_any_name_that_nvidia_smi_or_a_scheduler_gives_it() {
    let lab = Lab::new();
    lab.sim.set_devices(2);
    let uuids: Vec<_> = lab.driver.devices().unwrap().into_iter().map(|it| it.uuid).collect();
    let choose =
        |name: &str| lab.builder(Private).device_uuid(name).build().map(|it| it.device().ordinal);
    let shared = uuids[0].bytes().zip(uuids[1].bytes()).take_while(|(a, b)| a == b).count();
    let whole = &uuids[1];
    for name in
        [&whole.replace("GPU-", "MIG-"), &whole.to_uppercase(), &whole[4..], &whole[..=shared]]
    {
        assert_eq!(choose(name).unwrap(), 1, "{name}");
    }
    assert_invalid(choose(&whole[..shared]), "choose from");
    assert_invalid(choose(""), "there is no GPU");
}

#[test]
fn a_gpu_too_old_for_the_canary_is_refused_and_one_that_registers_no_host_memory_works() {
    let lab = Lab::new();
    lab.sim.inject(Injection::new(Code::NOT_SUPPORTED).at("cuMemHostRegister_v2").forever());
    let (context, kit) = lab.open(Private);
    assert_has(context.alloc_host::<u8>(1).unwrap_err(), "confidential computing");
    kit.fault().unwrap_err();
    context.recover().unwrap();
    assert_works(&context);
    lab.sim.set_attribute(relight::sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 3);
    let verdict = lab.driver.diagnose(&lab.builder(Private).build().unwrap_err(), Private);
    assert_has(verdict, "use one of 5.0 or later");
}

#[test]
fn released_copies_hold_nothing_and_come_back_with_the_driver() {
    let lab = Lab::new();
    let ((first, _), (second, _)) = (lab.open(Private), lab.open(Private));
    assert_eq!(lab.driver.release_private_copies().unwrap().len(), 2);
    assert!(lab.sim.private_copies() == 0 && !first.is_healthy() && !second.is_healthy());
    lab.sim.set_devices(0);
    assert_eq!(first.recover().unwrap_err().code(), Some(Code::NO_DEVICE));
    lab.sim.set_devices(1);
    assert_eq!(first.probe().action, NewDriverCopy);
    first.recover().unwrap();
    assert_works(&first);
}

#[test]
fn waiting_for_the_driver_ends_with_it_or_a_deadline_or_a_cancel() {
    let lab = Lab::new();
    lab.sim.inject(Injection::new(Code::NO_DEVICE).at("cuInit").times(3));
    assert_works(&lab.builder(Private).build_when_available(&patient()).unwrap());
    lab.sim.set_devices(0);
    let late = lab.builder(Private).build_when_available(&Deadline::after(LONG / 8));
    assert!(
        matches!(late, Err(Error::Unrecovered(report)) if report.verdict.code == Some(Code::NO_DEVICE))
    );
    assert!(lab.sim.calls_to("cuInit") < 15);
    let cancel = Cancel::new();
    let cancelled = std::thread::scope(|scope| {
        scope.spawn(|| cancel.cancel());
        lab.builder(Private).build_when_available(&Deadline::never().or_cancel(&cancel))
    });
    assert!(matches!(cancelled, Err(Error::Cancelled)));
}

struct Fixed(GpuStatus);

impl Monitor for Fixed {
    fn status(&self, _: &Device) -> Option<GpuStatus> {
        Some(self.0.clone())
    }
}

#[test]
fn a_monitor_is_weighed_knowing_that_an_xid_may_be_another_processs() {
    type Case = (fn(&mut GpuStatus), Action, Action, &'static str);
    let cases: [Case; 8] = [
        (|status| status.xids = vec![151], Continue, CallOperator, "virtual machine restarted"),
        (|status| status.xids = vec![155], Continue, CallOperator, "--gpu-reset"),
        (|status| status.xids = vec![156], Continue, CallOperator, "--gpu-reset"),
        (|status| status.xids = vec![31], Continue, NewDriverCopy, "perhaps another process's"),
        (|status| status.xids = vec![13, 79], Continue, CallOperator, "Xid 79"),
        (|status| status.uncorrected_ecc = Some(2), Continue, NewDriverCopy, "2 uncorrected"),
        (|status| status.recovery_action = Some(1), CallOperator, CallOperator, "--gpu-reset"),
        (|status| status.lost = true, CallOperator, CallOperator, "rebooted"),
    ];
    for (change, while_healthy, after_a_fault, words) in cases {
        let (lab, mut status) = (Lab::new(), GpuStatus::default());
        change(&mut status);
        let context = lab.builder(Private).monitor(Fixed(status)).build().unwrap();
        assert_eq!(context.probe().action, while_healthy);
        Kit::new(&context).unwrap().fault().unwrap_err();
        assert_eq!(context.probe().action, after_a_fault);
        assert_has(context.probe(), words);
    }
}

#[test]
fn a_driver_that_is_out_of_descriptors_points_to_the_limit() {
    let lab = Lab::new();
    lab.sim.inject(Injection::new(Code::OPERATING_SYSTEM).at("cuCtxCreate_v2"));
    let error = lab.builder(relight::Isolation::Private).build().unwrap_err();
    assert_has(lab.driver.diagnose(&error, relight::Isolation::Private), "ulimit -n");
    assert_has(error, "ulimit -n");
}
