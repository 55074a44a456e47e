//! A kernel faults, and the same process goes on.

use relight::{Context, Driver, Isolation, kernels};

fn main() -> relight::Result<()> {
    let context = Context::new(&Driver::load()?, Isolation::Private)?;
    for offset in [1 << 40, 0] {
        let (stream, out) = (context.create_stream()?, context.alloc::<u64>(1)?);
        let put = context.load_module(kernels::WORK)?.function("work_put")?;
        // SAFETY: the kernel stores one word of device memory, or faults.
        unsafe { stream.launch(&put).arg(out.address() + offset).arg(42u64).run() }?;
        match stream.to_vec(&out) {
            Err(error) if error.is_sticky() => println!("{}", context.recover()?.verdict),
            result => println!("{:?}", result?),
        }
    }
    Ok(())
}
