//! Naming the kernels that may not have run.

use crate::carried::graphs::known;
use crate::carried::record;
use crate::locks::{Lock, Rank};
use crate::work::tracker;
use relight::Suspect;
use relight::dropin::internal;
use relight_sys::hash::WordSet;
use std::collections::HashSet;

/// Those that have been named since the fault.
static NAMED: Lock<Vec<Suspect>> = Lock::new(Rank::Suspects);

pub fn demangle(name: &str) -> String {
    // A plain name such as `f` is also the mangled name of a type.
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle().ok()).unwrap_or_else(|| name.into())
}

/// Keeps the last of each, in order.
fn distinct<T, K: Eq + std::hash::Hash>(items: &mut Vec<T>, key: impl Fn(&T) -> K) {
    let mut seen = HashSet::new();
    items.reverse();
    items.retain(|item| seen.insert(key(item)));
    items.reverse();
}

/// Names the suspects, the latest last. This must also be done before a module or a context goes
/// after a fault, while the record has the names.
pub fn name() -> Vec<Suspect> {
    let mut launches = tracker::lock().ledger.launches();
    distinct(&mut launches, |launch| launch.1);
    let mut named = NAMED.lock();
    let mut all = named.clone();
    for (stream, launched) in launches {
        let in_graph =
            known::lock().executables.get_mut(&launched).map(|it| it.summary().kernels.clone());
        let mut seen = WordSet::default();
        for kernel in in_graph.unwrap_or(vec![launched]).into_iter().filter(|&it| seen.insert(it)) {
            let name =
                record::lock().get(record::Key::Handle(kernel)).and_then(|it| it.name.clone());
            let name = name.map(|name| demangle(&name));
            // One that has lost its name since it was named is not another suspect.
            let name = name.or_else(|| named.is_empty().then(|| "a kernel of unknown name".into()));
            all.extend(name.map(|name| internal::suspect(name, stream.to_string())));
        }
    }
    distinct(&mut all, |suspect| suspect.kernel.clone());
    named.clone_from(&all);
    all
}

pub fn clear() {
    NAMED.lock().clear();
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_change() {
        let names = ["_Z3putPii", "f", "_Z9short"].map(super::demangle);
        assert_eq!(names, ["put(int*, int)", "f", "_Z9short"]);
    }
}
