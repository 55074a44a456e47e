//! The drop-in's own stream and kernel in each context. Each is made when it is first needed, and
//! again after a restart.

use super::kind::{Carried, Keep};
use super::record::Loss;
use super::replay::Replay;
use crate::driver::Outcome;
use crate::driver::api::tagged;
use crate::driver::types::{CUcontext, CUfunction, CUstream};
use crate::locks::{Lock, Rank};
use relight::Inventory;
use relight::dropin::internal;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::NO_TAG;
use relight_sys::types::CU_STREAM_NON_BLOCKING;
use std::ffi::CString;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Tool {
    Stream,
    VariablesKernel,
}

static TOOLS: Lock<WordMap<(CUcontext, Tool), usize>> = Lock::new(Rank::Tools);

fn get(context: CUcontext, tool: Tool, make: impl FnOnce(&mut usize) -> Outcome) -> Outcome<usize> {
    let mut tools = TOOLS.lock();
    if let Some(&known) = tools.get(&(context, tool)) {
        return Ok(known);
    }
    let mut made = 0;
    tagged(NO_TAG, || make(&mut made))?;
    tools.insert((context, tool), made);
    Ok(made)
}

/// A stream that waits for none of the program's. The context must be current.
pub fn stream(context: CUcontext) -> Outcome<CUstream> {
    // SAFETY: the pointer is to a live word.
    get(context, Tool::Stream, |made| unsafe { cu!(cuStreamCreate(made, CU_STREAM_NON_BLOCKING)) })
}

/// The kernel of `ptx/variables.ptx`. The context must be current.
pub fn variables_kernel(context: CUcontext) -> Outcome<CUfunction> {
    get(context, Tool::VariablesKernel, |made| {
        let (ptx, mut module) = (CString::new(internal::VARIABLES).unwrap_or_default(), 0usize);
        // SAFETY: the pointers are to live values.
        unsafe {
            cu!(cuModuleLoadData(&mut module, ptx.as_c_str()))?;
            cu!(cuModuleGetFunction(made, module, c"relight_variables"))
        }
    })
}

pub struct OwnTools;

impl Carried for OwnTools {
    fn step(&self) -> Option<&'static str> {
        None
    }

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {
        TOOLS.lock().clear();
    }

    fn bring_back(&self, _: &Replay) -> Outcome {
        Ok(())
    }

    fn accept_losses(&self) {}

    fn forget_context(&self, context: CUcontext) {
        TOOLS.lock().retain(|tool, _| tool.0 != context);
    }

    fn count(&self, _: &mut Inventory) {}
}
