// What a CUDA C++ kernel needs to cooperate with relight's deadlines. No include is needed, so
// this works under NVRTC too.
#ifndef RELIGHT_CUH
#define RELIGHT_CUH

namespace relight {

// The kernel's side of a `StopFlag` argument.
struct StopFlag {
    const volatile unsigned* word;

    // True once a deadline has passed. Return from the kernel then, and the context survives.
    // The flag is in host memory, so a read costs about a microsecond: poll from one thread of
    // each block, between pieces of work.
    __device__ bool raised() const { return *word != 0; }
};

// The kernel's side of a `Commits` argument.
struct Commits {
    volatile unsigned* markers;

    // Marks a chunk as complete. Call it from one thread, after a barrier that follows all of
    // the chunk's stores. The fence puts those stores in memory before the marker.
    __device__ void commit(unsigned chunk) const {
        __threadfence_system();
        markers[chunk] = 1;
    }
};

}  // namespace relight

#endif
