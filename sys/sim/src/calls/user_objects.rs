//! User objects. A destructor runs within the call that drops the last reference.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::world::Thing;
use relight_sys::Code;
use relight_sys::drop_in_types::CU_GRAPH_USER_OBJECT_MOVE;

impl Call<'_> {
    fn count_references(&mut self, object: Id, change: i32) -> Outcome {
        let count = self.thing(object, |thing| match thing {
            Thing::UserObject { references, .. } => Some(references),
            _ => None,
        })?;
        *count = count.checked_add_signed(change).ok_or(Code::INVALID_VALUE)?;
        if *count == 0
            && let Thing::UserObject { data, destructor, .. } = self.remove(object, |_| true)?
        {
            unsafe { std::mem::transmute::<usize, extern "C" fn(usize)>(destructor)(data) };
        }
        Ok(())
    }

    /// Gives `holder` the references of `source` for its own, which with zero are none.
    pub(super) fn copy_references(&mut self, holder: Id, source: Id) -> Outcome {
        let new = self.copy.held_objects.get(&source).cloned();
        new.iter().flatten().try_for_each(|&object| self.count_references(object, 1))?;
        let old = self.copy.held_objects.remove(&holder);
        self.copy.held_objects.extend(new.map(|new| (holder, new)));
        old.into_iter().flatten().try_for_each(|object| self.count_references(object, -1))
    }

    pub unsafe fn cuUserObjectCreate(
        &mut self,
        object: *mut Id,
        data: usize,
        destructor: usize,
        references: u32,
        _: u32,
    ) -> Outcome {
        self.any_context()?;
        unsafe { object.put(self.add(None, Thing::UserObject { data, destructor, references })) }
    }

    pub fn cuUserObjectRetain(&mut self, object: Id, count: u32) -> Outcome {
        self.count_references(object, count as i32)
    }

    pub fn cuUserObjectRelease(&mut self, object: Id, count: u32) -> Outcome {
        self.count_references(object, (count as i32).wrapping_neg())
    }

    pub fn cuGraphRetainUserObject(
        &mut self,
        graph: Id,
        object: Id,
        count: u32,
        flags: u32,
    ) -> Outcome {
        self.graph(graph)?;
        let added = if flags & CU_GRAPH_USER_OBJECT_MOVE == 0 { count } else { 0 };
        self.count_references(object, added as i32)?;
        self.copy.held_objects.entry(graph).or_default().extend((0..count).map(|_| object));
        Ok(())
    }
}
