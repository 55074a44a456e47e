//! Loading the modules that have variables again, in their old order, and restoring the values.

use super::copies::Mode;
use super::groups::{Copied, Group, LOADER, Variables};
use super::holes::Arranger;
use crate::carried::record::Loss;
use crate::carried::replay::{Replay, Stage};
use crate::carried::tools;
use crate::driver::{Outcome, contexts};

pub fn all(variables: &mut Variables, replay: &Replay) -> Outcome {
    // The drop-in's own module comes first, so that it takes none of the addresses.
    for context in variables.copies.iter().map(|it| it.block.context).filter(|_| replay.is_right())
    {
        // SAFETY: the context has been made again.
        unsafe {
            contexts::within(context, || {
                tools::variables_kernel(context).and(tools::stream(context))
            })
        }?;
    }
    let mut arranger = Arranger::new(&mut variables.layout);
    let mut loaded = Vec::new();
    for group in &variables.groups {
        if !group.makers.is_empty() && replay.is_right() {
            arranger.arrange(&group.found)?;
        }
        group.makers.iter().try_for_each(|&id| replay.entry(id))?;
        loaded.push(arranger.layout.search()?);
    }
    arranger.finish()?;
    replay.stage(Stage::Variables)?;
    if !replay.is_right() {
        return Ok(());
    }

    let (mut groups, mut has_lost) = (Vec::new(), false);
    for (group, found) in variables.groups.iter().zip(loaded) {
        let is_back = (&found.places, &found.order) == (&group.found.places, &group.found.order);
        if is_back && group.copied != Copied::Failed {
            let mut group = group.clone();
            for start in stale_reads(variables, &group)? {
                has_lost = true;
                let what =
                    "a pointer to a device function, which the program has read from a variable";
                replay.note(|findings| findings.lost.push(Loss { what, call: LOADER }));
                group.read.remove(&start);
            }
            groups.push(group);
            continue;
        }
        if is_missed(variables, group)? {
            has_lost = true;
            let what = "a module's variables, which did not come back at their addresses";
            replay.note(|findings| {
                findings.lost.push(Loss { what, call: LOADER });
                findings.variables_reset.extend(group.looked_up.iter().cloned());
            });
        }
        let (makers, is_exact) = (group.makers.clone(), !group.makers.is_empty());
        groups.extend((!found.places.is_empty()).then(|| Group {
            found,
            makers,
            is_exact,
            ..Group::default()
        }));
    }
    if has_lost && !replay.may_lose {
        return Ok(());
    }
    for copy in &variables.copies {
        let copied = groups.iter().filter(|group| group.copied == Copied::Yes);
        copy.run_now(Mode::Restore, copied.flat_map(|group| group.parts_in(copy)))?;
    }
    variables.groups = groups;
    variables.begin_copies();
    Ok(())
}

/// Whether the program could tell that `group` has been made afresh, somewhere else. Where its
/// makers are only a guess, that is taken to need a write or a look-up.
fn is_missed(variables: &Variables, group: &Group) -> Outcome<bool> {
    let mut is_missed = group.is_exact || !group.looked_up.is_empty();
    for copy in variables.copies.iter().filter(|_| group.copied == Copied::Yes) {
        for part in group.parts_in(copy) {
            is_missed = is_missed || copy.has_changed(&part)?;
        }
    }
    Ok(is_missed)
}

/// The starts of the variables from which the program has read an address of code that has moved.
fn stale_reads(variables: &Variables, group: &Group) -> Outcome<Vec<usize>> {
    let mut stale = Vec::new();
    for copy in variables.copies.iter().filter(|_| group.copied == Copied::Yes) {
        for place in &group.found.places {
            let is_read = group.read.contains(&place.start);
            if is_read
                && copy.block.range.contains(&place.start)
                && copy.has_other_initial_value(place)?
            {
                stale.push(place.start);
            }
        }
    }
    Ok(stale)
}
