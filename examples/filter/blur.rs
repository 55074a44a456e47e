//! The filter: on the GPU, on the CPU, and as the simulator's twin of the kernel.

use image::RgbImage;
use relight::sim::{Progress, Sim};
use relight::{Context, Function, Result, Stream};

pub struct Gpu {
    stream: Stream,
    kernel: Function,
}

impl Gpu {
    pub fn new(context: &Context) -> Result<Gpu> {
        let kernel = context.load_module(include_str!("blur.ptx"))?.function("blur")?;
        Ok(Gpu { stream: context.create_stream()?, kernel })
    }

    pub fn blur(&self, context: &Context, image: &RgbImage) -> Result<Vec<u8>> {
        let input = self.stream.upload(image.as_raw())?;
        let output = context.alloc(input.len())?;
        let mut launch = self.stream.launch(&self.kernel);
        launch.grid(image.height()).block(256).arg(&output).arg(&input).arg(image.width() * 3);
        // SAFETY: the kernel touches only device memory.
        unsafe { launch.run() }?;
        self.stream.to_vec(&output)
    }
}

pub fn on_cpu(bytes: &[u8], row_bytes: usize) -> Vec<u8> {
    let blurred = |at: usize| {
        let neighbour =
            |other: Option<usize>| *other.and_then(|it| bytes.get(it)).unwrap_or(&bytes[at]);
        let (above, below) =
            (neighbour(at.checked_sub(row_bytes)), neighbour(Some(at + row_bytes)));
        above.midpoint(below).midpoint(bytes[at])
    };
    (0..bytes.len()).map(blurred).collect()
}

/// The twin reads each row as words, as the kernel does, and so faults on the same images.
pub fn install_twin(sim: &Sim) {
    sim.twin("blur", &[8, 8, 4], |kernel| {
        let (input, row_bytes) = (kernel.arg::<u64>(1)?, kernel.arg::<u32>(2)? as usize);
        let rows = kernel.grid()[0] as usize;
        for row in 0..rows {
            kernel.load::<u32>(input + (row * row_bytes) as u64)?;
        }
        let blurred = on_cpu(&kernel.read(input, rows * row_bytes)?, row_bytes);
        kernel.write(kernel.arg(0)?, &blurred).map(|()| Progress::Done)
    });
}
