//! The future of a job.

use super::{EAGER, Promise};
use crate::{Cancel, Error, Failure, fork};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

/// A job that is running on one of its supervisor's threads, or waiting for one.
///
/// Dropping this cancels the job. One that has not begun never does, and one that has finds its
/// waits [cancelled](Error::Cancelled). Kernels that it has launched run on, until its deadline.
/// A worker process that it keeps from the next job is replaced.
#[must_use = "dropping this cancels the job"]
pub struct Spawned<T, E> {
    /// The outer error is for a job whose own code did not get to return.
    outcome: Promise<Result<Result<T, E>, Failure>>,
    cancel: Cancel,
    start: Instant,
}

impl<T, E> Spawned<T, E> {
    pub(crate) fn new(outcome: Promise<Result<Result<T, E>, Failure>>, cancel: &Cancel) -> Self {
        Spawned { outcome, cancel: cancel.clone(), start: Instant::now() }
    }
}

impl<T, E: From<Failure>> Future for Spawned<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<T, E>> {
        if fork::is_child() {
            return Poll::Ready(Err(Failure::Failed(Error::Forked).into()));
        }
        let is_eager = self.start.elapsed() < EAGER;
        match self.outcome.take((!is_eager).then(|| task.waker())) {
            Some(outcome) => return Poll::Ready(outcome.unwrap_or_else(|it| Err(it.into()))),
            None if is_eager => task.waker().wake_by_ref(),
            None => {}
        }
        Poll::Pending
    }
}

impl<T, E> Drop for Spawned<T, E> {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

crate::resource::debug_as!(Spawned<T, E>);
