//! Queueing markers. One that cannot be queued is left out, which only leaves more suspects.

use crate::driver::api::tagged;
use crate::driver::types::{CU_MEMHOSTALLOC_PORTABLE, CUcontext, Pointer};
use crate::driver::{Outcome, contexts};
use crate::work::board::{self, Board};
use crate::work::effect::{Stream, Ticket};
use crate::work::tracker;
use crate::work::trail::Slot;
use relight::Code;
use relight_sys::restart::heap::NO_TAG;
use relight_sys::types::CU_MEMHOSTREGISTER_DEVICEMAP;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// Whether the driver cannot have streams write values, as before CUDA 11.7. A fill then does.
static NEEDS_FILL: AtomicBool = AtomicBool::new(false);

/// The board of a context that one of the program's calls is using.
pub fn board_of(context: CUcontext) -> Option<Arc<Board>> {
    /// A board that lost a race would stay registered.
    static MAKING: Mutex<()> = Mutex::new(());
    let known = || tracker::lock().ledger.boards.get(&context).cloned();
    known().or_else(|| {
        contexts::device_of(context)?;
        let _making = MAKING.lock().unwrap_or_else(PoisonError::into_inner);
        known().or_else(|| {
            let board = Arc::new(register(Board::new()?, context).ok()?);
            tracker::lock().ledger.boards.insert(context, board.clone());
            Some(board)
        })
    })
}

fn register(mut board: Board, context: CUcontext) -> Outcome<Board> {
    let (pages, flags) =
        (Pointer(board.host_address()), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    // SAFETY: the pages are never unmapped, and the context is in use by the program's call.
    unsafe {
        let register = || {
            cu!(cuMemHostRegister_v2(pages, board::BYTES, flags))?;
            cu!(cuMemHostGetDevicePointer_v2(&mut board.device_address, pages, 0))
        };
        tagged(NO_TAG, || contexts::within(context, || contexts::beside_captures(register)))?;
    }
    Ok(board)
}

/// The right to queue markers on a stream.
pub struct Turn<'a> {
    stream: Stream,
    context: CUcontext,
    address: usize,
    latest: &'a mut u32,
}

/// Runs `work` while no other thread can queue a marker on `stream`. It gets no turn if the stream
/// can have no markers.
///
/// # Safety
/// The stream must be that of the program's present call, and must not be capturing.
pub unsafe fn in_turn<T>(
    stream: Stream,
    current: CUcontext,
    work: impl FnOnce(Option<&mut Turn<'_>>) -> T,
) -> T {
    let (known, context) = {
        let ledger = &mut tracker::lock().ledger;
        let (trail, context) = ledger.trail(stream, current);
        (trail.slot.clone(), context)
    };
    let slot = known.or_else(|| {
        let new = Arc::new(Slot { word: board_of(context)?.take(1)?, turn: Mutex::new(0) });
        Some(tracker::lock().ledger.trail(stream, context).0.slot.get_or_insert(new).clone())
    });
    let Some(slot) = slot else { return work(None) };
    let latest = &mut *slot.turn.lock().unwrap_or_else(PoisonError::into_inner);
    work(Some(&mut Turn { stream, context, address: slot.word.device_address(0), latest }))
}

impl Turn<'_> {
    /// Queues a marker, which follows the stream's work up to `ticket`.
    pub fn mark(&mut self, ticket: Ticket) {
        let value = self.latest.wrapping_add(1);
        // SAFETY: whoever took the turn vouches for the stream, and so for its context.
        if unsafe { contexts::within(self.stream.binding(self.context), || self.write(value)) }
            .is_ok()
        {
            *self.latest = value;
            tracker::lock().ledger.trail(self.stream, self.context).0.add_marker(value, ticket);
        }
    }

    /// Queues a marker that shows whether the next work has begun, unless the latest one does.
    pub fn mark_start(&mut self) {
        let unmarked = tracker::lock().ledger.unmarked(self.stream);
        unmarked.inspect(|&ticket| self.mark(ticket));
    }

    fn write(&self, value: u32) -> Outcome {
        let (stream, address) = (self.stream.handle, self.address);
        // SAFETY: as above, and the word is registered in the stream's context.
        tagged(NO_TAG, || unsafe {
            if !NEEDS_FILL.load(Relaxed) {
                match cu!(cuStreamWriteValue32_v2(stream, address, value, 0)) {
                    Err(it) if it.code == Code::NOT_SUPPORTED => NEEDS_FILL.store(true, Relaxed),
                    outcome => return outcome,
                }
            }
            cu!(cuMemsetD32Async(address, value, 1, stream))
        })
    }
}
