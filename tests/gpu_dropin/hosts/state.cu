// State that only a real toolchain and driver have. The argument names the test.
#include "expect.h"

#include <cstdio>
#include <cuda.h>
#include <filesystem>
#include <new>

struct Shape {
    __device__ virtual int area() = 0;
};

struct Square final : Shape {
    int side = 9;
    __device__ int area() override { return side * side; }
};

__device__ int hidden[4];
__constant__ int factors[4];

__global__ void put(int *out, int value) { *out = value; }

__global__ void prepare(Square *square, int **pointer) {
    new (square) Square;
    *pointer = hidden;
}

__global__ void step(Shape *shape, int **pointer, int *out) {
    static int steps = 0;
    **pointer += factors[1];
    *out = shape->area() + 100 * hidden[0] + 10000 * ++steps;
}

static void fault() {
    put<<<1, 1>>>(nullptr, 1);
    EXPECT(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

static void fault_and_recover() {
    fault();
    OK(relight_recover());
    cudaGetLastError();
}

// A virtual table, a pointer that a kernel stored, a local static, and a constant that a copy set.
static void variables() {
    auto *const square = allocate<Square>(1);
    auto *const pointer = allocate<int *>(1);
    auto *const out = allocate<int>(1);
    prepare<<<1, 1>>>(square, pointer);
    put<<<1, 1>>>(out, 3);
    OK(cudaMemcpyToSymbol(factors, out, sizeof(int), sizeof(int), cudaMemcpyDeviceToDevice));
    for (int steps = 1; steps <= 3; steps++) {
        step<<<1, 1>>>(square, pointer, out);
        EXPECT(read(out), 81 + 10300 * steps);
        fault_and_recover();
    }
}

using Operation = int (*)(int);

__device__ __noinline__ int twice(int value) { return 2 * value; }

__device__ Operation chosen = twice;

__global__ void apply(Operation operation, int *out) { *out = operation(21); }

// Whether code moves depends on how it was linked. A recovery refuses if it has, and only then.
static void function_pointers() {
    auto *const out = allocate<int>(1);
    Operation before = nullptr, after = nullptr;
    OK(cudaMemcpyFromSymbol(static_cast<void *>(&before), chosen, sizeof before));
    fault();
    const bool has_refused = relight_recover() != 0;
    if (has_refused) {
        EXPECT(report_has("a pointer to a device function"), true);
        OK(relight_recover_with(RELIGHT_ACCEPT_LOSS));
    }
    cudaGetLastError();
    OK(cudaMemcpyFromSymbol(static_cast<void *>(&after), chosen, sizeof after));
    EXPECT(has_refused, before != after);
    apply<<<1, 1>>>(after, out);
    EXPECT(read(out), 42);
}

__global__ void greet() { printf("hello\n"); }

// It prints how the driver answers each exit handler. A kernel's text comes only with a wait.
static void exit_at_once() {
    const auto ask = [] {
        int count = 0;
        std::cout << cuDeviceGetCount(&count) << '\n';
    };
    OK(std::atexit(ask));
    OK(cudaFree(nullptr));
    OK(std::atexit(ask));
    greet<<<1, 1>>>();
}

static void graphs() {
    auto *const out = allocate<int>(1);
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    OK(cudaStreamCreate(&stream));
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
    put<<<1, 1, 0, stream>>>(out, 7);
    OK(cudaStreamEndCapture(stream, nullptr));
    fault_and_recover();
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, stream));
    EXPECT(read(out), 7);

    void *its_own = nullptr;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMallocAsync(&its_own, 64, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphExecDestroy(executable));
    OK(cudaGraphDestroy(graph));
    fault();
    EXPECT(relight_recover() != 0 && report_has("memory that a graph has allocated"), true);
    OK(cudaFree(its_own));
    OK(relight_recover());
}

// The driver has been told to write each dump to the file `dump`.
static void dumps() {
    auto *const out = allocate<int>(1);
    for (int turn = 1; turn <= 3; turn++) {
        fault_and_recover();
        EXPECT(std::filesystem::remove("dump") ? turn : 0, turn);
        put<<<1, 1>>>(out, turn);
        EXPECT(read(out), turn);
    }
}

