//! What a bad request costs a busy server, and what awaiting a job costs.

use super::row::{Row, Samples, timed};
use super::{Bench, readers};
use crate::output::Fallible;
use crate::rig::{self, Kind, Rig, Task};
use relight::{Context, Deadline, Failure, HostBuffer, Isolation, Job, Policy, Supervisor};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const CLIENTS: usize = 8;
const DEADLINE: Duration = Duration::from_millis(500);

/// A good request that takes less than this cannot be the slowest.
const SLOW: Duration = Duration::from_micros(500);

const IN_STORM: usize = 12;
const STANDBYS_IN_STORM: usize = 4;

/// Each bad request is run twice, in each of three servers.
pub const KILLS_PER_ROUND: usize = 6;

pub fn faults(rounds: usize) -> usize {
    KILLS_PER_ROUND * rounds + 2 * IN_STORM
}

/// How a good request gets its result.
#[derive(Clone, Copy)]
enum Reading {
    Pinned,
    ToVec,
}

/// What one client's requests use.
struct Lane {
    rig: Rig,
    results: Mutex<HostBuffer<u32>>,
}

impl Lane {
    fn new(context: &Context) -> relight::Result<Lane> {
        let results = Mutex::new(context.alloc_host(rig::VALUES as usize)?);
        Ok(Lane { rig: Rig::new(context)?, results })
    }

    fn scale(&self, factor: u32, reading: Reading) -> relight::Result<Vec<u32>> {
        if let Reading::ToVec = reading {
            return self.rig.run(Task::Good(factor));
        }
        let mut results = relight_sys::lock(&self.results);
        self.rig.stream.copy_to_host(&mut results, self.rig.scale(factor)?)?;
        Ok(results.as_slice()?.to_vec())
    }
}

/// Each client has a lane of its own, and the last is for bad requests.
struct Server(Supervisor<Vec<Lane>>);

impl Server {
    fn start(bench: &Bench, clients: usize, policy: Policy) -> Fallible<Server> {
        let set_up = move |context: &Context| (0..=clients).map(|_| Lane::new(context)).collect();
        let server =
            Server(Supervisor::new(Context::builder(&bench.driver), policy.no_breaker(), set_up)?);
        server.settle().map(|()| server)
    }

    fn settle(&self) -> Fallible<()> {
        Ok(self.0.control().settle(&Deadline::after(Duration::from_secs(60))).map(drop)?)
    }

    /// Returns the times of its attempts.
    fn bad_request(&self, kind: Kind) -> Fallible<Vec<Range<Instant>>> {
        let mut begun = Vec::new();
        let outcome = self.0.run(|context, lanes| {
            begun.push((Instant::now(), context.clone()));
            lanes[lanes.len() - 1].rig.run(Task::Bad(kind))
        });
        outcome.err().filter(Failure::is_blamed).ok_or("the bad request was not blamed")?;
        let times = |(launched, context): (Instant, Context)| {
            Ok(launched..context.fault().ok_or("the bad request lost no context")?.noticed())
        };
        begun.into_iter().map(times).collect()
    }

    fn good_request(&self, client: usize, reading: Reading, expected: &[u32]) -> Fallible<()> {
        let result = self.0.run(|_, lanes| lanes[client].scale(client as u32, reading))?;
        if result == expected { Ok(()) } else { Err("a good request got a wrong result".into()) }
    }

    /// Sends good requests until it `is_over`, and returns when the slow ones were under way.
    fn client(
        &self,
        number: usize,
        reading: Reading,
        is_over: &AtomicBool,
    ) -> Fallible<Vec<Range<Instant>>> {
        let (mut slow, expected) = (Vec::new(), rig::expected(number as u32));
        while !is_over.load(SeqCst) {
            let start = Instant::now();
            self.good_request(number, reading, &expected)?;
            slow.extend((start.elapsed() > SLOW).then(|| start..Instant::now()));
        }
        Ok(slow)
    }

