//! Random programs against a model of what the safe API must do. The seed is fixed.

use crate::Lab;
use proptest::prelude::*;
use proptest::sample::Index;
use relight::Isolation::{Private, Shared};
use relight::sim::Profile;
use relight::{Access, Action, Context, DeviceBuffer, DurableBuffer, Error, Pool, Result, Tracked};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use support::common::*;

#[derive(Clone, Debug)]
enum Move {
    Upload(u64),
    FromPool(u64),
    AttachDurable,
    Put(Index, u64),
    Fill(Index, u64),
    Replay(Index, u64),
    Copy(Index, Index),
    Read(Index),
    ReadPinned(Index),
    Forget(Index),
    Track,
    NewStream,
    Probe,
    Fault,
    Kill,
    Recover,
    Renew,
    Close,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let (at, value) = (any::<Index>, any::<u64>);
    let plain = [
        Move::AttachDurable,
        Move::Track,
        Move::NewStream,
        Move::Probe,
        Move::Recover,
        Move::Recover,
    ];
    let one = prop_oneof![
        3 => value().prop_map(Move::Upload),
        1 => value().prop_map(Move::FromPool),
        2 => (at(), value()).prop_map(|(at, value)| Move::Put(at, value)),
        1 => (at(), value()).prop_map(|(at, value)| Move::Fill(at, value)),
        1 => (at(), value()).prop_map(|(at, value)| Move::Replay(at, value)),
        2 => (at(), at()).prop_map(|(to, from)| Move::Copy(to, from)),
        3 => at().prop_map(Move::Read),
        1 => at().prop_map(Move::ReadPinned),
        2 => at().prop_map(Move::Forget),
        5 => prop::sample::select(plain.to_vec()),
        1 => prop::sample::select(vec![Move::Fault, Move::Kill, Move::Renew, Move::Close]),
    ];
    prop::collection::vec(one, 0..80)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Fine,
    Lost,
    Stale,
}

struct Cell {
    buffer: DeviceBuffer<u64>,
    life: u32,
    /// `None` for an attachment of the durable buffer.
    value: Option<u64>,
}

struct World {
    context: Context,
    kit: Kit,
    pool: Pool,
    durable: DurableBuffer<u64>,
    cells: Vec<Cell>,
    tracked: Vec<Tracked>,
    ended: Arc<AtomicUsize>,
    // The model.
    life: u32,
    state: Answer,
    durable_value: u64,
}

