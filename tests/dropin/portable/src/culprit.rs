//! Naming the launch that faulted, and nobody else.

use crate::{culprit, replay};
use relight::dropin::Report;
use relight::kernels;
use std::process::Command;
use std::time::Duration;
use support::common::assert_has;
use support::cuda::*;
use support::harness::{self, Test, tests};

const LONG: Duration = Duration::from_secs(3);

const BY_DEFAULT: &[Test] = tests![
    culprit::markers_leave_sixteen_suspects_at_most,
    culprit::a_lone_launch_is_the_culprit_unless_a_copy_could_be,
];

const PRECISE: &[Test] = tests![
    culprit::the_one_launch_is_named_with_its_stack_and_arguments,
    culprit::two_busy_streams_give_no_culprit_and_one_suspect_each,
    culprit::a_stream_that_waits_for_the_culprit_is_no_suspect,
    culprit::the_culprit_outlives_its_stream_and_its_module,
    culprit::threads_on_one_stream_are_told_apart,
    culprit::a_kernel_inside_a_graph_is_named,
    culprit::a_kill_blames_only_a_kernel_that_has_taken_long,
];

pub fn serve() {
    [BY_DEFAULT, PRECISE, replay::TESTS, replay::PROGRAMS].into_iter().for_each(harness::serve);
}

/// Each test's name, and the command that runs it.
pub fn commands() -> impl Iterator<Item = (&'static str, Command)> {
    let tests = BY_DEFAULT.iter().map(|it| (it.0, "0")).chain(PRECISE.iter().map(|it| (it.0, "1")));
    let under = tests.map(|(name, is_precise)| {
        let mut command = harness::under_drop_in(name);
        command.env("RELIGHT_PRECISE", is_precise);
        (name, command)
    });
    under.chain(replay::TESTS.iter().map(|it| (it.0, harness::process_for(it.0))))
}

/// Functions that all store a word, each of a module of its own.
fn puts(count: usize) -> Vec<usize> {
    let load = |_| {
        made!(cuModuleGetFunction(made!(cuModuleLoadData(&*image(kernels::WORK))), c"work_put"))
    };
    (0..count).map(load).collect()
}

fn faulty(name: &std::ffi::CStr) -> usize {
    made!(cuModuleGetFunction(made!(cuModuleLoadData(&*image(kernels::FAULTS))), name))
}

#[track_caller]
fn culprit(report: &Report) -> &relight::dropin::Launch {
    report.blame.culprit.as_ref().unwrap_or_else(|| panic!("{report}"))
}

fn markers_leave_sixteen_suspects_at_most() {
    let (kit, others) = (Kit::in_primary(), puts(20));
    let (before, bad) = (faulty(c"fault_hang"), faulty(c"fault_misaligned"));
    let after = made!(cuModuleGetFunction(kit.module, c"work_nothing"));
    for place in [16, 31, 40] {
        // It holds the others up until all are queued.
        launch(before, 0, &[kit.cell, 100_000_000]);
        for turn in 1..60 {
            try_launch(if turn == place { bad } else { others[turn % 20] }, 0, &[kit.cell, 1]);
        }
        try_launch(after, 0, &[]);
        let report = recover();
        let mut names = suspects(&report);
        names.sort_unstable();
        assert_eq!(names, ["fault_misaligned", "work_put"]);
        assert!(report.blame.culprit.is_none());
        assert_eq!(report.blame.launches_not_run, 61 - (place / 16 + 1) * 16);
        assert_has(&report, "relight run --precise");
    }
}

fn a_lone_launch_is_the_culprit_unless_a_copy_could_be() {
    let kit = Kit::in_primary();
    kit.fault();
    assert_eq!(culprit(&recover()).kernel, "work_put");
    cu!(cuMemsetD8Async(kit.cell, 0, 8, 0));
    kit.fault();
    let report = recover();
    assert_eq!((suspects(&report), report.blame.culprit.is_some()), (vec!["work_put"], false));
}

#[inline(never)]
fn launch_the_bad_one(kit: Kit) {
    std::hint::black_box(try_launch(kit.put, 0, &[kit.cell + (1 << 36), kit.cell + 8]));
}

fn the_one_launch_is_named_with_its_stack_and_arguments() {
    let kit = Kit::in_primary();
    for _ in 0..2 {
        kit.spin(0, Duration::from_millis(100));
        (0..30).for_each(|_| launch(kit.put, 0, &[kit.cell, 1]));
        cu!(cuMemsetD8Async(kit.cell, 0, 8, 0));
        launch_the_bad_one(kit);
        (0..5).for_each(|_| launch(kit.put, 0, &[kit.cell, 2]));
        let report = recover();
        let host = &culprit(&report).launcher.as_ref().unwrap().host;
        assert!(host.iter().any(|it| it.function.contains("launch_the_bad_one")), "{report}");
        assert_has(&report, "looks wild");
        assert_has(&report, "at byte 8 of an allocation of 16");
        assert_eq!((report.blame.launches_not_run, read(kit.cell)), (5, 0));
    }
}

