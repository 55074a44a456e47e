//! What the timeline promises, as checks that run both on the simulator and on a GPU.

use crate::common::*;
use relight::{Context, Deadline, DeviceBuffer, Error, Function, OnTimeout, Overdue, Result};
use relight::{Stream, kernels};
use std::time::Duration;

/// A stream, with a kernel that polls its flag and stores one square each millisecond.
pub struct Squares {
    pub stream: Stream,
    kernel: Function,
    pub out: DeviceBuffer<u64>,
    markers: DeviceBuffer<u32>,
}

impl Squares {
    pub const MOST: usize = 4000;

    pub fn new(context: &Context) -> Result<Squares> {
        Ok(Squares {
            stream: context.create_stream()?,
            kernel: context.load_module(kernels::COOPERATE)?.function("cooperate_squares")?,
            out: context.alloc(Squares::MOST)?,
            markers: context.alloc(Squares::MOST)?,
        })
    }

    pub fn launch(&self, count: usize) -> Result<()> {
        self.stream.fill(&self.out, 0)?;
        let (flag, mut launch) = (self.stream.stop_flag()?, self.stream.launch(&self.kernel));
        launch.arg(&flag).arg(&self.out).arg(&self.markers).arg(count as u32).arg(1_000_000u64);
        // SAFETY: both buffers have room for every chunk.
        unsafe { launch.run() }
    }

    /// How many squares are right.
    pub fn count(&self) -> Result<usize> {
        let values = self.stream.to_vec(&self.out)?;
        Ok((0..).zip(values).take_while(|&(at, value)| value == at * at).count())
    }

    /// Misses a deadline on another thread, which raises the flag.
    pub fn stop_from_elsewhere(&self) {
        let stop = || self.stream.synchronize_by(&soon().grace(LONG));
        let stopped = on_another_thread(stop);
        assert_eq!(overdue(stopped), Overdue::Stopped);
    }
}

/// Polls until the answer is yes or an error.
pub fn poll(mut look: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut last = Ok(false);
    eventually("the work ends", || {
        last = look();
        !matches!(last, Ok(false))
    });
    last.map(drop)
}

pub fn whoever_sees_stopped_work_finish_is_told(context: &Context) {
    let (squares, other) = (Squares::new(context).unwrap(), context.create_stream().unwrap());
    let Squares { stream, out, .. } = &squares;
    let spare = context.alloc(Squares::MOST).unwrap();
    let ways = "wait poll event event-poll read other-read other-copy other-wait slice context";
    for way in ways.split(' ') {
        let mut host = context.alloc_host(Squares::MOST).unwrap();
        squares.launch(Squares::MOST).and(stream.copy_to_host(&mut host, out)).unwrap();
        let event = stream.record_event().unwrap();
        squares.stop_from_elsewhere();
        let seen = match way {
            "wait" => stream.synchronize(),
            "poll" => poll(|| stream.is_idle()),
            "event" => event.synchronize(),
            "event-poll" => poll(|| event.is_reached()),
            "read" => stream.to_vec(out).map(drop),
            "other-read" => other.to_vec(out).map(drop),
            "other-copy" => other.copy(&spare, out),
            "other-wait" => other.wait_event(&event).and_then(|()| other.synchronize()),
            "slice" => host.as_slice().map(drop),
            _ => context.synchronize(),
        };
        assert!(
            matches!(seen, Err(Error::Timeout { work: Overdue::Stopped, .. })),
            "{way}: {seen:?}"
        );
        // Having heard of it, this thread may read what there is.
        let partial = squares.count().or_else(|_| squares.count()).unwrap();
        assert!(partial < Squares::MOST, "{way}");
        squares.launch(5).unwrap();
        assert_eq!(squares.count().unwrap(), 5, "{way}");
    }
}

