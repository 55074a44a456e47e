//! Random programs, run with and without recoveries at random points. Each read must give the plain
//! run's value or an error. `RELIGHT_SEEDS` says how many programs to try.

use relight::dropin::Options;
use std::time::Duration;
use support::common::eventually;
use support::cuda::*;

const LANES: usize = 3;
const STEPS: usize = 60;
const RECOVERIES: usize = 5;

/// Places are numbered within a lane. The last is a module's variable.
const PLACES: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Step {
    Fill(usize, usize),
    Upload(usize, usize),
    Copy(usize, usize),
    Scale(usize, usize),
    Count,
    Graph,
    Spin,
    /// Goes on in a new stream, which waits for the old one. That is destroyed.
    NewStream,
    /// The thread of this number waits in this way, and reads this place.
    Read(usize, Wait, usize),
}

#[derive(Clone, Copy, Debug)]
enum Wait {
    Stream,
    Context,
    Event,
    PollStream,
    PollEvent,
    CopyInOrder,
}

/// One thread's chain of work. Each step follows the one before.
#[derive(Clone, Copy)]
struct Lane {
    stream: usize,
    event: usize,
    places: [usize; PLACES],
    scale: usize,
    count: usize,
    graph: usize,
    kit: Kit,
}

fn check(code: u32) -> Result<(), u32> {
    assert!([0, 700, 702].contains(&code), "{code}");
    if code == 0 { Ok(()) } else { Err(code) }
}

impl Lane {
    fn new(stream: usize) -> Lane {
        let (kit, capturing, mut graph) = (Kit::new(), made!(cuStreamCreate(1)), 0usize);
        let mut places = [(); PLACES].map(|()| made!(cuMemAlloc_v2(4)));
        places[PLACES - 1] = made!(cuModuleGetGlobal_v2(&mut 0usize, kit.module, c"work_counter"));
        let [scale, count] =
            [c"work_scale", c"work_count"].map(|it| made!(cuModuleGetFunction(kit.module, it)));
        cu!(cuStreamBeginCapture_v2(capturing, 0));
        launch(count, capturing, &[]);
        launch(scale, capturing, &[places[0], places[PLACES - 1], 5, 1]);
        cu!(cuStreamEndCapture(capturing, &mut graph));
        let (graph, event) =
            (made!(cuGraphInstantiateWithFlags(graph, 0)), made!(cuEventCreate(0)));
        Lane { stream, event, places, scale, count, graph, kit }
    }

    /// The owner's part of a step. Returns the lane's stream.
    fn queue(self, step: Step) -> Result<usize, u32> {
        let Lane { stream, places, .. } = self;
        check(match step {
            Step::Fill(to, value) => code!(cuMemsetD32Async(places[to], value, 1, stream)),
            Step::Upload(to, value) => code!(cuMemcpyHtoDAsync_v2(places[to], &value, 4, stream)),
            Step::Copy(to, from) => {
                code!(cuMemcpyDtoDAsync_v2(places[to], places[from], 4, stream))
            }
            Step::Scale(to, from) => {
                try_launch(self.scale, stream, &[places[to], places[from], 3, 1])
            }
            Step::Count => try_launch(self.count, stream, &[]),
            Step::Graph => code!(cuGraphLaunch(self.graph, stream)),
            Step::Spin => {
                self.kit.spin(stream, Duration::from_millis(2));
                0
            }
            Step::NewStream if stream == 0 => 0,
            Step::NewStream => {
                let next = made!(cuStreamCreate(1));
                cu!(cuEventRecord(self.event, stream));
                check(code!(cuStreamWaitEvent(next, self.event, 0)))?;
                cu!(cuStreamDestroy_v2(stream));
                return Ok(next);
            }
            Step::Read(_, Wait::Event | Wait::PollEvent, _) => {
                code!(cuEventRecord(self.event, stream))
            }
            Step::Read(..) => 0,
        })?;
        Ok(stream)
    }

    fn read(self, wait: Wait, place: usize) -> Result<u32, u32> {
        let (mut value, last) = (0u32, std::cell::Cell::new(0));
        let poll = |query: &dyn Fn() -> u32| {
            eventually("the work ends", || {
                last.set(query());
                last.get() != 600
            });
            last.get()
        };
        check(match wait {
            Wait::Stream => code!(cuStreamSynchronize(self.stream)),
            Wait::Context => code!(cuCtxSynchronize()),
            Wait::Event => code!(cuEventSynchronize(self.event)),
            Wait::PollStream => poll(&|| code!(cuStreamQuery(self.stream))),
            Wait::PollEvent => poll(&|| code!(cuEventQuery(self.event))),
            Wait::CopyInOrder => 0,
        })?;
        check(code!(cuMemcpyDtoHAsync_v2(&mut value, self.places[place], 4, self.stream)))?;
        Ok(value)
    }
}