    /// Requests a millisecond, when each client sends `count` and none is bad.
    fn rate(&self, count: usize) -> Fallible<f64> {
        let client = |number: usize| {
            let expected = rig::expected(number as u32);
            (0..count).try_for_each(|_| self.good_request(number, Reading::ToVec, &expected))
        };
        let seconds = timed(|| {
            std::thread::scope(|scope| -> Fallible<()> {
                let start = |number| scope.spawn(move || client(number));
                let clients: Vec<_> = (0..CLIENTS).map(start).collect();
                clients.into_iter().try_for_each(|it| it.join().map_err(|_| "a client panicked")?)
            })
        })?;
        Ok((CLIENTS * count) as f64 / seconds / 1e3)
    }

    /// Sends one bad request among busy clients, who go on until the background has settled.
    fn upset(&self, kind: Kind, reading: Reading) -> Fallible<Upset> {
        let is_over = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let start = |number| scope.spawn(move || self.client(number, reading, is_over));
            let clients: Vec<_> = (0..CLIENTS).map(start).collect();
            std::thread::sleep(Duration::from_millis(50));
            let bad = self.bad_request(kind).and_then(|bad| self.settle().map(|()| bad));
            is_over.store(true, SeqCst);
            let mut upset = Upset { good: Vec::new(), bad: bad? };
            for client in clients {
                upset.good.extend(client.join().map_err(|_| "a client panicked")??);
            }
            Ok(upset)
        })
    }
}

/// What one bad request did to the traffic.
struct Upset {
    /// When each slow good request was under way.
    good: Vec<Range<Instant>>,
    /// Each attempt at the bad one, from its launch to the report of its fault or its kill.
    bad: Vec<Range<Instant>>,
}

impl Upset {
    /// The longest wait of a good request in milliseconds, less what is `excused` of it.
    fn worst_wait(&self, excused: impl Fn(&Range<Instant>) -> Duration) -> f64 {
        let waits = self.good.iter().map(|good| good.end - good.start - excused(good));
        waits.max().unwrap_or_default().as_secs_f64() * 1e3
    }

    fn in_all(&self) -> f64 {
        self.worst_wait(|_| Duration::ZERO)
    }

    /// A fault halts every context on the GPU until it is reported, even the fault of a rerun apart.
    /// A request is excused only one such halt, so that sitting through two shows.
    fn beyond_report(&self) -> f64 {
        self.worst_wait(|good| {
            let overlap = |bad: &Range<Instant>| {
                good.end.min(bad.end).saturating_duration_since(good.start.max(bad.start))
            };
            self.bad.iter().map(overlap).max().unwrap_or_default()
        })
    }

    fn in_deadlines(&self) -> f64 {
        self.in_all() / 1e3 / DEADLINE.as_secs_f64()
    }
}

/// Faults a second. The time ends when all standbys are back, so the first ones are no head start.
fn storm(bench: &Bench, standbys: usize) -> Fallible<Vec<f64>> {
    let (server, faults) =
        (Server::start(bench, 0, Policy::new().standbys(standbys))?, bench.size(IN_STORM, 2));
    let all = || (0..faults).try_for_each(|_| server.bad_request(Kind::IllegalAddress).map(drop));
    Ok(vec![faults as f64 / timed(|| all().and_then(|()| server.settle()))?])
}

/// Contexts a second that this many threads can make and close, with no fault. A storm needs one
/// for each fault.
fn rebuilds(bench: &Bench, threads: usize) -> Fallible<Vec<f64>> {
    let (count, open) =
        (bench.size(IN_STORM, threads), || Context::new(&bench.driver, Isolation::Private));
    // As in a storm, another context holds the GPU open.
    let _active = open()?;
    let share = || (0..count / threads).try_for_each(|_| open()?.close().map(drop));
    let seconds = timed(|| {
        std::thread::scope(|scope| -> Fallible<()> {
            let builders: Vec<_> = (0..threads).map(|_| scope.spawn(share)).collect();
            builders
                .into_iter()
                .try_for_each(|it| Ok(it.join().map_err(|_| "a builder panicked")??))
        })
    })?;
    Ok(vec![count as f64 / seconds])
}

