// Programs of the runtime API, for `relight run`. The argument names the test.
#include "expect.h"

#include <atomic>
#include <cassert>
#include <cstdio>
#include <cstring>
#include <cublas_v2.h>
#include <string>
#include <thread>
#include <vector>

__constant__ int offset;
__device__ int table[4];

__global__ void put(int *out, int value) { *out = value + offset; }
__global__ void add(int *out, const int *in) { *out += *in; }
__global__ void check(int value) { assert(value); }
__global__ void trap() { __trap(); }

__global__ void share(int *out) {
    extern __shared__ int words[];
    words[20000] = 5;
    *out = *static_cast<volatile int *>(&words[20000]);
}

static __device__ unsigned long long nanoseconds() {
    unsigned long long now = 0;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now)); // NOLINT(portability-no-assembler)
    return now;
}

// Fills one slot each 100 ms, for 4 s.
__global__ void crawl(volatile int *out) {
    const unsigned long long start = nanoseconds();
    for (int slot = 0; slot < 40; slot++) {
        out[slot] = slot + 1;
        __threadfence_system();
        while (nanoseconds() - start < (slot + 1) * 100000000ULL) {
        }
    }
}

static void fault_and_recover() {
    put<<<1, 1>>>(reinterpret_cast<int *>(8), 1);
    EXPECT(cudaDeviceSynchronize(), 700);
    OK(relight_recover());
    EXPECT(report_has("put(int*, int)"), true);
    cudaGetLastError();
}

static void work_afresh(int value) {
    const int one = 1;
    int *cell = allocate<int>(1);
    OK(cudaMemcpyToSymbol(offset, &one, sizeof one));
    put<<<1, 1>>>(cell, value);
    EXPECT(read(cell), value + 1);

    float numbers[] = {1, 2, 3, static_cast<float>(value)}, sum = 0, *copy = allocate<float>(4);
    cublasHandle_t blas = nullptr;
    OK(cudaMemcpy(copy, numbers, sizeof numbers, cudaMemcpyHostToDevice));
    OK(cublasCreate(&blas));
    OK(cublasSasum(blas, 4, copy, 1, &sum));
    OK(cublasDestroy(blas));
    EXPECT(static_cast<long>(sum), 6 + value);
}

static void reset_after(int code) {
    EXPECT(cudaDeviceSynchronize(), code);
    EXPECT(cudaDeviceSynchronize(), code);
    OK(cudaDeviceReset());
    cudaGetLastError();
    work_afresh(code);
}

// It makes no call of relight's.
static void reset() {
    work_afresh(1);
    put<<<1, 1>>>(reinterpret_cast<int *>(8), 1);
    reset_after(700);
    check<<<1, 1>>>(0);
    reset_after(710);
    trap<<<1, 1>>>();
    reset_after(719);
}

// Under a limit of 2 s.
static void deadline() {
    int *slots = allocate<int>(40), partial[40] = {};
    crawl<<<1, 1>>>(slots);
    EXPECT(cudaDeviceSynchronize(), 702);
    OK(relight_recover());
    cudaGetLastError();
    OK(cudaMemcpy(partial, slots, sizeof partial, cudaMemcpyDeviceToHost));
    EXPECT(partial[18], 19);
    EXPECT(partial[39], 0);
    put<<<1, 1>>>(slots, 7);
    EXPECT(read(slots), 7);

    int *pinned = nullptr;
    OK(cudaMallocHost(&pinned, sizeof partial));
    std::memset(pinned, 0, sizeof partial);
    crawl<<<1, 1>>>(pinned);
    EXPECT(cudaMemcpy(partial, slots, sizeof partial, cudaMemcpyDeviceToHost), 702);
    EXPECT(pinned[18], 19);
    EXPECT(pinned[39], 0);
    reset_after(702);
}

