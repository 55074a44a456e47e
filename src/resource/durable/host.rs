//! Host memory that a descriptor holds.

use super::store::{Backing, Store};
use crate::context::Pinned;
use crate::resource::debug_as;
use crate::resource::sizes::host_bytes_for;
use crate::{Context, DeviceBuffer, Error, Result};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, PoisonError, RwLock};

/// Host memory that kernels write directly, and that can be read at any time: while they run,
/// and after a fault or a kill. Clones share it.
///
/// Since a kernel may be writing, it lends no slices, and a value read meanwhile may be torn.
#[derive(Clone)]
pub struct DurableHost<T> {
    pub(crate) store: Arc<Store>,
    /// The lock orders this process's own reads and writes.
    view: Arc<RwLock<MmapRaw>>,
    len: usize,
    values: PhantomData<T>,
}

debug_as!(DurableHost<T>, len);

fn sealed_file(bytes: usize) -> io::Result<File> {
    crate::stdio::fill_closed_streams();
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("relight-durable", flags)?);
    relight_sys::resize(&file, bytes)?;
    // No worker can then shrink the file under a mapping.
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

fn view_of(store: &Store) -> Result<MmapRaw> {
    let view = MmapOptions::new().len(store.bytes).map_raw(&store.descriptor);
    view.map_err(Error::system("map durable host memory"))
}

impl<T: Pod> DurableHost<T> {
    /// Allocates `len` zeroed values. It needs no context.
    ///
    /// # Errors
    /// If the size is zero or too large, or the system refuses.
    pub fn new(len: usize) -> Result<Self> {
        let bytes = host_bytes_for::<T>(len)?;
        let file = sealed_file(bytes).map_err(Error::system("make a file with memfd_create"))?;
        DurableHost::of(Store::new(file.into(), bytes, Backing::Host, true))
    }

    pub(crate) fn of(store: Arc<Store>) -> Result<Self> {
        if align_of::<T>() > 4096 {
            return Error::invalid("durable memory is aligned to 4,096 bytes; use a plainer type");
        }
        let view = Arc::new(RwLock::new(view_of(&store)?));
        Ok(DurableHost { len: store.bytes / size_of::<T>(), store, view, values: PhantomData })
    }

    /// How many values it holds. It is never empty.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Registers it with `context`, and returns the kernels' side of it. The device address
    /// differs from one attachment to the next.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuMemHostRegister")]
    #[track_caller]
    pub fn attach(&self, context: &Context) -> Result<DeviceBuffer<T>> {
        let generation = context.current()?;
        // A view of its own, since a driver registers each address once and a poisoned one
        // never lets go.
        let pinned = Pinned::register(
            &generation,
            view_of(&self.store)?,
            self.store.attachment(Some(&generation.domain)),
        )?;
        Ok(DeviceBuffer::new(pinned.handle, pinned.address, self.len))
    }

    /// The value at `index`, as it is now.
    pub fn get(&self, index: usize) -> Option<T> {
        let mut value = [T::zeroed()];
        self.read(index, &mut value).ok().map(|()| value[0])
    }

    /// All the values, as they are now.
    pub fn to_vec(&self) -> Vec<T> {
        let mut values = vec![T::zeroed(); self.len];
        let _ = self.read(0, &mut values);
        values
    }

    /// Copies values out, starting at `index`.
    ///
    /// # Errors
    /// If they would reach past the end.
    pub fn read(&self, index: usize, values: &mut [T]) -> Result<()> {
        self.check(index, values.len())?;
        let view = self.view.read().unwrap_or_else(PoisonError::into_inner);
        for (at, value) in (index..).zip(values) {
            // SAFETY: it is within the view and aligned, and any bytes are a valid `T`.
            *value = unsafe { view.as_ptr().cast::<T>().add(at).read_volatile() };
        }
        // What is read next, such as the chunk behind a commit marker, is no older than this.
        fence(SeqCst);
        Ok(())
    }

    /// Copies values in, starting at `index`.
    ///
    /// # Errors
    /// If they would reach past the end.
    pub fn write(&self, index: usize, values: &[T]) -> Result<()> {
        self.check(index, values.len())?;
        let view = self.view.write().unwrap_or_else(PoisonError::into_inner);
        for (at, value) in (index..).zip(values) {
            // SAFETY: it is within the view and aligned, and the lock keeps other threads out.
            unsafe { view.as_mut_ptr().cast::<T>().add(at).write_volatile(*value) };
        }
        fence(SeqCst);
        Ok(())
    }

    /// Whether a context that had it attached has faulted or been killed. It may then hold
    /// partial results, or a wild store.
    pub fn is_suspect(&self) -> bool {
        self.store.is_suspect()
    }

    /// Declares the contents good again.
    pub fn clear_suspect(&self) {
        self.store.set_suspect(false);
    }

    fn check(&self, index: usize, count: usize) -> Result<()> {
        if index.checked_add(count).is_none_or(|end| end > self.len) {
            let len = self.len;
            return Error::invalid(format!(
                "{count} values at {index} pass the end, {len}; use fewer"
            ));
        }
        Ok(())
    }
}
