//! What a kernel's host twin sees.

use crate::memory::{Memory, READ, WRITE};
use bytemuck::Pod;
use relight_sys::Code;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Whether a twin has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// The kernel has ended.
    Done,
    /// The kernel runs on, and the twin will be called again.
    Running,
}

type Run = dyn Fn(&mut Kernel<'_>) -> Result<Progress, Code> + Send + Sync;

pub(crate) struct Twin {
    pub parameters: Vec<usize>,
    pub run: Box<Run>,
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub twin: Arc<Twin>,
    pub function: u64,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub arguments: Vec<Vec<u8>>,
    pub globals: Vec<(String, u64)>,
    pub started: Option<Instant>,
}

/// One launch, and the device's memory. Each access is checked as the hardware would check it:
/// outside an allocation, or writing a read-only one, it is fault 700, and misaligned, 716.
pub struct Kernel<'a> {
    pub(crate) launch: &'a Launch,
    pub(crate) memory: &'a mut Memory,
    pub(crate) multiprocessors: u32,
    pub(crate) stores_garbage: bool,
}

impl Kernel<'_> {
    /// The argument at `index`.
    ///
    /// # Errors
    /// If there is none of that size.
    pub fn arg<T: Pod>(&self, index: usize) -> Result<T, Code> {
        let bytes = self.launch.arguments.get(index).ok_or(Code::LAUNCH_FAILED)?;
        bytemuck::try_pod_read_unaligned(bytes).map_err(|_| Code::LAUNCH_FAILED)
    }

    /// The number of blocks in each dimension.
    pub fn grid(&self) -> [u32; 3] {
        self.launch.grid
    }

    /// The number of threads of a block in each dimension.
    pub fn block(&self) -> [u32; 3] {
        self.launch.block
    }

    /// How long the kernel has been running.
    pub fn elapsed(&self) -> Duration {
        self.launch.started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// The address of one of its module's globals.
    ///
    /// # Errors
    /// If the module has none of that name.
    pub fn global(&self, name: &str) -> Result<u64, Code> {
        let found = self.launch.globals.iter().find(|(known, _)| known == name);
        found.map(|(_, address)| *address).ok_or(Code::ILLEGAL_ADDRESS)
    }

    /// Loads one value.
    ///
    /// # Errors
    /// The fault that the access causes.
    pub fn load<T: Pod>(&mut self, address: u64) -> Result<T, Code> {
        // SAFETY: the place is checked, and any bytes are a valid `T`.
        Ok(unsafe { self.place::<T>(address, 1, READ)?.read_unaligned() })
    }

    /// Stores one value.
    ///
    /// # Errors
    /// The fault that the access causes.
    pub fn store<T: Pod>(&mut self, address: u64, value: T) -> Result<(), Code> {
        self.write(address, &[value])
    }

    /// Loads `count` values.
    ///
    /// # Errors
    /// The fault that the access causes.
    pub fn read<T: Pod>(&mut self, address: u64, count: usize) -> Result<Vec<T>, Code> {
        let from = self.place::<T>(address, count, READ)?.cast::<u8>();
        let mut values = vec![T::zeroed(); count];
        // SAFETY: both sides have this many bytes.
        unsafe { from.copy_to(values.as_mut_ptr().cast(), size_of_val(&*values)) };
        Ok(values)
    }

    /// Stores values.
    ///
    /// # Errors
    /// The fault that the access causes.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> Result<(), Code> {
        let to = self.place::<T>(address, values.len(), WRITE)?.cast::<u8>();
        // SAFETY: both sides have this many bytes, which is at least one if any is spoilt.
        unsafe {
            to.copy_from(values.as_ptr().cast(), size_of_val(values));
            if self.stores_garbage && size_of_val(values) > 0 {
                *to ^= 0x5A;
            }
        }
        Ok(())
    }

    fn place<T>(&mut self, address: u64, count: usize, access: u32) -> Result<*mut T, Code> {
        let place = self.memory.locate(address, count.saturating_mul(size_of::<T>()), access)?;
        if !address.is_multiple_of(align_of::<T>() as u64) {
            return Err(Code::MISALIGNED_ADDRESS);
        }
        Ok(place.cast())
    }
}
