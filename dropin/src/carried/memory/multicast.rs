//! This process's part in a multicast object, through which one store reaches several GPUs. The object
//! lives on through its descriptor, as memory does.

use super::store::{Physical, Store};
use crate::driver::Outcome;
use crate::driver::types::CUdevice;
use std::ops::Range;

pub enum Bound {
    /// Physical memory, from this offset.
    Memory(Physical, usize),
    Address(usize),
}

pub struct Binding {
    pub device: CUdevice,
    /// Whether the program's call named the device, as it must for memory on the host.
    pub names_device: bool,
    /// Its place in the object.
    pub range: Range<usize>,
    pub bound: Bound,
    pub flags: u64,
}

#[derive(Default)]
pub struct Team {
    pub devices: Vec<CUdevice>,
    pub bindings: Vec<Binding>,
}

impl Binding {
    /// # Safety
    /// The object must be alive, and the address mapped.
    unsafe fn make(&self, store: &Store, object: usize) -> Outcome {
        let Binding { device, names_device, ref range, flags, .. } = *self;
        let (at, bytes) = (range.start, range.len());
        // SAFETY: passed on to the caller, and the memory has just been imported.
        unsafe {
            match (&self.bound, names_device) {
                (&Bound::Address(start), false) => {
                    cu!(cuMulticastBindAddr(object, at, start, bytes, flags))
                }
                (&Bound::Address(start), true) => {
                    cu!(cuMulticastBindAddr_v2(object, device, at, start, bytes, flags))
                }
                (&Bound::Memory(ref physical, offset), _) => {
                    let memory = store.import(physical)?;
                    let bound = match names_device {
                        false => cu!(cuMulticastBindMem(object, at, memory, offset, bytes, flags)),
                        true => cu!(cuMulticastBindMem_v2(
                            object, device, at, memory, offset, bytes, flags
                        )),
                    };
                    bound.and(cu!(cuMemRelease(memory)))
                }
            }
        }
    }
}

impl Team {
    /// Forgets the bindings that `is_meant` picks.
    pub fn unbind(&mut self, store: &mut Store, is_meant: impl Fn(&Binding) -> bool) {
        for binding in self.bindings.extract_if(.., |it| is_meant(it)) {
            if let Bound::Memory(physical, _) = binding.bound {
                store.destroy(physical);
            }
        }
    }

    /// Nothing says whether devices and bindings outlive the driver that added them. So a device may
    /// be there already, and each binding is taken out before it is made.
    ///
    /// # Safety
    /// The object must have been imported, and all other memory mapped.
    pub unsafe fn restore(&self, store: &Store, object: usize) -> Outcome {
        // SAFETY: passed on to the caller.
        unsafe {
            self.devices.iter().for_each(|&device| _ = cu!(cuMulticastAddDevice(object, device)));
            self.bindings.iter().try_for_each(|it| {
                let _ = cu!(cuMulticastUnbind(object, it.device, it.range.start, it.range.len()));
                it.make(store, object)
            })
        }
    }
}
