//! Tables whose keys are addresses and counters. They lie on the driver's hot paths and need no
//! keyed hash, so they use the compiler's, which costs one multiplication for each word.

pub use rustc_hash::{FxHashMap as WordMap, FxHashSet as WordSet};
