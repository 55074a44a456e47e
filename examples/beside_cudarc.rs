//! cudarc keeps its context and its memory while relight's private copies fault beside it.

use cudarc::driver::{CudaContext, DevicePtr};
use relight::{Access, Context, Driver, DurableBuffer, Isolation, kernels};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // First, because cudarc panics where there is no driver.
    let driver = Driver::load()?;
    let private = Context::new(&driver, Isolation::Private)?;
    let theirs = CudaContext::new(0)?;
    let their_stream = theirs.new_stream()?;
    let their_values = their_stream.clone_htod(&[1u64, 2, 3])?;

    // Risky kernels run in a private copy, and leave their results in durable memory.
    let result = DurableBuffer::<u64>::new(&private, 1)?;
    for offset in [1 << 40, 0] {
        let (stream, out) = (private.create_stream()?, result.attach(&private, Access::ReadWrite)?);
        let put = private.load_module(kernels::WORK)?.function("work_put")?;
        // SAFETY: the kernel stores one word of device memory, or faults.
        unsafe { stream.launch(&put).arg(out.address() + offset).arg(42u64).run() }?;
        if let Err(error) = stream.synchronize() {
            println!("{error}");
            private.recover()?;
        }
    }

    // relight borrows cudarc's context, stream and buffer, to copy the result over on the device.
    let (address, _in_use) = their_values.device_ptr(&their_stream);
    // SAFETY: all three outlive the borrowed context, which is closed below.
    let (borrowed, stream, first) = unsafe {
        let borrowed = Context::builder(&driver).borrowed(theirs.cu_ctx().cast()).build()?;
        let stream = borrowed.borrow_stream(their_stream.cu_stream().cast())?;
        let first = borrowed.borrow_memory::<u64>(address, 1)?;
        (borrowed, stream, first)
    };
    stream.copy(&first, &result.attach_anywhere(&borrowed, Access::ReadOnly)?)?;
    stream.synchronize()?;
    println!("cudarc's context: {}", borrowed.probe());
    borrowed.close()?;

    let values = their_stream.clone_dtoh(&their_values)?;
    println!("cudarc reads {values:?}");
    if values == [42, 2, 3] { Ok(()) } else { Err("that is wrong".into()) }
}
