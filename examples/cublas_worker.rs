//! cuBLAS binds to the system's driver, so it runs in a worker process. One call gets a wild
//! pointer, and a standby answers the next.

use libloading::Library;
use relight::process::{Service, Start, Workers};
use relight::sys::{CUstream, CallError};
use relight::{Code, Context, Deadline, Driver, Error, Job, Policy, Stream};
use std::ffi::c_void;
use std::time::{Duration, Instant};

type Handle = *mut c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(Handle, i32, i32, i32, i32, i32, &f32, u64, i32, u64, i32, &f32, u64, i32) -> i32;

const SIDE: usize = 16;

struct Blas {
    handle: Handle,
    gemm: Gemm,
    set_stream: unsafe extern "C" fn(Handle, CUstream) -> i32,
    stream: Stream,
    _library: Library,
}

impl Blas {
    fn new(start: &Start) -> relight::Result<Blas> {
        let absent = |error| Error::Invalid(format!("{error}; put cuBLAS in the library path"));
        // SAFETY: the signatures are those of cublas_api.h, and the primary context is current.
        let blas = unsafe {
            let library =
                Library::new("libcublas.so.13").or_else(|_| Library::new("libcublas.so.12"));
            let (library, mut handle) = (library.map_err(absent)?, std::ptr::null_mut());
            let create: extern "C" fn(&mut Handle) -> i32 =
                *library.get("cublasCreate_v2").map_err(absent)?;
            start.context().with_raw(|_| check("cublasCreate", create(&mut handle)))?;
            Blas {
                handle,
                gemm: *library.get("cublasSgemm_v2").map_err(absent)?,
                set_stream: *library.get("cublasSetStream_v2").map_err(absent)?,
                stream: start.context().create_stream()?,
                _library: library,
            }
        };
        // cuBLAS loads its kernels at their first use. A standby does that ahead of time.
        blas.square(start.context(), &[0.0; SIDE * SIDE], 0)?;
        Ok(blas)
    }

    /// Multiplies a matrix by itself, and stores the product `offset` bytes from where it should.
    fn square(&self, context: &Context, matrix: &[f32], offset: u64) -> relight::Result<Vec<f32>> {
        let (input, output) = (self.stream.upload(matrix)?, context.alloc(SIDE * SIDE)?);
        let (n, a, c) = (SIDE as i32, input.address(), output.address() + offset);
        // SAFETY: cuBLAS touches only device memory through these addresses.
        self.stream.with_raw("cublasSgemm", |_, stream| unsafe {
            check("cublasSetStream", (self.set_stream)(self.handle, stream))?;
            check(
                "cublasSgemm",
                (self.gemm)(self.handle, 0, 0, n, n, n, &1.0, a, n, a, n, &0.0, c, n),
            )
        })?;
        self.stream.to_vec(&output)
    }
}

/// cuBLAS has codes of its own. The gate's probe finds out whether a failure is sticky.
fn check(call: &'static str, status: i32) -> Result<(), CallError> {
    CallError::check(call, if status == 0 { Code::SUCCESS } else { Code::UNKNOWN })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    Service::new("blas", Blas::new)
        .job("square", |context, blas, (matrix, offset): (Vec<f32>, u64)| {
            blas.square(context, &matrix, offset)
        })
        .serve_if_worker();

    let workers = Workers::builder("blas", &Driver::load()?).start(Policy::new().standbys(1))?;
    let matrix: Vec<f32> = (0..SIDE * SIDE).map(|at| (at % 7) as f32).collect();
    let term = |at: usize, k| matrix[k * SIDE + at % SIDE] * matrix[at / SIDE * SIDE + k];
    let expected: Vec<f32> =
        (0..SIDE * SIDE).map(|at| (0..SIDE).map(|k| term(at, k)).sum()).collect();
    let square = |offset: u64| workers.run::<Vec<f32>>(&Job::new("square"), &(&matrix, offset));
    for _ in 0..3 {
        workers.control().settle(&Deadline::after(Duration::from_secs(60)))?;
        let failure = square(1 << 40).err().ok_or("the wild pointer did no harm")?;
        let reported = failure.fault().ok_or_else(|| failure.clone())?.noticed();
        if square(0)? != expected {
            return Err("the product is wrong".into());
        }
        println!("{failure}\n  The next job was right {:.2?} later.", Instant::now() - reported);
    }
    Ok(())
}