static void dump_settings() {
    std::string file = "a dump", found(1024, '\0');
    size_t bytes = file.size() + 1;
    OK(cudaFree(nullptr));
    OK(cuCoredumpSetAttribute(CU_COREDUMP_FILE, file.data(), &bytes));
    fault_and_recover();
    bytes = found.size();
    OK(cuCoredumpGetAttribute(CU_COREDUMP_FILE, found.data(), &bytes));
    EXPECT(file == found.data(), true);
}

__global__ void fetch(int *out, cudaTextureObject_t texture) { *out = tex1Dfetch<int>(texture, 0); }

static void textures() {
    auto *const out = allocate<int>(1);
    cudaResourceDesc resource = {};
    resource.resType = cudaResourceTypeLinear;
    resource.res.linear = {allocate<int>(64), cudaCreateChannelDesc<int>(), 64 * sizeof(int)};
    const cudaTextureDesc sampling = {};
    cudaTextureObject_t gap = 0, texture = 0;
    OK(cudaCreateTextureObject(&gap, &resource, &sampling, nullptr));
    OK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
    OK(cudaDestroyTextureObject(gap));
    put<<<1, 1>>>(static_cast<int *>(resource.res.linear.devPtr), 8);
    OK(cudaDeviceSynchronize());
    fault_and_recover();
    fetch<<<1, 1>>>(out, texture);
    EXPECT(read(out), 8);
}

// Streams wait for and write values in memory that the restarted driver has only imported.
static void values() {
    auto *const cells = allocate<int>(2);
    const auto first = reinterpret_cast<CUdeviceptr>(cells);
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cuStreamWriteValue32(stream, first, 5, 0));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    fault_and_recover();
    OK(cudaGraphLaunch(executable, stream));
    EXPECT(read(cells), 5);
    OK(cuStreamWaitValue32(stream, first, 5, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuStreamWriteValue32(stream, first + sizeof(int), 6, 0));
    EXPECT(read(cells + 1), 6);
}

__global__ void sample(int *out, cudaTextureObject_t texture) { *out = tex2D<int>(texture, 1, 1); }

static void arrays() {
    auto *const out = allocate<int>(1);
    const int values[2][2] = {{1, 2}, {3, 4}};
    const cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    const cudaTextureDesc sampling = {};
    cudaResourceDesc resource = {};
    cudaTextureObject_t texture = 0;
    resource.resType = cudaResourceTypeArray;
    cudaArray_t &array = resource.res.array.array;
    const size_t row = sizeof values[0];
    OK(cudaMallocArray(&array, &format, 2, 2));
    OK(cudaMemcpy2DToArray(array, 0, 0, values, row, row, 2, cudaMemcpyHostToDevice));
    OK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));
    OK(cudaDeviceSynchronize());
    fault_and_recover();
    sample<<<1, 1>>>(out, texture);
    EXPECT(read(out), 4);
}

