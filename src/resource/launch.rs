//! Launching kernels.

use super::argument::{Arguments, Shape};
use super::debug_as;
use crate::{Argument, Error, Function, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::ptr::null_mut;
use std::sync::Arc;

/// The extent of a grid, a block or a cluster: a number, a pair or a triple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim([u32; 3]);

impl From<u32> for Dim {
    fn from(x: u32) -> Dim {
        Dim([x, 1, 1])
    }
}

impl From<(u32, u32)> for Dim {
    fn from((x, y): (u32, u32)) -> Dim {
        Dim([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dim {
    fn from(all: (u32, u32, u32)) -> Dim {
        Dim(all.into())
    }
}

impl From<[u32; 3]> for Dim {
    fn from(all: [u32; 3]) -> Dim {
        Dim(all)
    }
}

/// A launch that is being put together. It has one thread unless told otherwise, and a mistake
/// in any part is reported by [`Launch::run`].
///
/// It borrows its arguments, so none can be freed before it runs:
/// ```compile_fail,E0505
/// # unsafe fn f(stream: relight::Stream, kernel: relight::Function, buffer: relight::DeviceBuffer<u8>) -> relight::Result<()> {
/// let mut launch = stream.launch(&kernel);
/// launch.arg(buffer.slice(1..)?);
/// drop(buffer);
/// unsafe { launch.run() }
/// # }
/// ```
#[must_use = "nothing is launched until `run`"]
pub struct Launch<'a> {
    pub(super) function: &'a Function,
    grid: [u32; 3],
    block: [u32; 3],
    cluster: Option<[u32; 3]>,
    shared_bytes: u32,
    is_cooperative: bool,
    mistake: Option<Error>,
    pub(super) arguments: Arguments<'a>,
}

debug_as!(Launch<'a>, function, grid, block);

impl Stream {
    /// Begins a launch of `function` on this stream.
    #[inline(always)]
    pub fn launch<'a>(&'a self, function: &'a Function) -> Launch<'a> {
        Launch {
            function,
            grid: [1; 3],
            block: [1; 3],
            cluster: None,
            shared_bytes: 0,
            is_cooperative: false,
            mistake: None,
            arguments: Arguments::new(self),
        }
    }
}

impl<'a> Launch<'a> {
    /// How many blocks to run.
    #[inline]
    pub fn grid(&mut self, blocks: impl Into<Dim>) -> &mut Self {
        self.grid = blocks.into().0;
        self
    }

    /// How many threads each block has.
    #[inline]
    pub fn block(&mut self, threads: impl Into<Dim>) -> &mut Self {
        self.block = threads.into().0;
        self
    }

    /// Groups the blocks in clusters, from compute capability 9.0 and CUDA 11.8.
    pub fn cluster(&mut self, blocks: impl Into<Dim>) -> &mut Self {
        self.cluster = Some(blocks.into().0);
        self
    }

    /// Dynamic shared memory for each block. See [`Function::allow_shared_bytes`] for more than
    /// 48 KiB.
    pub fn shared_bytes(&mut self, bytes: u32) -> &mut Self {
        self.shared_bytes = bytes;
        self
    }

    /// Runs all blocks at once, so that they can wait for each other.
    #[doc(alias = "cuLaunchCooperativeKernel")]
    pub fn cooperative(&mut self) -> &mut Self {
        self.is_cooperative = true;
        self
    }

    /// Adds the next argument. A launch takes any number, of 32,764 bytes in all. Kernels can
    /// have over 4,096 bytes of them from CUDA 12.1 and compute capability 7.0.
    #[inline]
    pub fn arg(&mut self, argument: impl Argument<'a>) -> &mut Self {
        let pushed = argument.push_to(&mut self.arguments);
        self.keep(pushed)
    }

    /// Adds a structure or an array, by value.
    #[inline]
    pub fn arg_value<T: Pod>(&mut self, value: &T) -> &mut Self {
        self.arg_bytes(bytemuck::bytes_of(value))
    }

    /// Adds a structure by value, even if it has padding or fields such as `bool`, and so cannot
    /// be [`Pod`]. It must be `#[repr(C)]` to be what the kernel expects.
    ///
    /// ```
    /// # unsafe fn f(stream: relight::Stream, kernel: relight::Function, out: relight::DeviceBuffer<f64>) -> relight::Result<()> {
    /// #[repr(C)]
    /// #[derive(Clone, Copy)]
    /// struct Step {
    ///     is_last: bool,
    ///     rate: f64,
    ///     out: u64,
    /// }
    ///
    /// let step = Step { is_last: false, rate: 0.1, out: out.address() };
    /// unsafe { stream.launch(&kernel).arg_struct(&step).run() }
    /// # }
    /// ```
    #[doc(alias = "DeviceRepr")]
    #[inline]
    pub fn arg_struct<T: Copy>(&mut self, value: &T) -> &mut Self {
        let pushed = self.arguments.push(value);
        self.keep(pushed)
    }

    /// Adds an argument that is known only as its bytes.
    #[inline]
    pub fn arg_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let pushed = self.arguments.push(bytes);
        self.keep(pushed)
    }

    #[inline]
    fn keep(&mut self, result: Result<()>) -> &mut Self {
        if let Err(error) = result {
            self.mistake.get_or_insert(error);
        }
        self
    }

    /// Queues the kernel. It can be called again, and allocates nothing for up to 128 arguments of
    /// 4,096 bytes in all.
    ///
    /// If the stream has hundreds of launches outstanding, it first waits for some of them, until
    /// the current [`Deadline`](crate::Deadline). Once that has passed, nothing more is launched.
    ///
    /// # Errors
    /// If the shape is impossible, a handle is another context's, the arguments do not match the
    /// kernel's parameters in number and size (from CUDA 12.4), or [as usual](Error).
    ///
    /// # Safety
    /// The arguments must be what the kernel expects, and the kernel must touch host memory only
    /// through them. A stray access to device memory is what relight recovers from; a stray write
    /// that lands in a [`HostBuffer`](crate::HostBuffer) which is lent out is a data race.
    #[doc(alias = "cuLaunchKernel", alias = "cuLaunchKernelEx")]
    #[inline]
    #[track_caller]
    pub unsafe fn run(&mut self) -> Result<()> {
        let stream @ Stream { queue, .. } = self.arguments.stream;
        if !self.is_plainly_right() {
            self.check()?;
        }
        stream.timeline().admit_launch(queue)?;
        stream.timeline().submit(
            queue,
            self.function.index,
            self.arguments.uses(),
            #[inline(always)]
            // SAFETY: passed on to the caller.
            |api, raw| unsafe { self.call(api, raw) },
        )?;
        stream.after_launch()
    }

    /// A shortcut past `check`, for shapes within the limits that every GPU has.
    #[inline(always)]
    fn is_plainly_right(&self) -> bool {
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid, self.block);
        let within = |extent: u32, most: u32| extent.wrapping_sub(1) < most;
        let grid_fits = within(gx, i32::MAX as u32) & within(gy, 65_535) & within(gz, 65_535);
        let block_fits = within(bx, 1024) & within(by, 1024) & within(bz, 64);
        let Function { handle, max_threads, shape, .. } = self.function;
        (grid_fits & block_fits & self.cluster.is_none() & self.mistake.is_none())
            && bx * by * bz <= *max_threads
            && *shape == self.arguments.shape
            && self.arguments.shape != Shape::IRREGULAR
            && Arc::ptr_eq(&handle.generation, &self.arguments.stream.generation)
    }

    #[cold]
    fn check(&self) -> Result<()> {
        self.check_shape()?;
        let Some(wanted) = self.function.parameter_sizes() else { return Ok(()) };
        let given = self.arguments.sizes();
        let same = given.iter().zip(wanted).take_while(|&(&a, &b)| usize::from(a) == b).count();
        let longer = given.len().max(wanted.len());
        if same == longer {
            return Ok(());
        }
        // Of a long list, only the place of the first difference is shown.
        const SHOWN: usize = 32;
        let from = if longer > SHOWN { same } else { 0 };
        let given: Vec<_> = given.iter().skip(from).take(SHOWN).collect();
        let wanted: Vec<_> = wanted.iter().skip(from).take(SHOWN).collect();
        let place = if from > 0 { format!(" from index {from} on") } else { String::new() };
        self.refuse(format_args!("arguments of {given:?} bytes{place}; it takes {wanted:?}"))
    }

    /// Checks all but that the arguments match the kernel's parameters.
    #[cold]
    pub(super) fn check_shape(&self) -> Result<()> {
        let generation = &self.arguments.stream.generation;
        self.function.handle.belongs_to(generation, "kernel")?;
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        let device = &generation.device;
        let fits =
            |extent: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&extent[i]));
        let threads = self.block.iter().fold(1, |all: u32, &each| all.saturating_mul(each));
        let divides = |cluster: [u32; 3]| (0..3).all(|i| self.grid[i].is_multiple_of(cluster[i]));
        let (grid, block, most) = (&self.grid, &self.block, &self.function.max_threads);
        if !fits(self.grid, device.max_grid) {
            self.refuse(format_args!("a grid of {grid:?}; use from 1 to {:?}", device.max_grid))
        } else if !fits(self.block, device.max_block) {
            self.refuse(format_args!("a block of {block:?}; use from 1 to {:?}", device.max_block))
        } else if threads > *most {
            self.refuse(format_args!("a block of {block:?}; use at most {most} threads in all"))
        } else if let Some(cluster) = self.cluster.filter(|&cluster| !divides(cluster)) {
            self.refuse(format_args!("clusters of {cluster:?}; they must divide the grid {grid:?}"))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn refuse(&self, what: std::fmt::Arguments<'_>) -> Result<()> {
        Error::invalid(format!("{} cannot be launched with {what}", self.function.name))
    }

    #[inline(always)]
    unsafe fn call(&self, api: &Api, stream: CUstream) -> Result<(), CallError> {
        let (function, shared) = (self.function.raw.0, self.shared_bytes);
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid, self.block);
        // SAFETY: the handles are alive inside the gate, and the caller vouches for the kernel.
        self.arguments.with_pointers(|list| unsafe {
            if self.cluster.is_some() | self.is_cooperative {
                return self.call_grouped(api, stream, list);
            }
            api.cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, list, null_mut())
        })
    }

    #[cold]
    unsafe fn call_grouped(
        &self,
        api: &Api,
        stream: CUstream,
        list: KernelParams,
    ) -> Result<(), CallError> {
        let (function, shared) = (self.function.raw.0, self.shared_bytes);
        let ([gx, gy, gz], [bx, by, bz]) = (self.grid, self.block);
        // SAFETY: as in `call`.
        unsafe {
            if self.cluster.is_none() {
                return api.cuLaunchCooperativeKernel(
                    function, gx, gy, gz, bx, by, bz, shared, stream, list,
                );
            }
            self.with_config(stream, |config| {
                api.cuLaunchKernelEx(config, function, list, null_mut())
            })
        }
    }

    /// Lends the launch's shape as the driver takes it.
    pub(super) fn with_config<T>(
        &self,
        stream: CUstream,
        call: impl FnOnce(&CUlaunchConfig) -> T,
    ) -> T {
        let mut attributes = [CUlaunchAttribute::default(); 2];
        attributes[0].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        attributes[0].value.0[0] = self.is_cooperative.into();
        attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[1].value.0[..3].copy_from_slice(&self.cluster.unwrap_or_default());
        let wanted = usize::from(!self.is_cooperative)..1 + usize::from(self.cluster.is_some());
        let attributes = &mut attributes[wanted];
        call(&CUlaunchConfig {
            gridDim: self.grid,
            blockDim: self.block,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        })
    }
}
