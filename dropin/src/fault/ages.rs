//! Telling from samples how long something has lasted, so that calls need read no clock.

use relight_sys::hash::WordMap;
use std::time::{Duration, Instant};

/// Remembers since when each of some values has stayed the same.
pub struct Ages<K>(WordMap<K, (u64, Instant)>);

impl<K> Default for Ages<K> {
    fn default() -> Self {
        Ages(WordMap::default())
    }
}

impl<K: Copy + Eq + std::hash::Hash> Ages<K> {
    /// Takes the present values, and returns the keys of those that are older than `age`.
    pub fn older_than(&mut self, age: Duration, values: impl Iterator<Item = (K, u64)>) -> Vec<K> {
        let now = Instant::now();
        let dated = |(key, value)| {
            let known = self.0.get(&key).filter(|known| known.0 == value);
            (key, known.copied().unwrap_or((value, now)))
        };
        self.0 = values.map(dated).collect();
        self.0.iter().filter(|(_, known)| now - known.1 >= age).map(|(&key, _)| key).collect()
    }

    /// The value that `key` had at the latest sample, which must have included it.
    pub fn latest(&self, key: K) -> u64 {
        self.0[&key].0
    }
}
