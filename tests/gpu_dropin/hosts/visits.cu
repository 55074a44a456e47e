// Single-steps calls of the runtime API, and measures each visit that they pay the driver without
// passing the drop-in's gate. A recovery notices such a visit unless it sleeps, or goes on for
// long without touching the driver's data. This needs x86-64, and can be linked with any version of the runtime.
#include "expect.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <link.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <thread>
#include <unistd.h>
#include <vector>

// A function that is skipped returns here, which starts the stepping again.
asm(".text\nlanding: int3"); // NOLINT(portability-no-assembler)
extern "C" char landing[];

namespace {

using Word = unsigned long long;

constexpr Word TRAP_FLAG = 0x100;
// Even at one instruction in 5 ns, so many fit into the turn that a recovery gives each thread.
constexpr long MOST_INSTRUCTIONS = 100000;
// After this many, the driver's data is closed in order to see its next use.
constexpr long UNWATCHED_INSTRUCTIONS = 5000;

struct Segment {
    Word start;
    Word end;
    bool holds(Word address) const { return start <= address && address < end; }
};

Segment pages_of(const dl_phdr_info *object, const Elf64_Phdr *header) {
    const Word start = header->p_vaddr + Word{object->dlpi_addr};
    return {start - (start % getpagesize()), start + header->p_memsz};
}

// The driver is loaded later than these, so all other code is the driver's.
std::vector<Segment> loaded;
Segment drop_in;

struct Tally {
    long visits, longest, system_call;
} tally;

struct Trace {
    // Where the present visit's return address lies, or zero.
    Word visit;
    // Since the visit began, or was last seen to touch the driver's data.
    long instructions;
    Word resume;
    Word entry;
} trace;

thread_local bool is_traced;
Segment data;
bool is_closed;

// Finds the writable pages of the object whose code the present visit began in.
int find_data(dl_phdr_info *object, size_t, void *) {
    bool is_driver = false;
    for (const auto *it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; ++it) {
        const Segment segment = pages_of(object, it);
        if (it->p_type == PT_LOAD) {
            is_driver = is_driver || segment.holds(trace.entry);
            data = (it->p_flags & PF_W) != 0 ? segment : data;
        }
    }
    return is_driver ? 1 : 0;
}

void set_closed(bool wanted) {
    if (wanted != is_closed) {
        is_closed = wanted;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        OK(mprotect(reinterpret_cast<void *>(data.start), data.end - data.start,
                    wanted ? PROT_NONE : PROT_READ | PROT_WRITE));
    }
}

void note_touch(int, siginfo_t *fault, void *) {
    EXPECT(data.holds(reinterpret_cast<Word>(fault->si_addr)), true);
    trace.instructions = is_traced ? 0 : trace.instructions;
    set_closed(false);
}

// Lets the function whose return address is at `slot` run at full speed.
void skip(Word *registers, Word slot) {
    auto *return_address = reinterpret_cast<Word *>(slot); // NOLINT(performance-no-int-to-ptr)
    trace = {0, 0, *return_address, 0};
    *return_address = reinterpret_cast<Word>(landing);
    registers[REG_EFL] &= ~TRAP_FLAG;
}

bool may_sleep(const Word *registers) {
    // A recovery counts a thread that waits for a file or for memory as running.
    const std::array<Word, 12> instant{SYS_getpid, SYS_gettid,     SYS_clock_gettime, SYS_openat,
                                       SYS_fstat,  SYS_newfstatat, SYS_read,          SYS_lseek,
                                       SYS_close,  SYS_mmap,       SYS_munmap,        SYS_brk};
    const Word call = registers[REG_RAX];
    const bool wakes = call == SYS_futex && registers[REG_RSI] % FUTEX_PRIVATE_FLAG == FUTEX_WAKE;
    return !wakes && std::find(instant.begin(), instant.end(), call) == instant.end();
}

void step_within_visit(Word *registers) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto *next = reinterpret_cast<void *>(registers[REG_RIP]);
    const bool is_system_call = std::memcmp(next, "\x0f\x05", 2) == 0;
    tally.longest = std::max(tally.longest, ++trace.instructions);
    if (is_system_call && may_sleep(registers)) {
        tally.system_call = static_cast<long>(registers[REG_RAX]);
    }
    const bool is_unsafe = tally.system_call >= 0 || tally.longest > MOST_INSTRUCTIONS;
    set_closed(!is_unsafe && !is_system_call && trace.instructions > UNWATCHED_INSTRUCTIONS);
    if (is_unsafe) {
        skip(registers, trace.visit);
    }
}

void step(int, siginfo_t *, void *context) {
    auto *registers = reinterpret_cast<Word *>(static_cast<ucontext_t *>(context)->uc_mcontext.gregs);
    const Word at = registers[REG_RIP], stack = registers[REG_RSP];
    if (at == reinterpret_cast<Word>(landing) + 1) {
        registers[REG_RIP] = trace.resume;
        registers[REG_EFL] |= TRAP_FLAG;
    } else if (trace.visit != 0 && stack <= trace.visit) {
        step_within_visit(registers);
    } else if (set_closed(false); drop_in.holds(at)) {
        skip(registers, stack);
    } else {
        const bool is_driver =
            std::none_of(loaded.begin(), loaded.end(), [at](auto it) { return it.holds(at); });
        trace = {is_driver ? stack : 0, 0, 0, at};
        if (is_driver && data.start == 0) {
            dl_iterate_phdr(find_data, nullptr);
        }
        tally.visits += is_driver ? 1 : 0;
    }
}