/// The context must be one that cannot be killed.
pub fn a_kernel_that_outlasts_its_flag_does_not_leave_it_up(context: &Context) {
    let (squares, kit) = (Squares::new(context).unwrap(), Kit::new(context).unwrap());
    let stream = &squares.stream;
    for polls_first in [true, false] {
        let (_flag, mut deaf) = (stream.stop_flag().unwrap(), stream.launch(&kit.hang));
        // SAFETY: the kernel writes one word of the buffer.
        unsafe { deaf.arg(&kit.cell).arg(1_000_000_000u64).run() }.unwrap();
        assert_eq!(overdue(stream.synchronize_by(&soon())), Overdue::StillRunning);
        if polls_first {
            assert_eq!(overdue(poll(|| stream.is_idle())), Overdue::Stopped);
        }
        squares.launch(20).unwrap();
        if !polls_first {
            assert_eq!(overdue(stream.synchronize()), Overdue::Stopped);
        }
        assert_eq!(squares.count().unwrap(), 20);
    }
}

/// `keep_busy` starts a kernel that outlasts the check.
pub fn a_busy_stream_holds_up_no_allocation(context: &Context, keep_busy: impl Fn(&Kit)) {
    let (kit, stream) = (Kit::new(context).unwrap(), context.create_stream().unwrap());
    let pool = context.create_pool(u64::MAX).unwrap();
    let round = |bytes: usize| -> Result<()> {
        let (pooled, plain) = (stream.alloc_from(&pool, bytes)?, context.alloc(bytes)?);
        stream.fill(pooled.slice(..1)?, 1u8)?;
        stream.fill(plain.slice(..1)?, 1u8)?;
        stream.synchronize()
    };
    // The driver may load its own kernel for a fill, which waits for running ones.
    round(100 << 20).unwrap();
    keep_busy(&kit);
    let sizes = std::iter::repeat_n(16, 5000).chain([100 << 20; 4]);
    patient().on_timeout(OnTimeout::Leave).scope(|| sizes.into_iter().try_for_each(round)).unwrap();
    assert_eq!(
        overdue(kit.stream.synchronize_by(&Deadline::after(Duration::ZERO))),
        Overdue::Killed
    );
}

pub fn finished_streams_are_given_back(context: &Context, count: u64) {
    let kit = Kit::new(context).unwrap();
    for value in 0..count {
        let stream = context.create_stream().unwrap();
        // SAFETY: the kernel writes the buffer's first value.
        unsafe { stream.launch(&kit.put).arg(&kit.cell).arg(value).run() }.unwrap();
        // Nobody ever waits for the others.
        if value % 2 == 0 {
            stream.to_vec(&kit.cell).unwrap();
        }
    }
    let objects = context.inventory().objects;
    assert!(objects["stream"] < 100, "{objects:?}");
}

pub fn a_private_context_refuses_memory_of_the_shared_copy(private: &Context, shared: &Context) {
    let (own, foreign) = (private.alloc::<u64>(1).unwrap(), shared.alloc::<u8>(64 << 20).unwrap());
    // SAFETY: both buffers outlive what is borrowed.
    unsafe {
        assert_invalid(
            private.borrow_memory::<u8>(foreign.address() + (32 << 20), 1),
            "private copy",
        );
        assert_eq!(
            private.borrow_memory::<u64>(own.address(), 1).unwrap().address(),
            own.address()
        );
    }
    assert_works(private);
}

/// The context must order its streams.
pub fn ordered_streams_see_each_others_writes(context: &Context) {
    let (kit, other) = (Kit::new(context).unwrap(), context.create_stream().unwrap());
    let (value, copy) = (other.upload(&[0u64]).unwrap(), other.upload(&[0u64]).unwrap());
    let delay = || kit.spin(Duration::from_millis(50));
    // A read after a write, and then a write after a read.
    delay().and(kit.stream.fill(&value, 7)).unwrap();
    assert_eq!(other.to_vec(&value).unwrap(), [7]);
    delay().and(kit.stream.copy(&copy, &value)).and(other.write(&value, &[8])).unwrap();
    assert_eq!([&copy, &value].map(|it| other.to_vec(it).unwrap()[0]), [7, 8]);
}
