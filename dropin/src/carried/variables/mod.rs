//! Module variables, which come back at their addresses and with their values.
//!
//! The driver allocates them as it loads a module, and has no function that lists them. But it says
//! of any address whether an allocation is there, so they are found by asking after each load.
//!
//! - `layout` is where they are.
//! - `copies` keeps their values in kept memory.
//! - `groups` follows loads and unloads.
//! - `blocks` and `holes` make a restarted driver choose the same addresses.
//! - `restore` brings them back.

#[allow(unsafe_code)]
mod blocks;
#[allow(unsafe_code)]
pub mod copies;
#[allow(unsafe_code)]
pub mod groups;
#[allow(unsafe_code)]
mod holes;
mod layout;
#[allow(unsafe_code)]
mod restore;

use super::kind::{Carried, Keep};
use super::record::Loss;
use super::replay::Replay;
use crate::driver::Outcome;
use crate::driver::types::CUcontext;
use groups::Copied;
use relight::Inventory;

pub struct ModuleVariables;

impl Carried for ModuleVariables {
    fn step(&self) -> Option<&'static str> {
        Some("variables")
    }

    fn not_carried(&self) -> Vec<Loss> {
        let variables = groups::lock();
        let uncopied = variables.groups.iter().filter(|group| group.copied == Copied::Failed);
        let uncopied =
            uncopied.map(|_| "a module's variables, for whose copy there was no kept memory");
        let unseen =
            variables.is_blind.then_some("variables, which this driver does not let anybody find");
        uncopied.chain(unseen).map(|what| Loss { what, call: groups::LOADER }).collect()
    }

    fn keep(&self, keep: &mut Keep) {
        let variables = groups::lock();
        let placed = variables.groups.iter().filter(|group| !group.makers.is_empty());
        keep.addresses.extend(placed.flat_map(|it| &it.found.blocks).map(|it| it.range.clone()));
    }

    fn note_restart(&self) {
        let mut variables = groups::lock();
        variables.layout = layout::Layout::default();
        copies::PUBLISHED.write().clear();
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        restore::all(&mut groups::lock(), replay)
    }

    fn accept_losses(&self) {
        groups::lock().is_blind = false;
    }

    fn forget_context(&self, context: CUcontext) {
        groups::lock().forget_context(context);
    }

    fn count(&self, _: &mut Inventory) {}
}
