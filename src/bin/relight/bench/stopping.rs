//! How soon after its deadline a kernel that fills the GPU and polls nothing stops its heartbeat.

use super::Bench;
use super::row::{Row, Samples};
use crate::output::Fallible;
use crate::rig::{self, Kind, LONGEST_HANG, Rig, Task};
use relight::{Context, Deadline, DurableHost, Error, Isolation, Job, Overdue, Policy};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_millis(100);

/// What another thread is doing inside the driver meanwhile.
#[derive(Clone, Copy)]
enum Blocked {
    No,
    InSync,
    InFree,
    InLaunch,
}

const CASES: [(&str, Blocked); 4] = [
    ("kill", Blocked::No),
    ("kill-blocked-in-sync", Blocked::InSync),
    ("kill-blocked-in-free", Blocked::InFree),
    ("kill-blocked-in-launch", Blocked::InLaunch),
];

pub const PER_ROUND: usize = CASES.len() + 1;

pub fn rows(bench: &Bench) -> Fallible<Vec<Row>> {
    let (mut ours, mut baseline) = (CASES.map(|_| Vec::new()), Vec::new());
    for _ in 0..bench.rounds {
        baseline.push(in_worker(bench)?);
        for (samples, (_, blocked)) in ours.iter_mut().zip(CASES) {
            samples.push(in_process(bench, blocked)?);
        }
    }
    let row = |(ours, (name, _))| {
        Samples { ours, baseline: baseline.clone() }
            .row(name, "ms", "killing a worker")
            .p99_under(100.0)
    };
    Ok(ours.into_iter().zip(CASES).map(row).collect())
}

/// The heartbeat is the kernel's own clock. `lead` is how long before the deadline it began.
fn lateness(heartbeat: &DurableHost<u64>, lead: Duration) -> Fallible<f64> {
    let last = heartbeat.get(0);
    std::thread::sleep(Duration::from_millis(20));
    match last {
        Some(nanoseconds @ 1..) if heartbeat.get(0) == last => {
            Ok(nanoseconds as f64 / 1e6 - lead.as_secs_f64() * 1e3)
        }
        _ => Err("the heartbeat did not stop, or never began".into()),
    }
}

fn in_worker(bench: &Bench) -> Fallible<f64> {
    let heartbeat = DurableHost::new(2)?;
    let workers =
        rig::workers(&bench.driver).share_host("heartbeat", &heartbeat).start(Policy::new())?;
    let result =
        workers.run::<Vec<u32>>(&Job::new("run").deadline(DEADLINE), &Task::Bad(Kind::Hang));
    result.err().filter(|failure| failure.is_blamed()).ok_or("the worker was not killed")?;
    lateness(&heartbeat, DEADLINE)
}

fn in_process(bench: &Bench, blocked: Blocked) -> Fallible<f64> {
    let (context, heartbeat) =
        (Context::new(&bench.driver, Isolation::Private)?, DurableHost::new(2)?);
    let mut rig = Rig::new(&context)?;
    rig.scratch = heartbeat.attach(&context)?;
    let mut spare = 0;
    // SAFETY: the pointer is to a live integer. The allocation goes with the copy.
    context.with_raw(|api| unsafe { api.cuMemAlloc_v2(&mut spare, 64 << 20) })?;
    let other = context.create_stream()?;
    rig.provoke(Kind::Hang, LONGEST_HANG)?;
    let deadline = Deadline::at(Instant::now() + DEADLINE);
    other.wait_event(&rig.stream.record_event()?)?;
    let block = || {
        let (kernel, stream) = (rig.nothing.as_raw()?, other.as_raw()?);
        // SAFETY: the handles are alive inside the gate, and the kernel does nothing.
        context.with_raw(|api| unsafe {
            match blocked {
                Blocked::No => Ok(()),
                Blocked::InSync => api.cuCtxSynchronize(),
                Blocked::InFree => api.cuMemFree_v2(spare),
                Blocked::InLaunch => (0..1100).try_for_each(|_| {
                    api.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, null_mut(), null_mut())
                }),
            }
        })
    };
    std::thread::scope(|scope| {
        let thread = scope.spawn(block);
        let Err(Error::Timeout { work: Overdue::Killed, .. }) =
            rig.stream.synchronize_by(&deadline)
        else {
            return Err("the kernel was not killed".into());
        };
        let late = lateness(&heartbeat, DEADLINE)?;
        match (blocked, thread.join()) {
            (Blocked::No, Ok(_)) | (_, Ok(Err(Error::Lost(_)))) => Ok(late),
            _ => Err("the blocked thread was not told of the kill".into()),
        }
    })
}
