//! Arrays, and the copies in three dimensions that reach them. An array is plain rows here.

use super::{Call, Out, Outcome};
use crate::address_space::PAGE;
use crate::handles::Id;
use crate::world::{Operation, Thing};
use relight_sys::Code;
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use std::ffi::c_uint;

impl Call<'_> {
    /// An array's address, and its extent with the width in bytes.
    pub(super) fn array(&mut self, array: Id) -> Outcome<(Id, [usize; 3])> {
        self.thing(array, |thing| match *thing {
            Thing::Array(address, extent) => Some((address, extent)),
            _ => None,
        })
    }

    /// Each channel has four bytes.
    pub unsafe fn cuArray3DCreate_v2(
        &mut self,
        array: *mut Id,
        description: *const CUDA_ARRAY3D_DESCRIPTOR,
    ) -> Outcome {
        let (context, it) = (self.context()?, unsafe { *description });
        let extent = [it.Width * 4 * it.NumChannels as usize, it.Height.max(1), it.Depth.max(1)];
        // As in the real driver, it takes pages that variables could have had.
        let bytes: usize = extent.iter().product();
        let pages = bytes.next_multiple_of(PAGE as usize);
        let address = self.allocate_at(bytes, Some(context), |call| call.borrow_pages(pages))?;
        unsafe { array.put(self.add(Some(context), Thing::Array(address, extent))) }
    }

    pub fn cuArrayDestroy(&mut self, array: Id) -> Outcome {
        self.idle_context()?;
        let (address, _) = self.array(array)?;
        self.release_region(address);
        self.remove(array, |_| true).map(drop)
    }

    pub(super) fn levels(&mut self, mipmap: Id) -> Outcome<Vec<Id>> {
        self.thing(mipmap, |it| if let Thing::Mipmap(all) = it { Some(all.clone()) } else { None })
    }

    pub unsafe fn cuMipmappedArrayCreate(
        &mut self,
        mipmap: *mut Id,
        description: *const CUDA_ARRAY3D_DESCRIPTOR,
        count: c_uint,
    ) -> Outcome {
        let (context, mut it, mut levels) =
            (self.context()?, unsafe { *description }, vec![0; count as usize]);
        for level in &mut levels {
            unsafe { self.cuArray3DCreate_v2(level, &it) }?;
            [it.Width, it.Height, it.Depth] =
                [it.Width, it.Height, it.Depth].map(|it| 1.max(it / 2));
        }
        unsafe { mipmap.put(self.add(Some(context), Thing::Mipmap(levels))) }
    }

    pub unsafe fn cuMipmappedArrayGetLevel(
        &mut self,
        array: *mut Id,
        mipmap: Id,
        level: c_uint,
    ) -> Outcome {
        unsafe { array.put(*self.levels(mipmap)?.get(level as usize).ok_or(Code::INVALID_VALUE)?) }
    }

    pub fn cuMipmappedArrayDestroy(&mut self, mipmap: Id) -> Outcome {
        self.levels(mipmap)?.into_iter().try_for_each(|level| self.cuArrayDestroy(level))?;
        self.remove(mipmap, |_| true).map(drop)
    }

    /// No kernel can use it: only its life is simulated.
    pub unsafe fn cuSurfObjectCreate(
        &mut self,
        surface: *mut Id,
        resource: *const CUDA_RESOURCE_DESC,
    ) -> Outcome {
        self.array(unsafe { *resource }.res[0] as Id)?;
        unsafe { surface.put(1) }
    }

    pub fn cuSurfObjectDestroy(&mut self, _: Id) -> Outcome {
        self.context().map(drop)
    }

    /// The first row's address and the pitch in each of `depth` layers. Host memory must be registered.
    fn layers(&mut self, side: Side3D, depth: usize) -> Outcome<Vec<(Id, usize)>> {
        let (base, [pitch, height, _]) = match side.memoryType {
            CU_MEMORYTYPE_ARRAY => self.array(side.array as Id)?,
            CU_MEMORYTYPE_HOST => (side.host as Id, [side.pitch, side.height, 0]),
            _ => (side.device as Id, [side.pitch, side.height, 0]),
        };
        let [x, y, z, _] = side.position;
        Ok((z..z + depth).map(|z| (base + ((z * height + y) * pitch + x) as Id, pitch)).collect())
    }

    pub unsafe fn cuMemcpy3DAsync_v2(
        &mut self,
        copy: *const CUDA_MEMCPY3D,
        stream: CUstream,
    ) -> Outcome {
        let CUDA_MEMCPY3D { src, dst, .. } = unsafe { *copy };
        self.check_reach(dst.device as Id, src.device as Id)?;
        unsafe { self.cuMemcpy3DPeerAsync(copy, stream) }
    }

    pub unsafe fn cuMemcpy3DPeerAsync(
        &mut self,
        copy: *const CUDA_MEMCPY3D,
        stream: CUstream,
    ) -> Outcome {
        let CUDA_MEMCPY3D { src, dst, extent: [width, height, depth] } = unsafe { *copy };
        for (to, from) in self.layers(dst, depth)?.into_iter().zip(self.layers(src, depth)?) {
            self.enqueue(stream, Operation::CopyRows { to, from, width, height })?;
        }
        Ok(())
    }

    pub unsafe fn cuMemcpyBatchAsync_v2(
        &mut self,
        to: *const Id,
        from: *const Id,
        bytes: *const usize,
        count: usize,
        _: usize,
        _: usize,
        _: usize,
        stream: CUstream,
    ) -> Outcome {
        (0..count).try_for_each(|at| unsafe {
            self.cuMemcpyDtoDAsync_v2(*to.add(at), *from.add(at), *bytes.add(at), stream)
        })
    }
}