fn random_program(random: &mut Random) -> Vec<(usize, Step)> {
    use Wait::*;
    let step = |_| {
        let (to, value) = (random.below(PLACES), random.below(1000));
        let from = (to + 1 + random.below(PLACES - 1)) % PLACES;
        let wait = random.pick(&[Stream, Context, Event, PollStream, PollEvent, CopyInOrder]);
        let read = Step::Read(random.below(LANES), wait, to);
        let writes = [
            Step::Fill(to, value),
            Step::Upload(to, value),
            Step::Copy(to, from),
            Step::Scale(to, from),
        ];
        let others = [Step::Count, Step::Graph, Step::Spin, Step::NewStream, read, read, read];
        (random.below(LANES), random.pick(&[&writes[..], &others].concat()))
    };
    (0..STEPS).map(step).collect()
}

struct Machine {
    threads: [Worker; LANES],
    lanes: [Lane; LANES],
}

impl Machine {
    fn step(&mut self, (at, step): (usize, Step)) -> Result<Option<u32>, u32> {
        let lane = self.lanes[at];
        self.lanes[at].stream = self.threads[at].run(move || lane.queue(step))?;
        let Step::Read(reader, wait, place) = step else { return Ok(None) };
        self.threads[reader].run(move || lane.read(wait, place)).map(Some)
    }

    /// Starts from zeros, and returns what each step has read.
    fn run_plainly(&mut self, program: &[(usize, Step)]) -> Vec<Option<u32>> {
        // Each thread may have a loss to hear of.
        self.threads.iter().for_each(|thread| _ = thread.run(|| check(code!(cuCtxSynchronize()))));
        let zeros = (0..LANES * PLACES).map(|at| (at / PLACES, Step::Fill(at % PLACES, 0)));
        zeros.for_each(|step| _ = self.step(step).unwrap());
        // A thread that has only just asked about the lost work of another is told once too.
        let mut step = |&step: &_| self.step(step).or_else(|_| self.step(step)).unwrap();
        program.iter().map(&mut step).collect()
    }

    fn disturb(&self, random: &mut Random, own: Kit, stream: usize) {
        match random.below(6) {
            0 => {
                launch(own.put, stream, &[8, 1]);
                assert_eq!(code!(cuStreamSynchronize(stream)), 700);
            }
            1 => {}
            _ => drop_in().kill().unwrap(),
        }
        recover_with(Options::default().force());
    }
}

pub fn each_read_gives_the_plain_runs_value_or_an_error() {
    let (context, own, stream) = (primary(), Kit::new(), made!(cuStreamCreate(1)));
    let usual = if recover_with(Options::default().force()).simulated { 30 } else { 8 };
    let seeds = std::env::var("RELIGHT_SEEDS").map_or(usual, |count| count.parse().unwrap());
    let lanes = [0, made!(cuStreamCreate(1)), made!(cuStreamCreate(1))].map(Lane::new);
    let mut machine = Machine { threads: [(); LANES].map(|()| Worker::new(context)), lanes };
    let (mut right, mut errors) = (0, 0);
    for seed in 0..seeds {
        let random = &mut Random(seed);
        let program = random_program(random);
        let expected = machine.run_plainly(&program);
        let points = [(); RECOVERIES].map(|()| random.below(STEPS));
        machine.run_plainly(&[]);
        for (at, &step) in program.iter().enumerate() {
            if points.contains(&at) {
                machine.disturb(random, own, stream);
            }
            match machine.step(step) {
                Ok(value) => {
                    assert_eq!(
                        value, expected[at],
                        "seed {seed}, step {at}, recoveries at {points:?}"
                    );
                    right += value.iter().count();
                }
                // The program has been told, and does its work again.
                Err(_) => {
                    errors += 1;
                    assert_eq!(
                        machine.run_plainly(&program[..=at]),
                        expected[..=at],
                        "seed {seed}"
                    );
                }
            }
        }
    }
    assert!(right > errors && errors > 0, "{right} values and {errors} errors");
    print!("[{seeds} programs: {right} right values, {errors} errors] ");
}