fn two_busy_streams_give_no_culprit_and_one_suspect_each() {
    let (kit, [one, other]) = (Kit::in_primary(), [(); 2].map(|()| made!(cuStreamCreate(1))));
    let nothing = made!(cuModuleGetFunction(kit.module, c"work_nothing"));
    kit.spin(one, LONG);
    launch(nothing, one, &[]);
    std::thread::sleep(Duration::from_millis(20));
    launch(nothing, other, &[]);
    launch(kit.put, other, &[8, 1]);
    try_launch(nothing, other, &[]);
    let report = recover();
    assert!(report.blame.culprit.is_none(), "{report}");
    assert_eq!(
        (suspects(&report), report.blame.running.len()),
        (vec!["fault_hang", "work_put"], 2)
    );
}

fn a_stream_that_waits_for_the_culprit_is_no_suspect() {
    let (kit, [one, other]) = (Kit::in_primary(), [(); 2].map(|()| made!(cuStreamCreate(1))));
    let event = made!(cuEventCreate(2));
    kit.spin(one, Duration::from_millis(100));
    launch(kit.put, one, &[8, 1]);
    cu!(cuEventRecord(event, one));
    cu!(cuStreamWaitEvent(other, event, 0));
    kit.spin(other, LONG);
    let report = recover();
    assert_eq!(culprit(&report).kernel, "work_put");
    assert_eq!(report.blame.kernels_not_run, ["fault_hang"]);
}

fn the_culprit_outlives_its_stream_and_its_module() {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    kit.spin(stream, Duration::from_millis(50));
    launch(kit.put, stream, &[8, 1]);
    kit.spin(stream, LONG);
    cu!(cuStreamDestroy_v2(stream));
    assert_eq!(code!(cuCtxSynchronize()), 700);
    cu!(cuModuleUnload(kit.module));
    assert_eq!(culprit(&recover()).kernel, "work_put");
}

fn threads_on_one_stream_are_told_apart() {
    let (context, kit) = (primary(), Kit::new());
    for guilty in 0..4 {
        let work = |number| {
            cu!(cuCtxSetCurrent(context));
            for turn in 0..100 {
                let is_bad = (number, turn) == (guilty, 60);
                try_launch(kit.put, 0, &[if is_bad { 8 } else { kit.cell }, number]);
            }
            // SAFETY: it has no preconditions.
            unsafe { libc::pthread_self() as u64 }
        };
        let threads = std::thread::scope(|scope| {
            [0, 1, 2, 3]
                .map(|number| scope.spawn(move || work(number)))
                .map(|it| it.join().unwrap())
        });
        let report = recover();
        assert_eq!(culprit(&report).launcher.as_ref().unwrap().thread, threads[guilty]);
        assert_eq!(culprit(&report).arguments[0].value, "8");
    }
}

fn a_kernel_inside_a_graph_is_named() {
    let (kit, stream, mut graph) = (Kit::in_primary(), made!(cuStreamCreate(1)), 0usize);
    let scale = made!(cuModuleGetFunction(kit.module, c"work_checksum"));
    let input = made!(cuMemAlloc_v2(4 << 20));
    cu!(cuStreamBeginCapture_v2(stream, 0));
    launch(kit.put, stream, &[kit.cell, 1]);
    launch(scale, stream, &[kit.cell + 8, input, 1]);
    launch(kit.put, stream, &[kit.cell, 2]);
    cu!(cuStreamEndCapture(stream, &mut graph));
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    cu!(cuGraphLaunch(executable, stream));
    cu!(cuStreamSynchronize(stream));
    assert_eq!(read(kit.cell), 2);
    cu!(cuMemFree_v2(input));
    for _ in 0..2 {
        cu!(cuGraphLaunch(executable, stream));
        let report = recover();
        let found = culprit(&report);
        assert_eq!((&*found.kernel, found.in_graph), ("work_checksum", true));
        assert_has(&found.arguments[1], "looks wild");
        assert_eq!((report.blame.launches_not_run, read(kit.cell)), (1, 1));
    }
    cu!(cuGraphExecDestroy(executable));
}

fn a_kill_blames_only_a_kernel_that_has_taken_long() {
    let kit = Kit::in_primary();
    drop_in().set_deadline(Some(Duration::from_millis(800))).unwrap();
    launch(kit.put, 0, &[kit.cell, 1]);
    kit.spin(0, LONG);
    launch(kit.put, 0, &[kit.cell, 1]);
    assert_eq!(code!(cuCtxSynchronize()), 702);
    assert_eq!(culprit(&recover()).kernel, "fault_hang");
    (0..300).for_each(|_| kit.spin(0, Duration::from_millis(10)));
    assert_eq!(code!(cuCtxSynchronize()), 702);
    let report = recover();
    assert!(report.blame.culprit.is_none(), "{report}");
}