/// Counts when a clean-up has been run or dropped.
struct Witness(Arc<AtomicUsize>);

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl World {
    /// Checks `result` against the model, for an operation on these cells.
    #[track_caller]
    fn check<T>(&self, cells: &[usize], result: Result<T>) -> Option<T> {
        let is_stale = cells.iter().any(|&at| self.cells[at].life != self.life);
        let found = match &result {
            Ok(_) => Answer::Fine,
            Err(Error::Lost(_)) => Answer::Lost,
            Err(Error::Stale { .. }) => Answer::Stale,
            Err(other) => panic!("{other}"),
        };
        assert_eq!(found, if is_stale { Answer::Stale } else { self.state });
        result.ok()
    }

    fn value(&mut self, at: usize) -> &mut u64 {
        self.cells[at].value.as_mut().unwrap_or(&mut self.durable_value)
    }

    fn add(&mut self, made: Result<DeviceBuffer<u64>>, value: Option<u64>) {
        let cell = self.check(&[], made).map(|buffer| Cell { buffer, life: self.life, value });
        self.cells.extend(cell);
    }

    fn store(
        &mut self,
        at: Index,
        value: u64,
        write: impl FnOnce(&World, &DeviceBuffer<u64>) -> Result<()>,
    ) {
        let at = at.index(self.cells.len());
        if self.check(&[at], write(self, &self.cells[at].buffer)).is_some() {
            *self.value(at) = value;
        }
    }

    fn load(
        &mut self,
        at: Index,
        read: impl FnOnce(&World, &DeviceBuffer<u64>) -> Result<Vec<u64>>,
    ) {
        let at = at.index(self.cells.len());
        if let Some(values) = self.check(&[at], read(self, &self.cells[at].buffer)) {
            assert_eq!(values, [*self.value(at)]);
        }
    }

    fn begin_life(&mut self) {
        (self.life, self.state) = (self.life + 1, Answer::Fine);
        (self.kit, self.pool) =
            (Kit::new(&self.context).unwrap(), self.context.create_pool(0).unwrap());
    }

    fn play(&mut self, next: Move) {
        let (context, stream, count) = (&self.context, &self.kit.stream, self.cells.len());
        match next {
            Move::Upload(value) => self.add(stream.upload(&[value]), Some(value)),
            Move::FromPool(value) => {
                let made = stream
                    .alloc_from(&self.pool, 1)
                    .and_then(|it| stream.fill(&it, value).map(|()| it));
                self.add(made, Some(value));
            }
            Move::AttachDurable => {
                self.add(self.durable.attach_anywhere(context, Access::ReadWrite), None)
            }
            Move::Track => {
                let witness = Witness(self.ended.clone());
                let tracked = self.check(
                    &[],
                    context.track(move |_| {
                        drop(witness);
                        Ok(())
                    }),
                );
                if tracked.is_none() {
                    self.ended.fetch_sub(1, SeqCst);
                }
                self.tracked.extend(tracked);
            }
            Move::NewStream => {
                let next = context
                    .create_stream()
                    .and_then(|next| next.wait_event(&stream.record_event()?).map(|()| next));
                if let Some(next) = self.check(&[], next) {
                    self.kit.stream = next;
                }
            }
            Move::Probe => {
                assert_eq!(context.probe().action == Action::Continue, self.state == Answer::Fine)
            }
            Move::Kill if self.state == Answer::Fine && context.isolation() == Private => {
                self.kit.spin(LONG).unwrap();
                assert!(
                    stream
                        .synchronize_by(&relight::Deadline::after(std::time::Duration::ZERO))
                        .unwrap_err()
                        .is_sticky()
                );
                self.state = Answer::Lost;
            }
            Move::Fault | Move::Kill => {
                self.state = if self.state == Answer::Fine { Answer::Lost } else { self.state };
                self.check(&[], self.kit.fault());
            }
            Move::Recover if self.state == Answer::Fine => {
                assert!(context.recover().unwrap().teardown.is_none())
            }
            Move::Recover | Move::Renew => {
                context.renew().unwrap();
                self.begin_life();
            }
            Move::Close => {
                assert!(context.close().unwrap().finished);
                self.state = Answer::Stale;
            }
            _ if count == 0 => {}
            Move::Put(at, value) => self.store(at, value, |World { kit, .. }, buffer| {
                // SAFETY: the kernel stores one word in the buffer.
                unsafe { kit.stream.launch(&kit.put).arg(buffer).arg(value).run() }
            }),
            Move::Fill(at, value) => {
                self.store(at, value, |world, buffer| world.kit.stream.fill(buffer, value))
            }
            Move::Replay(at, value) => self.store(at, value, |world, buffer| {
                world.kit.stream.fill(buffer, 0)?;
                let mut graph = world.context.capture(|recording| recording.fill(buffer, value))?;
                // SAFETY: the buffer is still held.
                unsafe { world.kit.stream.replay(&mut graph) }
            }),
            Move::Copy(to, from) => {
                let (to, from) = (to.index(count), from.index(count));
                if to != from
                    && self
                        .check(
                            &[to, from],
                            stream.copy(&self.cells[to].buffer, &self.cells[from].buffer),
                        )
                        .is_some()
                {
                    *self.value(to) = *self.value(from);
                }
            }
            Move::Read(at) => self.load(at, |world, buffer| world.kit.stream.to_vec(buffer)),
            Move::ReadPinned(at) => self.load(at, |world, buffer| {
                world.kit.stream.to_vec(buffer.slice(..0)?)?;
                let mut host = world.context.alloc_host(1)?;
                world.kit.stream.copy_to_host(&mut host, buffer)?;
                host.as_slice().map(<[_]>::to_vec)
            }),
            Move::Forget(at) => drop(self.cells.swap_remove(at.index(count))),
        }
        assert_eq!(self.context.is_healthy(), self.state == Answer::Fine);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(580), ..Default::default() })]

    #[test]
    fn the_safe_api_does_what_the_model_says(program in moves(), is_private: bool) {
        let lab = Lab::with(if is_private { Profile::Driver580 } else { Profile::OldDriver });
        let (context, kit) = lab.open(if is_private { Private } else { Shared });
        let (pool, durable) = (context.create_pool(0).unwrap(), DurableBuffer::new(&context, 1).unwrap());
        let (cells, tracked, ended) = Default::default();
        let mut world = World { context, kit, pool, durable, cells, tracked, ended, life: 0, state: Answer::Fine, durable_value: 0 };
        program.into_iter().for_each(|next| world.play(next));
        prop_assert!(world.context.close().unwrap().finished);
        prop_assert_eq!(world.ended.load(SeqCst), world.tracked.len());
        prop_assert_eq!((lab.sim.device_bytes(), lab.sim.private_copies()), (0, 0));
    }
}
