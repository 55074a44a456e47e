//! One value, handed from a thread to a future.
//!
//! A one-shot channel from another crate would do, but every build of the core would then depend on
//! it for the sake of these few lines.

use relight_sys::lock;
use std::sync::{Arc, Mutex};
use std::task::Waker;

/// Clones share it.
pub(crate) struct Promise<T>(Arc<Mutex<(Option<T>, Option<Waker>)>>);

impl<T> Clone for Promise<T> {
    fn clone(&self) -> Self {
        Promise(self.0.clone())
    }
}

impl<T> Promise<T> {
    pub fn new() -> Self {
        Promise(Arc::new(Mutex::new((None, None))))
    }

    pub fn fulfil(&self, value: T) {
        let (_, waker) = std::mem::replace(&mut *lock(&self.0), (Some(value), None));
        waker.into_iter().for_each(Waker::wake);
    }

    /// Takes the value if it has come. Otherwise `waker`, if there is one, is woken when it does.
    pub fn take(&self, waker: Option<&Waker>) -> Option<T> {
        // A waker is the runtime's code, so it is cloned and dropped outside the lock.
        let mut waker = waker.cloned();
        let mut slot = lock(&self.0);
        std::mem::swap(&mut slot.1, &mut waker);
        let value = slot.0.take();
        drop(slot);
        value
    }
}