// Libraries allocate their workspaces in this way while a graph is being captured.
static void workspaces() {
    auto *const out = allocate<int>(1);
    int *workspace = nullptr;
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMallocAsync(&workspace, sizeof(int), stream));
    put<<<1, 1, 0, stream>>>(workspace, 7);
    OK(cudaMemcpyAsync(out, workspace, sizeof(int), cudaMemcpyDeviceToDevice, stream));
    OK(cudaFreeAsync(workspace, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    for (int turn = 0; turn < 3; turn++) {
        put<<<1, 1>>>(out, 0);
        OK(cudaGraphLaunch(executable, stream));
        EXPECT(read(out), 7);
        fault_and_recover();
    }
}

// Adds one to the count, and goes on looping until that is a multiple of `period`.
__global__ void count_up(cudaGraphConditionalHandle loop, int *count, int period) {
    cudaGraphSetConditional(loop, ++*count % period != 0 ? 1 : 0);
}

__global__ void enter(cudaGraphConditionalHandle loop) { cudaGraphSetConditional(loop, 1); }

// Adds a loop to the capture on `outer`, and begins to capture its body on `inner`.
static cudaGraphConditionalHandle begin_loop(cudaStream_t outer, cudaStream_t inner) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cudaGraph_t graph = nullptr;
    const cudaGraphNode_t *last = nullptr;
    size_t count = 0;
    const auto look = [&] {
        OK(cuStreamGetCaptureInfo_v3(outer, &status, nullptr, &graph, &last, nullptr, &count));
    };
    CUgraphNodeParams work = {};
    work.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    work.conditional.type = CU_GRAPH_COND_TYPE_WHILE;
    work.conditional.size = 1;
    OK(cuCtxGetCurrent(&work.conditional.ctx));
    look();
    cudaGraphConditionalHandle loop = 0;
    OK(cudaGraphConditionalHandleCreate(&loop, graph));
    work.conditional.handle = loop;
    enter<<<1, 1, 0, outer>>>(loop);
    look();
    cudaGraphNode_t node = nullptr;
    OK(cuGraphAddNode_v2(&node, graph, last, nullptr, count, &work));
    OK(cuStreamUpdateCaptureDependencies_v2(outer, &node, nullptr, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    OK(cudaStreamBeginCaptureToGraph(inner, *work.conditional.phGraph_out, nullptr, nullptr, 0,
                                     cudaStreamCaptureModeGlobal));
    return loop;
}

// A loop of three turns around one of five, which kernels end.
static void loops() {
    auto *const counts = allocate<int>(2);
    cudaStream_t streams[3] = {};
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    for (auto &stream : streams) {
        OK(cudaStreamCreate(&stream));
    }
    OK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal));
    const auto outer = begin_loop(streams[0], streams[1]);
    const auto inner = begin_loop(streams[1], streams[2]);
    count_up<<<1, 1, 0, streams[2]>>>(inner, counts + 1, 5);
    OK(cudaStreamEndCapture(streams[2], nullptr));
    count_up<<<1, 1, 0, streams[1]>>>(outer, counts, 3);
    OK(cudaStreamEndCapture(streams[1], nullptr));
    OK(cudaStreamEndCapture(streams[0], &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    for (int turn = 1; turn <= 3; turn++) {
        OK(cudaGraphLaunch(executable, streams[0]));
        EXPECT(read(counts), 3L * turn);
        EXPECT(read(counts + 1), 15L * turn);
        if (turn == 2) {
            OK(cudaGraphDestroy(graph));
        }
        fault_and_recover();
    }
}

// The runtime launches on a green context's stream, and then with that context current.
static void green_context() {
    auto *const out = allocate<int>(1);
    CUdevResource resource = {};
    CUdevResourceDesc description = nullptr;
    CUgreenCtx green = nullptr;
    CUstream stream = nullptr;
    OK(cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM));
    OK(cuDevResourceGenerateDesc(&description, &resource, 1));
    OK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    OK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
    for (int turn = 1; turn <= 3; turn++) {
        put<<<1, 1, 0, stream>>>(out, turn);
        OK(cudaStreamSynchronize(stream));
        EXPECT(read(out), turn);
        fault_and_recover();
    }
    CUcontext converted = nullptr, current = nullptr;
    OK(cuCtxFromGreenCtx(&converted, green));
    OK(cuCtxSetCurrent(converted));
    auto *const inner = allocate<int>(1);
    for (int turn = 1; turn <= 2; turn++) {
        put<<<1, 1>>>(inner, turn);
        OK(cudaDeviceSynchronize());
        fault_and_recover();
        EXPECT(read(inner), turn);
        OK(cuCtxGetCurrent(&current));
        EXPECT(current == converted, true);
    }
}

int main(int, char **arguments) {
    const std::pair<std::string, void (*)()> tests[] = {
        {"variables", variables}, {"graphs", graphs}, {"dumps", dumps},
        {"dump_settings", dump_settings}, {"textures", textures}, {"values", values},
        {"arrays", arrays}, {"workspaces", workspaces}, {"loops", loops},
        {"green_context", green_context}, {"function_pointers", function_pointers},
        {"exit", exit_at_once}};
    for (const auto &[name, test] : tests) {
        if (name == arguments[1]) {
            test();
            return 0;
        }
    }
    return 2;
}
