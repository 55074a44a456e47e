//! Teardown racing with other threads' calls.

use crate::common::*;
use crate::footprint::{Footprint, open_devices};
use crate::{driver, figure};
use relight::{Context, Error, Isolation, Result};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// Makes a stream and a buffer, passes a value through them, and destroys both.
fn one_job(context: &Context, kit: &Kit, value: u64) -> Result<u64> {
    let (stream, cell) =
        (context.create_stream()?, context.alloc::<u64>(1 + value as usize % 999)?);
    // SAFETY: the kernel writes the buffer's first value.
    unsafe { stream.launch(&kit.put).arg(&cell).arg(value).run() }?;
    Ok(stream.to_vec(cell.slice(..1)?)?[0])
}

pub fn eight_threads_work_through_fifty_faults_and_kills() {
    let (driver, before) = (driver(), Footprint::now());
    let context = Context::new(&driver, Isolation::Private).unwrap();
    let (stop, next, right) = (AtomicBool::new(false), AtomicU64::new(1), AtomicU64::new(0));
    let work = || -> Result<()> {
        let kit = Kit::new(&context)?;
        while !stop.load(SeqCst) {
            let value = next.fetch_add(1, SeqCst);
            assert_eq!(one_job(&context, &kit, value)?, value);
            right.fetch_add(1, SeqCst);
        }
        Ok(())
    };
    let worker = || {
        while !stop.load(SeqCst) {
            match work() {
                Ok(()) | Err(Error::Lost(_) | Error::Stale { .. }) => {}
                Err(error) => panic!("{error}"),
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    };
    let upset = || {
        for round in 0..50 {
            let (kit, so_far) = (Kit::new(&context).unwrap(), right.load(SeqCst));
            eventually("jobs succeed", || right.load(SeqCst) > so_far + 50);
            let error = match round % 2 {
                0 => kit.fault(),
                _ => kit.spin(LONG).and_then(|()| kit.stream.synchronize_by(&soon())),
            };
            assert!(error.unwrap_err().is_sticky());
            context.recover().unwrap();
        }
    };
    std::thread::scope(|scope| {
        let _workers = [(); 8].map(|()| scope.spawn(worker));
        let outcome = scope.spawn(upset).join();
        stop.store(true, SeqCst);
        outcome.unwrap();
    });
    figure(format!("{} right results", right.load(SeqCst)));
    drop(context);
    before.assert_back();
    assert_eq!(open_devices(), [""; 0]);
}
