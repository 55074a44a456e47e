//! Who makes a launch, and from where.

use super::{native, python};
use crate::gate::threads::{self, Local};
use crate::locks::{Lock, Rank};
use crate::work::frameworks;
use relight::dropin::{Frame, Launcher};
use relight_sys::hash::WordMap;
use rustix::time::{ClockId, clock_gettime};
use std::sync::Arc;
use std::time::Duration;

pub use native::demangle;

/// What is taken at each launch. Putting it into words waits for a fault.
#[derive(Clone)]
pub struct Origin {
    thread: u64,
    task: u64,
    nanoseconds: u64,
    python: Vec<Arc<Frame>>,
    native: Option<native::Calls>,
    is_helper: bool,
}

/// The threads whose latest launch began a backward pass, with that launch. PyTorch makes the first
/// gradient on the caller's thread, and then waits while its autograd thread launches the rest.
static IN_BACKWARD: Lock<WordMap<usize, Origin>> = Lock::new(Rank::Leaf);

fn this_thread() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as u64 }
}

/// Notes that this thread is in no backward pass.
pub fn leave_backward() {
    IN_BACKWARD.lock().retain(|_, caller| caller.thread != this_thread());
}

fn now() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Origin {
    pub fn has_stack_of(&self, other: &Origin) -> bool {
        (&self.python, &self.native) == (&other.python, &other.native)
    }

    pub fn age(&self) -> Duration {
        Duration::from_nanos(now() - self.nanoseconds)
    }

    pub fn here(local: &Local, launched: usize) -> Origin {
        let python = python::stack();
        let mut origin = Origin {
            thread: this_thread(),
            task: python::task(),
            nanoseconds: now(),
            native: python.is_empty().then(|| native::stack(launched)),
            python,
            is_helper: frameworks::is_helper(&local.shared),
        };
        if local.shared.name.starts_with(frameworks::AUTOGRAD) {
            origin.lay_on_caller();
        } else if origin.python.last().is_some_and(|it| makes_first_gradient(it)) {
            let (mut caller, live) = (origin.clone(), threads::all());
            caller.python.pop();
            let mut callers = IN_BACKWARD.lock();
            callers.retain(|&number, _| live.iter().any(|thread| thread.number == number));
            callers.insert(local.shared.number, caller);
        } else {
            leave_backward();
        }
        origin
    }

    /// Gives the launch to the thread that called `backward`, if only one can have.
    fn lay_on_caller(&mut self) {
        let callers = IN_BACKWARD.lock();
        (self.thread, self.task) = (0, 0);
        if let Some(caller) = callers.values().next().filter(|_| callers.len() == 1) {
            (self.thread, self.task) = (caller.thread, caller.task);
            self.python.splice(..0, caller.python.iter().cloned());
        }
    }

    pub fn describe(&self) -> Launcher {
        let mut launcher = Launcher::default();
        (launcher.thread, launcher.task) = (self.thread, self.task);
        launcher.nanoseconds = self.nanoseconds;
        launcher.python = self.python.iter().map(|frame| Frame::clone(frame)).collect();
        launcher.host =
            self.native.as_ref().map(|it| native::frames(it, !self.is_helper)).unwrap_or_default();
        launcher.autograd_node = launcher.host.iter().rev().find_map(autograd_node);
        launcher
    }
}

fn makes_first_gradient(frame: &Frame) -> bool {
    frame.function == "_make_grads" && frame.file.ends_with("torch/autograd/__init__.py")
}

/// Each node is a class of its own name, with a method `apply`.
fn autograd_node(frame: &Frame) -> Option<String> {
    let (class, _) = frame.function.strip_prefix("torch::autograd::")?.split_once("::apply(")?;
    Some(class.trim_start_matches("generated::").into())
}
