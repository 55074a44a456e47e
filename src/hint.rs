//! Hints for the compiler.

/// Has the branch that calls this laid out apart, so that the usual path takes few cache lines.
#[cold]
#[inline(always)]
pub(crate) fn rarely() {}