static void objects() {
    const int three = 3;
    int *cell = allocate<int>(1), *pooled = nullptr, *pinned = nullptr, *in_table = nullptr;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
    OK(cudaDeviceSetLimit(cudaLimitStackSize, 4096));
    OK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1));
    OK(cudaEventCreate(&event));
    OK(cudaMallocAsync(&pooled, sizeof(int), stream));
    OK(cudaMallocHost(&pinned, sizeof(int)));
    OK(cudaFuncSetAttribute(share, cudaFuncAttributeMaxDynamicSharedMemorySize, 98304));
    OK(cudaMemcpyToSymbol(offset, &three, sizeof three));
    OK(cudaMemcpyToSymbol(table, &three, sizeof three));
    OK(cudaGetSymbolAddress(reinterpret_cast<void **>(&in_table), table));
    put<<<1, 1, 0, stream>>>(pooled, 10);

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    std::atomic<int> host_runs{0};
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMemsetAsync(cell, 0, sizeof(int), stream));
    add<<<1, 1, 0, stream>>>(cell, in_table);
    add<<<1, 1, 0, stream>>>(cell, pooled);
    OK(cudaMemcpyAsync(pinned, cell, sizeof(int), cudaMemcpyDefault, stream));
    OK(cudaLaunchHostFunc(
        stream, [](void *runs) { ++*static_cast<std::atomic<int> *>(runs); }, &host_runs));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));

    for (int round = 1; round <= 2; round++) {
        OK(cudaDeviceSynchronize());
        fault_and_recover();
        size_t stack = 0;
        int priority = 0;
        OK(cudaDeviceGetLimit(&stack, cudaLimitStackSize));
        OK(cudaStreamGetPriority(stream, &priority));
        EXPECT(stack, 4096);
        EXPECT(priority, -1);
        *pinned = 0;
        OK(cudaGraphLaunch(executable, stream));
        OK(cudaEventRecord(event, stream));
        OK(cudaEventSynchronize(event));
        EXPECT(*pinned, 16);
        EXPECT(host_runs, round);
        EXPECT(read(in_table), 3);
        share<<<1, 1, 98304, stream>>>(cell);
        add<<<1, 1, 0, stream>>>(cell, in_table);
        EXPECT(read(cell), 8);
        put<<<1, 1>>>(cell, 1);
        EXPECT(read(cell), 4);
        OK(cudaGraphExecDestroy(executable));
        OK(cudaGraphInstantiate(&executable, graph));
    }
    OK(cudaFreeAsync(pooled, stream));
    OK(cudaGraphDestroy(graph));
    OK(cudaStreamDestroy(stream));
    OK(cudaFreeHost(pinned));
    OK(cudaFree(cell));
    OK(cudaDeviceSynchronize());
}

static void losses() {
    cudaMipmappedArray_t array = nullptr;
    const cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    OK(cudaMallocMipmappedArray(&array, &format, make_cudaExtent(16, 16, 0), 2));
    trap<<<1, 1>>>();
    EXPECT(relight_recover(), 801);
    EXPECT(report_has("a mipmapped array"), true);
    EXPECT(relight_health(), 719);
    OK(relight_recover_with(RELIGHT_ACCEPT_LOSS));
    cudaGetLastError();
    OK(cudaFreeMipmappedArray(array));
    work_afresh(2);
}

// Threads that begin calls of the runtime API all the while get the right value or an error.
static void busy() {
    std::atomic<bool> is_over{false};
    std::atomic<long> results{0}, errors{0};
    std::vector<std::thread> threads(8);
    for (std::thread &thread : threads) {
        thread = std::thread([&, cell = allocate<int>(1)] {
            for (int value = 1, got = 0; !is_over; value++) {
                put<<<1, 1>>>(cell, value);
                cudaError_t error = cudaGetLastError();
                error = error ? error : cudaMemcpy(&got, cell, sizeof got, cudaMemcpyDeviceToHost);
                EXPECT(error || got == value, true);
                ++(cudaGetLastError() ? errors : results);
            }
        });
    }
    for (int round = 0; round < 20; round++) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        OK(relight_recover_with(RELIGHT_FORCE));
    }
    is_over = true;
    for (std::thread &thread : threads) {
        thread.join();
    }
    std::printf("[%ld right results, %ld errors] ", results.load(), errors.load());
}

int main(int, char **arguments) {
    const std::pair<std::string, void (*)()> tests[] = {
        {"reset", reset}, {"deadline", deadline}, {"objects", objects}, {"losses", losses},
        {"busy", busy}};
    for (const auto &[name, test] : tests) {
        if (name == arguments[1]) {
            test();
            return 0;
        }
    }
    return 2;
}
