//! Device code that comes with relight. The simulator has a twin of every kernel here.

/// PTX with one kernel for each way to lose a context: `fault_illegal_address`,
/// `fault_misaligned`, `fault_trap`, `fault_assert`, `fault_hang` and more. Each takes the address
/// of 16 valid bytes and a 64-bit number, which is zero, or for `fault_hang` its nanoseconds.
pub const FAULTS: &str = include_str!("../ptx/faults.ptx");

/// PTX with small, well-behaved kernels, each described in its text.
pub const WORK: &str = include_str!("../ptx/work.ptx");

/// PTX functions that poll a [`StopFlag`](crate::StopFlag) and set commit markers, and a kernel
/// that uses both.
pub const COOPERATE: &str = include_str!("../ptx/cooperate.ptx");

/// The same two functions as a CUDA C++ header, `relight.cuh`.
pub const HEADER: &str = include_str!("../ptx/relight.cuh");
