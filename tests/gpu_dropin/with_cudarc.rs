//! A program of cudarc and cuBLAS, which knows nothing of relight but for one call to recover.

use cudarc::cublas::{Asum, AsumConfig, CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t};
use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig};
use cudarc::driver::{PushKernelArg, sys::CUresult, sys::cuDevicePrimaryCtxReset_v2};
use relight::dropin::DropIn;
use std::sync::Arc;

const SIDE: i32 = 64;

pub fn has_cublas() -> bool {
    // SAFETY: loading cuBLAS does no harm.
    unsafe { cudarc::cublas::sys::is_culib_present() }
}

struct Program {
    stream: Arc<CudaStream>,
    blas: CudaBlas,
    put: CudaFunction,
    twos: CudaSlice<f32>,
}

impl Program {
    fn new() -> Program {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let module = context.load_module(relight::kernels::WORK.into()).unwrap();
        Program {
            blas: CudaBlas::new(stream.clone()).unwrap(),
            put: module.load_function("work_put").unwrap(),
            twos: stream.clone_htod(&vec![2.0; (SIDE * SIDE) as usize]).unwrap(),
            stream,
        }
    }

    fn assert_works(&self) {
        let (mut product, mut sum) = (self.stream.alloc_zeros(self.twos.len()).unwrap(), 0f32);
        let plain = cublasOperation_t::CUBLAS_OP_N;
        let [m, n, k, lda, ldb, ldc] = [SIDE; 6];
        let (transa, transb, alpha, beta) = (plain, plain, 1.0, 0.0);
        let config = GemmConfig { transa, transb, m, n, k, alpha, lda, ldb, beta, ldc };
        // SAFETY: each matrix is a square with that side.
        unsafe {
            self.blas.gemm(config, &self.twos, &self.twos, &mut product).unwrap();
            self.blas.asum(AsumConfig { n: SIDE * SIDE, incx: 1 }, &product, &mut sum).unwrap();
        }
        assert_eq!(sum, (4 * SIDE.pow(3)) as f32);
    }

    fn fault(&self) {
        let mut launch = self.stream.launch_builder(&self.put);
        // SAFETY: nothing is at that address.
        unsafe { launch.arg(&8u64).arg(&1u64).launch(LaunchConfig::for_num_elems(1)) }.unwrap();
        let error = self.stream.synchronize().unwrap_err();
        assert_eq!(error.0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
    }
}

pub fn a_program_that_resets_the_device_gets_a_new_context() {
    for _ in 0..2 {
        let program = Program::new();
        program.assert_works();
        program.fault();
        drop(program);
        // cuBLAS holds the primary context too, so the program's release was not the last.
        // SAFETY: nothing of the context is left to use.
        unsafe { cuDevicePrimaryCtxReset_v2(0) }.result().unwrap();
    }
    Program::new().assert_works();
}

pub fn slices_streams_and_cublas_come_back() {
    let program = Program::new();
    for _ in 0..2 {
        program.assert_works();
        program.fault();
        // SAFETY: no other thread calls CUDA.
        let report = unsafe { DropIn::find().unwrap().recover() }.unwrap();
        assert_eq!(support::cuda::suspects(&report), ["work_put"]);
    }
    program.assert_works();
}
