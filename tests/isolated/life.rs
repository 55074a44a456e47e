//! Forks, exits and limits. A test that ends by exiting passes if the process does so with 0.

use crate::{driver, private, set_env};
use relight::{Action, Context, Deadline, Driver, Error, Failure, Isolation, Policy, Supervisor};
use std::cell::OnceCell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use support::common::*;
use support::footprint::{Footprint, cycle};
use support::fork::assert_in_fork;

pub fn a_missing_driver_names_the_paths_that_were_tried() {
    set_env("RELIGHT_DRIVER", "/no/such/libcuda.so.1");
    let error = Driver::load().unwrap_err();
    assert!(matches!(error, Error::Load(_)));
    assert_has(error, "/no/such/libcuda.so.1");
    set_env("RELIGHT_DRIVER", sim_library());
    assert_works(&private());
}

fn is_forked<T>(result: relight::Result<T>) -> bool {
    matches!(result, Err(Error::Forked))
}

pub fn a_forked_child_gets_an_error_and_spares_its_parent() {
    let driver = driver();
    // The fork handlers of a retired copy must be gone with it.
    cycle(&private(), 1);
    for isolation in [Isolation::Private, Isolation::Shared] {
        let context = Context::new(&driver, isolation).unwrap();
        let builder = Context::builder(&driver).isolation(isolation);
        let supervisor = Supervisor::new(builder, Policy::new(), Kit::new).unwrap();
        let mut held = Some((Kit::new(&context).unwrap(), supervisor, context));
        assert_in_fork(|| {
            let (kit, supervisor, context) = held.take().unwrap();
            let job = supervisor.run(|_, kit| kit.echo(1));
            is_forked(kit.echo(1))
                && is_forked(context.alloc::<u8>(1))
                && is_forked(context.recover())
                && is_forked(Context::new(&driver, isolation))
                && matches!(job, Err(Failure::Failed(Error::Forked)))
                && context.probe().action == Action::NewProcess
                && !context.is_healthy()
        });
        let (kit, supervisor, _context) = held.unwrap();
        assert_eq!((kit.echo(2).unwrap(), supervisor.run(|_, kit| kit.echo(3)).unwrap()), (2, 3));
    }
}

pub fn a_fork_after_a_failed_start_is_refused_too() {
    set_env("RELIGHT_SIM_FAIL", "cuInit=100");
    let driver = driver();
    assert_in_fork(|| !is_forked(driver.shared_api()));
    assert!(driver.shared_api().is_err());
    assert_in_fork(|| is_forked(driver.shared_api()) && is_forked(driver.devices()));
}

pub fn handles_may_be_in_statics_and_thread_locals_at_exit() {
    type Held = (Kit, Context);
    static FOREVER: OnceLock<[Held; 2]> = OnceLock::new();
    thread_local!(static OWN: OnceCell<[Held; 2]> = const { OnceCell::new() });
    fn busy() -> [Held; 2] {
        [Isolation::Private, Isolation::Shared].map(|isolation| {
            let context = Context::new(&driver(), isolation).unwrap();
            let kit = Kit::new(&context).unwrap();
            assert_eq!(kit.echo(4).unwrap(), 4);
            kit.spin(Duration::from_millis(20)).unwrap();
            (kit, context)
        })
    }
    // The slot is made first, so it is destroyed after whatever the driver keeps for the thread.
    let keep = || OWN.with(|own| assert!(own.set(busy()).is_ok()));
    std::thread::spawn(keep).join().unwrap();
    keep();
    FOREVER.get_or_init(busy);
}

pub fn the_process_may_exit_during_a_recovery() {
    static RECOVERIES: AtomicUsize = AtomicUsize::new(0);
    const MOMENT: &str = "EXIT_AFTER_MICROSECONDS";
    let Ok(moment) = std::env::var(MOMENT) else {
        for moment in (0..40).map(|step| (step * 331).to_string()) {
            let mut again = std::process::Command::new(std::env::current_exe().unwrap());
            assert_eq!(again.env(MOMENT, moment).status().unwrap().code(), Some(0));
        }
        return;
    };
    for context in [private(), private()] {
        std::thread::spawn(move || {
            while Kit::new(&context).and_then(|kit| kit.fault()).is_err() {
                RECOVERIES.fetch_add(context.recover().is_ok().into(), SeqCst);
            }
        });
    }
    eventually("a recovery", || RECOVERIES.load(SeqCst) > 0);
    std::thread::sleep(Duration::from_micros(moment.parse().unwrap()));
}

pub fn the_process_may_exit_though_a_teardown_never_returns() {
    set_env("RELIGHT_SIM_FAIL", "cuMemFree_v2=hang");
    for isolation in [Isolation::Private, Isolation::Shared] {
        let context = Context::new(&driver(), isolation).unwrap();
        let report = Deadline::after(Duration::from_millis(200)).scope(|| context.close()).unwrap();
        assert!(!report.finished);
        assert_has(&report.leaked[0], "the whole context");
    }
}

/// Runs `work` under a lowered limit.
fn limited<T>(resource: libc::__rlimit_resource_t, limit: u64, work: impl FnOnce() -> T) -> T {
    let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to live values.
    unsafe {
        libc::getrlimit(resource, &mut usual);
        libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit, ..usual });
        let result = work();
        libc::setrlimit(resource, &usual);
        result
    }
}

pub fn every_descriptor_limit_gives_a_context_or_an_error() {
    let (driver, before) = (driver(), Footprint::now());
    let attempt = |limit| {
        let outcome = limited(libc::RLIMIT_NOFILE, limit, || {
            let context = Context::new(&driver, Isolation::Private)?;
            Kit::new(&context)?.spin(LONG)?;
            soon().scope(|| context.synchronize()).unwrap_err();
            context.recover().and_then(|_| Kit::new(&context)?.echo(limit))
        });
        before.assert_back();
        outcome
    };
    let outcomes: Vec<_> = (0..32).map(attempt).collect();
    assert_has(outcomes[0].as_ref().unwrap_err(), "Too many open files");
    assert_eq!(outcomes[31].as_ref().unwrap(), &31);
}

/// A limit on file sizes fails writes as a full disk does, and needs no privilege.
pub fn a_full_folder_is_an_error_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    set_env("RELIGHT_COPY_DIR", folder.path());
    let context = private();
    Kit::new(&context).unwrap().fault().unwrap_err();
    match limited(libc::RLIMIT_FSIZE, 4096, || context.recover()) {
        Err(Error::Unrecovered(report)) => assert_eq!(report.verdict.action, Action::Wait),
        other => panic!("{other:?}"),
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    context.recover().unwrap();
    assert_works(&context);
}
