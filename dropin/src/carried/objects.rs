//! Contexts, streams, events, pools and settings: whatever one recorded call makes again. This kind
//! also answers for the record as a whole.

use super::kind::{Carried, Keep};
use super::record::{self, Fate, Key, Loss, Making};
use super::replay::{Replay, Stage};
use crate::driver::types::CUcontext;
use crate::driver::{Outcome, contexts};
use relight::Inventory;

pub struct Objects;

impl Carried for Objects {
    fn step(&self) -> Option<&'static str> {
        Some("contexts")
    }

    fn not_carried(&self) -> Vec<Loss> {
        let loss = |entry: &record::Entry| match entry.making {
            Making::NotCarried(loss, Fate::Alive | Fate::Lost) => Some(loss),
            _ => None,
        };
        record::lock().entries.values().filter_map(loss).collect()
    }

    fn keep(&self, Keep { heap, .. }: &mut Keep) {
        let record = record::lock();
        heap.tags.extend(record.init);
        heap.handles.extend(record.primaries.values().map(|primary| primary.handle));
        for entry in record.entries.values() {
            heap.tags.extend(entry.recipe().map(|_| entry.tag));
            heap.handles.extend(&entry.handles);
        }
    }

    fn note_restart(&self) {
        let mut record = record::lock();
        record.restarts += 1;
        record.advance_losses(Fate::Lost);
        for primary in record.primaries.values_mut() {
            primary.held = contexts::device_of(primary.handle).is_some().into();
        }
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        replay.stage(Stage::Contexts)
    }

    fn accept_losses(&self) {
        let mut record = record::lock();
        record.advance_losses(Fate::Accepted);
        let is_lost = |it: &_| record.get(Key::Handle(*it)).is_none_or(record::Entry::is_lost);
        contexts::all_green().into_iter().filter(is_lost).for_each(contexts::remove);
    }

    fn forget_context(&self, context: CUcontext) {
        record::lock().strike_key(Key::Handle(context));
        contexts::remove(context);
    }

    fn count(&self, inventory: &mut Inventory) {
        let record = record::lock();
        let carried = record.entries.values().filter(|entry| entry.recipe().is_some());
        for name in carried.filter_map(|entry| entry.kind.name()) {
            *inventory.objects.entry(name.into()).or_default() += 1;
        }
    }
}