int note_code(dl_phdr_info *object, size_t, void *) {
    for (const auto *it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; ++it) {
        const Segment segment = pages_of(object, it);
        if (it->p_type == PT_LOAD && (it->p_flags & PF_X) != 0) {
            loaded.push_back(segment);
            drop_in = segment.holds(reinterpret_cast<Word>(&relight_health)) ? segment : drop_in;
        }
    }
    return 0;
}

__attribute__((noinline)) void set_stepping(bool is_on) {
    const auto flags = __builtin_ia32_readeflags_u64() & ~TRAP_FLAG;
    __builtin_ia32_writeeflags_u64(is_on ? flags | TRAP_FLAG : flags);
}

Tally total;
int unsafe_calls;

template <typename Call> void measure(const char *name, Call call) {
    tally = {0, 0, -1};
    is_traced = true;
    set_stepping(true);
    const cudaError_t code = call();
    set_stepping(false);
    is_traced = false;
    if (tally.system_call >= 0 || tally.longest > MOST_INSTRUCTIONS || code != cudaSuccess) {
        std::cerr << name << " gives " << code << ", with " << tally.longest
                  << " unnoticed instructions and system call " << tally.system_call << '\n';
        ++unsafe_calls;
    }
    total = {total.visits + tally.visits, std::max(total.longest, tally.longest), 0};
}

#define MEASURE(call) measure(#call, [&] { return call; })

__device__ int counter;
__global__ void count() { ++counter; }

void make_calls() {
    void *memory = nullptr, *pinned = nullptr, *pooled = nullptr;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaFuncAttributes attributes{};
    int value = 0;
    const auto *kernel = reinterpret_cast<const void *>(count);
    MEASURE(cudaSetDevice(0));
    MEASURE(cudaGetDevice(&value));
    MEASURE(cudaDeviceGetAttribute(&value, cudaDevAttrWarpSize, 0));
    MEASURE(cudaMalloc(&memory, 64));
    MEASURE(cudaMallocHost(&pinned, 64));
    MEASURE(cudaStreamCreate(&stream));
    MEASURE(cudaEventCreate(&event));
    MEASURE(cudaMallocAsync(&pooled, 64, stream));
    MEASURE(cudaMemset(memory, 0, 64));
    MEASURE(cudaLaunchKernel(kernel, 1, 1, nullptr, 0, stream));
    MEASURE(cudaFuncGetAttributes(&attributes, kernel));
    MEASURE(cudaMemcpyToSymbol(counter, &value, sizeof value));
    MEASURE(cudaMemcpyAsync(pinned, memory, 64, cudaMemcpyDefault, stream));
    MEASURE(cudaEventRecord(event, stream));
    MEASURE(cudaEventSynchronize(event));
    MEASURE(cudaEventQuery(event));
    MEASURE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    MEASURE(cudaLaunchKernel(kernel, 1, 1, nullptr, 0, stream));
    MEASURE(cudaStreamEndCapture(stream, &graph));
    MEASURE(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    MEASURE(cudaGraphLaunch(executable, stream));
    MEASURE(cudaFreeAsync(pooled, stream));
    MEASURE(cudaStreamSynchronize(stream));
    MEASURE(cudaMemcpy(&value, memory, sizeof value, cudaMemcpyDefault));
    MEASURE(cudaDeviceSynchronize());
    MEASURE(cudaGraphExecDestroy(executable));
    MEASURE(cudaGraphDestroy(graph));
    MEASURE(cudaEventDestroy(event));
    MEASURE(cudaStreamDestroy(stream));
    MEASURE(cudaFreeHost(pinned));
    MEASURE(cudaFree(memory));
    MEASURE(cudaGetLastError());
}

} // namespace

int main() {
    dl_iterate_phdr(note_code, nullptr);
    struct sigaction action{};
    action.sa_sigaction = step;
    action.sa_flags = SA_SIGINFO;
    OK(sigaction(SIGTRAP, &action, nullptr));
    action.sa_sigaction = note_touch;
    OK(sigaction(SIGSEGV, &action, nullptr));

    // As the runtime starts, version 13 makes one long visit. docs/drop-in.md lists it as open.
    OK(cudaSetDevice(0));

    // The first calls of each kind, a new thread's, and the first after a recovery.
    make_calls();
    std::thread(make_calls).join();
    int version = 0;
    OK(cudaRuntimeGetVersion(&version));
    // Older runtimes load modules without passing the gate, so those are not carried.
    if (version >= 12000) {
        OK(relight_recover_with(RELIGHT_FORCE));
        make_calls();
    }

    std::cout << "runtime " << version << ": " << total.visits << " visits, with at most "
              << total.longest << " unnoticed instructions in a row\n";
    EXPECT(total.visits > 0, true);
    EXPECT(unsafe_calls, 0);
}
