//! A stream as the timeline knows it: its handle, its progress, and what it needs to stay alive.

use super::busy::Listed;
use super::capture::{Capture, Pass};
use super::progress::{Progress, Span};
use super::suspects::Recent;
use crate::Result;
use crate::domain::{Raw, Site, is_ready};
use once_cell::sync::OnceCell;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamKind {
    Owned,
    /// The host's, which may be capturing.
    Borrowed,
    /// It records a graph, and runs nothing.
    Capturing,
}

/// Keeps a stream alive until it is dropped, and makes events in the stream's context.
pub(crate) trait StreamOwner: Send + Sync {
    fn new_marker(&self, flags: u32, site: Site) -> Result<Marker>;
}

/// An event, which lives as long as its owner.
pub(crate) struct Marker {
    pub raw: Raw<CUevent_st>,
    pub _owner: Box<dyn Send + Sync>,
}

/// The word that a stream's kernels poll, which lives as long as its owner.
pub(crate) struct Flag {
    pub address: u64,
    pub _owner: Box<dyn Send + Sync>,
}

pub(crate) struct Queue {
    pub raw: Raw<CUstream_st>,
    pub kind: StreamKind,
    /// The capture that it records for. It is set as soon as a stream of that kind is made.
    pub capture: OnceCell<Arc<Capture<Queue>>>,
    pub(super) progress: Arc<Progress>,
    pub(super) recent: Recent,
    /// The position from which the next pacing marker is counted, and each marker that is kept with
    /// its own.
    pub(super) paced: AtomicU64,
    pub(super) markers: Mutex<VecDeque<(Marker, u64)>>,
    pub(super) flag: OnceCell<Flag>,
    pub(super) owner: Box<dyn StreamOwner>,
    is_listed: AtomicBool,
}

impl Queue {
    pub(super) fn new(
        raw: CUstream,
        kind: StreamKind,
        owner: Box<dyn StreamOwner>,
        progress: Arc<Progress>,
    ) -> Queue {
        let (capture, recent, paced, markers, flag, is_listed) = Default::default();
        Queue {
            raw: Raw(raw),
            kind,
            capture,
            progress,
            recent,
            paced,
            markers,
            flag,
            owner,
            is_listed,
        }
    }

    /// Keeps the stream's capture open, if it has one. It fails if that has ended.
    pub fn capture_pass(&self) -> Result<Option<Pass>> {
        self.capture.get().map(|capture| capture.pass()).transpose()
    }

    /// The position of its latest operation.
    pub fn position(&self) -> u64 {
        self.progress.queued()
    }

    /// All that has been queued so far.
    pub fn span(&self) -> Span {
        self.progress.span_to(self.progress.queued())
    }

    /// Whether `span` is work of this stream.
    pub fn runs(&self, span: &Span) -> bool {
        Arc::ptr_eq(&self.progress, &span.progress)
    }

    /// The device address of the stop flag. If there is none yet, `make` gives it, with a function
    /// that sets it from the host.
    pub fn flag_address(
        &self,
        make: impl FnOnce() -> Result<(Flag, Box<dyn Fn(bool) + Send>)>,
    ) -> Result<u64> {
        let install = || {
            make().map(|(flag, set_flag)| {
                self.progress.give_flag(set_flag);
                flag
            })
        };
        Ok(self.flag.get_or_try_init(install)?.address)
    }

    /// Asks the driver whether the stream is idle.
    ///
    /// # Safety
    /// The stream must be alive, as it is inside the gate.
    #[inline]
    pub unsafe fn query(&self, api: &Api) -> Result<bool, CallError> {
        // SAFETY: passed on to the caller.
        unsafe {
            // A query would spoil the host's capture, so that counts as work in progress.
            Ok(!self.is_captured_by_host(api)? && is_ready(api.cuStreamQuery(self.raw.0))?)
        }
    }

    /// # Safety
    /// As for `query`.
    #[inline]
    pub unsafe fn is_captured_by_host(&self, api: &Api) -> Result<bool, CallError> {
        let mut status = 0;
        if self.kind == StreamKind::Borrowed {
            // SAFETY: passed on to the caller.
            unsafe { api.cuStreamIsCapturing(self.raw.0, &mut status) }?;
        }
        Ok(status != 0)
    }
}

impl Listed for Queue {
    #[inline]
    fn is_idle(&self) -> bool {
        self.progress.is_idle()
    }

    #[inline(always)]
    fn is_listed(&self) -> &AtomicBool {
        &self.is_listed
    }
}
