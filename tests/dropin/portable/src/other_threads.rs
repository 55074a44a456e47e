//! Other threads and forked children during a kill or a recovery.

use relight::dropin::{Options, Outcome};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{Scope, sleep};
use support::common::{LONG, eventually, on_another_thread};
use support::cuda::*;
use support::footprint::open_devices;
use support::fork::assert_in_fork;

/// A panic in these threads ends the process, since the others would wait for that one for good.
fn scope<'env, T>(work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    std::thread::scope(work)
}

pub fn idle_and_blocked_threads_get_through_kills() {
    let (context, kit, meeting) = (primary(), Kit::new(), Barrier::new(9));
    let (stream, event) = (0, made!(cuEventCreate(0)));
    let work = |number: usize| {
        cu!(cuCtxSetCurrent(context));
        let own = Kit { cell: made!(cuMemAlloc_v2(8)), ..kit };
        for _ in 0..4 {
            own.assert_works();
            meeting.wait();
            meeting.wait();
            let code = match number {
                0 => code!(cuCtxSynchronize()),
                1 => code!(cuStreamSynchronize(stream)),
                2 => code!(cuEventSynchronize(event)),
                3 => code!(cuMemcpyDtoH_v2(&mut 0usize, own.cell, 8)),
                _ => 702,
            };
            meeting.wait();
            meeting.wait();
            assert_eq!(code, 702);
        }
        own.assert_works();
    };
    scope(|scope| {
        (0..8).for_each(|number| _ = scope.spawn(move || work(number)));
        for _ in 0..4 {
            meeting.wait();
            kit.spin(stream, LONG);
            cu!(cuEventRecord(event, stream));
            meeting.wait();
            sleep(LONG / 100);
            drop_in().kill().unwrap();
            meeting.wait();
            recover();
            meeting.wait();
        }
    });
}

pub fn a_thread_that_slept_through_the_loss_of_its_work_is_told_once() {
    let (context, kit, meeting) = (primary(), Kit::new(), Barrier::new(2));
    scope(|scope| {
        let sleeper = scope.spawn(|| {
            cu!(cuCtxSetCurrent(context));
            let stream = made!(cuStreamCreate(1));
            kit.spin(stream, LONG);
            meeting.wait();
            meeting.wait();
            [(); 2].map(|()| code!(cuStreamSynchronize(stream)))
        });
        meeting.wait();
        drop_in().kill().unwrap();
        recover();
        kit.assert_works();
        meeting.wait();
        assert_eq!(sleeper.join().unwrap(), [702, 0]);
    });
}

pub fn a_thread_that_waits_for_the_lost_work_of_another_is_told_once() {
    let (context, kit) = (primary(), Kit::new());
    let [finished, lost, used_again] = [(); 3].map(|()| made!(cuEventCreate(0)));
    let on_new_thread = |wait: &(dyn Fn() -> u32 + Sync)| {
        let twice = || {
            cu!(cuCtxSetCurrent(context));
            [wait(), wait()]
        };
        on_another_thread(twice)
    };
    cu!(cuEventRecord(finished, 0));
    kit.assert_works();
    kit.spin(0, LONG);
    cu!(cuEventRecord(lost, 0));
    cu!(cuEventRecord(used_again, 0));
    drop_in().kill().unwrap();
    recover();
    cu!(cuEventSynchronize(lost));
    cu!(cuEventRecord(used_again, 0));
    for (event, first) in [(finished, 0), (lost, 702), (used_again, 0)] {
        assert_eq!(on_new_thread(&|| code!(cuEventSynchronize(event))), [first, 0]);
        assert_eq!(on_new_thread(&|| code!(cuStreamWaitEvent(0, event, 0))), [first, 0]);
    }
}

pub fn threads_that_keep_calling_get_a_right_value_or_an_error() {
    let (context, kit) = (primary(), Kit::new());
    let (is_over, results) = (AtomicBool::new(false), AtomicUsize::new(0));
    let work = |cell: usize, stream: usize| {
        cu!(cuCtxSetCurrent(context));
        for value in (1..).take_while(|_| !is_over.load(SeqCst)) {
            let mut got = 0usize;
            if try_launch(kit.put, stream, &[cell, value]) == 0
                && code!(cuStreamSynchronize(stream)) == 0
                && code!(cuMemcpyDtoH_v2(&mut got, cell, 8)) == 0
            {
                assert_eq!(got, value);
                results.fetch_add(1, SeqCst);
            }
        }
    };
    scope(|scope| {
        for _ in 0..8 {
            let (cell, stream) = (made!(cuMemAlloc_v2(8)), made!(cuStreamCreate(1)));
            scope.spawn(move || work(cell, stream));
        }
        for round in 0..9 {
            let before = results.load(SeqCst);
            eventually("the threads work", || results.load(SeqCst) > before + 16);
            match round % 3 {
                0 => launch(kit.put, 0, &[8, 1]),
                1 => drop_in().kill().unwrap(),
                _ => {}
            }
            recover_with(Options::default().force());
        }
        is_over.store(true, SeqCst);
    });
}

pub fn of_threads_that_recover_at_once_one_does_it() {
    Kit::in_primary().fault();
    let outcomes = scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| try_recover(Options::default()).unwrap().outcome))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(outcomes.iter().filter(|&&it| it == Outcome::Recovered).count(), 1, "{outcomes:?}");
}

pub fn a_forked_child_gets_the_usual_error_and_holds_no_device() {
    let kit = Kit::in_primary();
    let in_child = || {
        let codes = [code!(cuInit(0)), code!(cuCtxSynchronize()), code!(cuMemFree_v2(kit.cell))];
        let is_open = |name: &String| name.starts_with("/dev/");
        codes == [3; 3]
            && try_recover(Options::default()).is_err_and(|it| it.outcome == Outcome::Unavailable)
            && drop_in().kill().is_err()
            && !open_devices().iter().any(is_open)
    };
    assert_in_fork(in_child);
    kit.fault();
    recover();
    assert_in_fork(in_child);
    kit.assert_works();
}

/// A restart cancels those threads, and would cancel a handler that was running on one.
pub fn no_thread_of_the_driver_takes_the_programs_signals() {
    Kit::in_primary().assert_works();
    let takes_ctrl_c = |thread: std::fs::DirEntry| {
        let status = std::fs::read_to_string(thread.path().join("status")).ok()?;
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        Some(u64::from_str_radix(blocked.trim(), 16).unwrap() & 1 << (libc::SIGINT - 1) == 0)
    };
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let taking: Vec<_> = threads.filter_map(takes_ctrl_c).collect();
    assert!(taking[0] && taking.len() > 1 && !taking[1..].contains(&true), "{taking:?}");
}
