// The checks that the programs of the runtime API share.
#ifndef EXPECT_H
#define EXPECT_H

#define RELIGHT_DROPIN_WEAK
#include "relight_dropin.h"

#include <cstdlib>
#include <iostream>
#include <string>

#define EXPECT(value, wanted) expect((value), (wanted), #value, __LINE__)
#define OK(call) EXPECT(call, 0)

static void expect(long value, long wanted, const char *what, int line) {
    if (value != wanted) {
        std::cerr << "line " << line << ": " << what << " is " << value << ", not " << wanted << '\n';
        std::_Exit(1);
    }
}

static int read(const int *from) {
    int value = 0;
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&value, from, sizeof value, cudaMemcpyDefault));
    return value;
}

template <typename T> static T *allocate(size_t count) {
    T *memory = nullptr;
    OK(cudaMalloc(&memory, count * sizeof(T)));
    OK(cudaMemset(memory, 0, count * sizeof(T)));
    return memory;
}

static bool report_has(const char *part) {
    std::string text(relight_report(RELIGHT_REPORT_TEXT, nullptr, 0) + 1, '\0');
    relight_report(RELIGHT_REPORT_TEXT, text.data(), text.size());
    return text.find(part) != std::string::npos;
}

#endif
