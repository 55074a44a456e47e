//! Random programs on several streams and threads, with stop flags. A thread may read a partial
//! result only after it has been told of a stop that could have caused it. The seed is fixed.

use crate::Lab;
use proptest::prelude::*;
use relight::Isolation::Private;
use relight::{Context, Deadline, Error, Overdue, Result};
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::Duration;
use support::common::*;
use support::timeline::{Squares, poll};

const LANES: usize = 3;
const THREADS: usize = 3;

/// The numbers are lanes, unless they are named.
#[derive(Clone, Copy, Debug)]
enum Move {
    Launch {
        lane: usize,
        count: usize,
    },
    /// Starts a kernel that would outlast the test. Only moves that do not wait follow it, until
    /// the next `Stop`.
    Start(usize),
    /// Misses a deadline on each lane that has such a kernel.
    Stop,
    Copy {
        to: usize,
        from: usize,
    },
    /// Drops the lane's buffer, whatever is using it.
    NewBuffer(usize),
    Wait(usize),
    Poll(usize),
    WaitForEvent(usize),
    PollEvent(usize),
    WaitForAll,
    Read {
        lane: usize,
        through: usize,
    },
}

fn moves() -> impl Strategy<Value = Vec<(usize, Move)>> {
    let lane = || 0..LANES;
    let looks = [Move::Wait, Move::Poll, Move::WaitForEvent, Move::PollEvent];
    let one = prop_oneof![
        2 => (lane(), 1..4usize).prop_map(|(lane, count)| Move::Launch { lane, count }),
        2 => lane().prop_map(Move::Start),
        3 => (lane(), lane()).prop_map(|(to, from)| Move::Copy { to, from }),
        1 => lane().prop_map(Move::NewBuffer),
        2 => (lane(), 0..looks.len()).prop_map(move |(lane, look)| looks[look](lane)),
        1 => prop::sample::select(vec![Move::Stop, Move::WaitForAll]),
        5 => (lane(), lane()).prop_map(|(lane, through)| Move::Read { lane, through }),
    ];
    prop::collection::vec((0..THREADS, one), 0..40)
}

/// What the model knows of a buffer.
#[derive(Clone, Default)]
struct Contents {
    count: usize,
    /// The lane whose kernel wrote them, and the stops there since.
    source: usize,
    stops: BTreeSet<usize>,
    /// A thread that had been told copied them here, and so answers for them.
    is_vouched_for: bool,
}

/// Each lane is a stream with a buffer. Stops are numbered.
struct World {
    context: Context,
    lanes: [Squares; LANES],
    // The model.
    contents: [Contents; LANES],
    /// The lanes with an endless kernel, the first to start first.
    endless: Vec<usize>,
    stops: usize,
    /// For each thread, how many stops there had been when it last got an error.
    heard: [usize; THREADS],
}

impl World {
    /// Returns the value, unless the thread was told of a stop instead.
    fn look<T>(&mut self, thread: usize, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Error::Timeout { work: Overdue::Stopped, .. }) => assert!(self.stops > 0),
            Err(other) => panic!("{other}"),
        }
        self.heard[thread] = self.stops;
        None
    }

    fn may_be_partial_for(&self, thread: usize, lane: usize) -> bool {
        let Contents { stops, is_vouched_for, .. } = &self.contents[lane];
        *is_vouched_for || stops.first().is_some_and(|&stop| stop < self.heard[thread])
    }

    fn launch(&mut self, lane: usize, count: usize) {
        self.lanes[lane].launch(count).unwrap();
        self.contents[lane] = Contents { count, source: lane, ..Contents::default() };
    }

    fn play(&mut self, thread: usize, next: Move) {
        let stream = |lane: usize| &self.lanes[lane].stream;
        let looked = match next {
            Move::Launch { lane, count } => return self.launch(lane, count),
            Move::Start(lane) if self.endless.contains(&lane) => return,
            Move::Start(lane) => {
                self.endless.push(lane);
                return self.launch(lane, Squares::MOST);
            }
            Move::Copy { to, from } if to == from => return,
            Move::Copy { to, from } => {
                let copied = stream(to).copy(&self.lanes[to].out, &self.lanes[from].out);
                if copied.is_ok() {
                    let is_vouched_for = self.may_be_partial_for(thread, from);
                    self.contents[to] = Contents { is_vouched_for, ..self.contents[from].clone() };
                }
                copied
            }
            Move::NewBuffer(lane) => {
                self.lanes[lane].out = self.context.alloc(Squares::MOST).unwrap();
                return self.launch(lane, 1);
            }
            Move::Stop => {
                let Some(&lane) = self.endless.first() else { return };
                let stopped = Deadline::after(Duration::ZERO).grace(LONG).scope(|| match lane {
                    _ if self.endless.len() > 1 => self.context.synchronize(),
                    _ => stream(lane).synchronize(),
                });
                let is_hit = |it: &&mut Contents| self.endless.len() > 1 || it.source == lane;
                self.contents
                    .iter_mut()
                    .filter(is_hit)
                    .for_each(|it| _ = it.stops.insert(self.stops));
                self.stops += 1;
                self.endless.clear();
                assert!(stopped.is_err());
                stopped
            }
            Move::Wait(lane) => stream(lane).synchronize(),
            Move::Poll(lane) => poll(|| stream(lane).is_idle()),
            Move::WaitForEvent(lane) => stream(lane).record_event().unwrap().synchronize(),
            Move::PollEvent(lane) => {
                let event = stream(lane).record_event().unwrap();
                poll(|| event.is_reached())
            }
            Move::WaitForAll => self.context.synchronize(),
            Move::Read { lane, through } => {
                let read = stream(through).to_vec(self.lanes[lane].out.slice(..5).unwrap());
                let Some(values) = self.look(thread, read) else { return };
                let count = self.contents[lane].count;
                let squares = (0..5).map(|at| if at < count { (at * at) as u64 } else { 0 });
                let is_whole = count < Squares::MOST && squares.eq(values);
                let has_heard = self.may_be_partial_for(thread, lane);
                return assert!(is_whole || has_heard, "thread {thread} was never told");
            }
        };
        self.look(thread, looked);
    }
}

/// Makes each move on its own thread, one after another.
fn play_all(world: World, program: Vec<(usize, Move)>) {
    let world = Mutex::new(world);
    std::thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|thread| {
            let ((orders, inbox), (report, done), world) = (channel(), channel(), &world);
            let play = move |next| world.lock().unwrap().play(thread, next);
            scope.spawn(move || inbox.into_iter().map(play).try_for_each(|()| report.send(())));
            move |next| (orders.send(next).unwrap(), done.recv().unwrap())
        });
        for (thread, next) in program.into_iter().chain([(0, Move::WaitForAll)]) {
            use Move::*;
            if !matches!(next, Launch { .. } | Start(_) | Copy { .. } | NewBuffer(_) | Stop) {
                threads[(thread + 1) % THREADS](Stop);
            }
            threads[thread](next);
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(580), ..Default::default() })]

    #[test]
    fn nobody_reads_stopped_work_without_being_told(program in moves()) {
        let lab = Lab::new();
        let context = lab.builder(Private).order_streams(true).build().unwrap();
        let lanes = [(); LANES].map(|()| Squares::new(&context).unwrap());
        let (contents, endless, stops, heard) = Default::default();
        let mut world = World { context, lanes, contents, endless, stops, heard };
        (0..LANES).for_each(|lane| world.launch(lane, 1));
        play_all(world, program);
    }
}
