//! Threads queue work, hand it on and wait, while another loses it. No interleaving may let a wait
//! succeed for work that did not run, or fail a thread more often than there were faults.

use super::effect::{ANYWHERE, Effect, Span, Stream};
use super::ledger::Author;
use super::notices::{Asker, Question, Threads};
use super::tracker::Tracker;
use crate::gate::protocol::model::Gate;
use relight::Code;
use shuttle::sync::{Mutex, mpsc};

const CONTEXT: usize = 9;
const EVENT: usize = 7;
const WORKER: usize = 1;
const WAITER: usize = 2;

/// A device with one stream, which runs its work when somebody waits.
#[derive(Default)]
struct Device {
    queued: Vec<usize>,
    done: Vec<usize>,
    is_cut: bool,
}

struct World {
    gate: Gate,
    device: Mutex<Device>,
    tracker: Mutex<Tracker>,
}

fn stream() -> Stream {
    Stream::made(5)
}

impl World {
    /// Makes a call as the handlers do. Returns whether it worked.
    fn call(&self, thread: usize, call: impl FnOnce() -> Option<bool>) -> bool {
        self.gate.inside(thread, || {
            call().unwrap_or_else(|| {
                self.tracker.lock().unwrap().notices.note_fault_seen(thread);
                false
            })
        })
    }

    /// Nothing, if the device has been cut off by the time the call returns.
    fn on_device(&self, call: impl FnOnce(&mut Device)) -> Option<()> {
        call(&mut *Some(self.device.lock().unwrap()).filter(|it| !it.is_cut)?);
        (!self.device.lock().unwrap().is_cut).then_some(())
    }

    fn launch(&self, thread: usize, job: usize) -> bool {
        self.call(thread, || {
            self.on_device(|device| device.queued.push(job))?;
            let effect = Effect { writes: ANYWHERE, launched: job, ..Effect::on(stream()) };
            let author = Author { thread, context: CONTEXT, markers_before: 0 };
            self.tracker.lock().unwrap().ledger.add(&effect, author, true);
            Some(true)
        })
    }

    /// This works after a fault too.
    fn record(&self, thread: usize) {
        self.call(thread, || {
            let Tracker { ledger, notices, .. } = &mut *self.tracker.lock().unwrap();
            let span = Span::Stream(stream(), ledger.mark(stream(), CONTEXT));
            ledger.record_event(EVENT, span, true, false);
            notices.record_event(ledger, Asker { thread, is_helper: false }, EVENT, span);
            Some(true)
        });
    }

    fn wait(&self, thread: usize, question: Question<'_>) -> bool {
        self.call(thread, || {
            let mut tracker = self.tracker.lock().unwrap();
            let asker = Asker { thread, is_helper: false };
            if let Some(loss) = tracker.notices.find(&tracker.ledger, asker, question) {
                tracker.notices.inform(thread, loss);
                return Some(false);
            }
            let span = Span::Stream(stream(), tracker.ledger.latest);
            drop(tracker);
            self.on_device(|device| device.done.append(&mut device.queued))?;
            self.tracker.lock().unwrap().ledger.finish(span);
            Some(true)
        })
    }

    fn has_run(&self, job: usize) -> bool {
        self.device.lock().unwrap().done.contains(&job)
    }

    fn recover(&self) {
        let restart = || {
            let (live, next_number) = ((0..3).collect(), 3);
            let Tracker { ledger, notices, .. } = &mut *self.tracker.lock().unwrap();
            notices.lose(
                ledger,
                Code::LAUNCH_TIMEOUT,
                &Threads { recovering: 0, live, next_number },
            );
            ledger.clear();
            notices.end_fault();
            let mut device = self.device.lock().unwrap();
            (device.queued, device.is_cut) = (Vec::new(), false);
        };
        self.gate.closed(|| self.device.lock().unwrap().is_cut = true, restart);
    }
}

fn check(question: fn() -> Question<'static>) {
    let model = move || {
        let world =
            &World { gate: Gate::new(3), device: Mutex::default(), tracker: Mutex::default() };
        let (hand_on, handed) = mpsc::channel();
        shuttle::thread::scope(|scope| {
            scope.spawn(move || {
                let is_queued = world.launch(WORKER, 1);
                world.record(WORKER);
                hand_on.send(is_queued).unwrap();
                if world.launch(WORKER, 2) && is_queued && world.wait(WORKER, question()) {
                    assert!(world.has_run(1), "its own lost work looked finished");
                }
            });
            scope.spawn(move || {
                if handed.recv().unwrap() && world.wait(WAITER, question()) {
                    assert!(world.has_run(1), "another thread's lost work looked finished");
                }
            });
            world.recover();
        });
        for thread in [WORKER, WAITER] {
            world.wait(thread, question());
            assert!(world.wait(thread, question()), "a thread was told twice");
        }
    };
    shuttle::check_random(model, 3_000);
    shuttle::check_pct(model, 3_000, 3);
}

#[test]
fn no_wait_for_a_stream_passes_over_lost_work() {
    check(|| Question::Stream(stream()));
}

#[test]
fn no_wait_for_a_context_passes_over_lost_work() {
    check(|| Question::Context(CONTEXT));
}

#[test]
fn no_wait_for_an_event_passes_over_lost_work() {
    check(|| Question::Event(EVENT));
}

#[test]
fn no_read_passes_over_lost_work() {
    check(|| Question::Memory(stream(), ANYWHERE));
}
