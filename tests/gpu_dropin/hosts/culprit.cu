// A program that knows nothing of relight, and exits at its fault. The test reads what is said of it.

#include <cuda_runtime.h>

__global__ void fill(int *out, long at) { out[threadIdx.x == 40 && blockIdx.x == 2 ? at : 0] = 1; }

__attribute__((noinline)) void innocent_caller(int *out) { fill<<<4, 64>>>(out, 1); }

__attribute__((noinline)) void guilty_caller(int *out) { fill<<<4, 64>>>(out, 1UL << 36U); }

int main() {
    int *out = nullptr;
    cudaMalloc(&out, 64);
    for (int turn = 0; turn < 100; turn++) {
        turn == 50 ? guilty_caller(out) : innocent_caller(out);
    }
    return cudaDeviceSynchronize() == cudaErrorIllegalAddress ? 0 : 1;
}
