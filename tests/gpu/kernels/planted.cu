#include "relight.cuh"

// out[i] = table[index[i]]. The planted bug: the index is trusted.
extern "C" __global__ void gather(unsigned* out, const unsigned* table, const long long* index,
                                  int count) {
    const int i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
    if (i < count) {
        out[i] = table[index[i]];
    }
}

__device__ static unsigned long long now() {
    unsigned long long nanoseconds = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Fills out[i] with i * i, one chunk every `pause` nanoseconds, until it is asked to stop.
extern "C" __global__ void squares(relight::StopFlag stop, unsigned long long* out,
                                   relight::Commits commits, unsigned chunks,
                                   unsigned long long pause) {
    const unsigned long long start = now();
    for (unsigned chunk = 0; chunk < chunks && !stop.raised(); ++chunk) {
        while (now() - start < (chunk + 1) * pause) {
        }
        out[chunk] = 1ULL * chunk * chunk;
        commits.commit(chunk);
    }
}