/// What it costs a healthy server to keep its jobs' kernels apart.
fn rates(bench: &Bench) -> Fallible<Samples> {
    let (policy, count) = (Policy::new().standbys(1), bench.size(500, 5));
    let staggered = Server::start(bench, CLIENTS, policy.clone())?;
    let free = Server::start(bench, CLIENTS, policy.no_stagger())?;
    Samples::interleave(bench.rounds * 2, || staggered.rate(count), || free.rate(count))
}

fn awaited(bench: &Bench) -> Fallible<Samples> {
    let (Server(supervisor), batch) = (Server::start(bench, 0, Policy::new())?, bench.size(500, 5));
    let work =
        |_: &Context, lanes: &Vec<Lane>| lanes[0].rig.run(Task::Nothing).map_err(Failure::Failed);
    let microseconds = |job: &dyn Fn() -> Result<Vec<u32>, Failure>| {
        Ok(timed(|| (0..batch).try_for_each(|_| job().map(drop)))? * 1e6 / batch as f64)
    };
    Samples::interleave(
        bench.rounds * 10,
        || microseconds(&|| futures_lite::future::block_on(supervisor.spawn(&Job::new(""), work))),
        || microseconds(&|| supervisor.try_run(&Job::new(""), work)),
    )
}

pub fn rows(bench: &Bench) -> Fallible<Vec<Row>> {
    let upsets = |kind, standbys, reading| -> Fallible<Vec<Upset>> {
        let policy = Policy::new().standbys(standbys);
        let policy = if kind == Kind::Hang { policy.deadline(DEADLINE) } else { policy };
        let server = Server::start(bench, CLIENTS, policy)?;
        (0..bench.rounds).map(|_| server.upset(kind, reading)).collect()
    };
    let in_each_server = |kind| -> Fallible<[Vec<Upset>; 3]> {
        let pinned = |standbys| upsets(kind, standbys, Reading::Pinned);
        Ok([pinned(1)?, upsets(kind, 1, Reading::ToVec)?, pinned(0)?])
    };
    let [faults, faults_to_vec, cold_faults] = in_each_server(Kind::IllegalAddress)?;
    let [hangs, hangs_to_vec, cold_hangs] = in_each_server(Kind::Hang)?;
    let row = |name, unit, both: [&Vec<Upset>; 2], cost: fn(&Upset) -> f64| {
        let [ours, baseline] = both.map(|upsets| upsets.iter().map(cost).collect());
        Samples { ours, baseline }.row(name, unit, "no standby")
    };
    let fault_row = |name, ours| row(name, "ms", [ours, &cold_faults], Upset::beyond_report);
    let hang_row = |name, ours| row(name, "deadlines", [ours, &cold_hangs], Upset::in_deadlines);
    let rebuilds =
        Samples { ours: rebuilds(bench, STANDBYS_IN_STORM)?, baseline: rebuilds(bench, 1)? };
    let storms = Samples { ours: storm(bench, STANDBYS_IN_STORM)?, baseline: storm(bench, 1)? };
    Ok(vec![
        fault_row("server-fault", &faults).under(5.0),
        fault_row("server-fault-to-vec", &faults_to_vec).under(5.0),
        row("server-fault-in-all", "ms", [&faults, &cold_faults], Upset::in_all),
        hang_row("server-hang", &hangs).under(1.5),
        hang_row("server-hang-to-vec", &hangs_to_vec).under(1.5),
        rates(bench)?.row("server-rate", "requests/ms", "no_stagger"),
        readers::row(bench, "call-beside-reads-1k", 1 << 10)?,
        readers::row(bench, "call-beside-reads-32m", bench.size(32 << 20, 1 << 17))?,
        storms.row("fault-storm", "faults/s", "one standby").at_least(10.0),
        rebuilds.row("rebuilds", "contexts/s", "one at a time"),
        awaited(bench)?.row("awaited-job", "us", "a blocking job").excess_under(20.0),
    ])
}
