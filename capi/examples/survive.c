// A kernel faults, and the same process goes on. Pass --sim to use the simulated driver.

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "relight.h"

// *out = value
static const char PTX[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry work_put(.param .u64 out, .param .u64 value) {\n"
    "    .reg .b64 %out, %value;\n"
    "    ld.param.u64 %out, [out];\n"
    "    ld.param.u64 %value, [value];\n"
    "    st.global.u64 [%out], %value;\n"
    "}\n";

// Has the kernel store 42 at `offset` in a buffer of one word, and prints that word.
static RelightStatus job(const RelightContext *context, uint64_t offset) {
    RelightStream *stream = NULL;
    RelightBuffer *buffer = NULL;
    RelightModule *module = NULL;
    RelightFunction *put = NULL;
    uint64_t value = 42;
    uint64_t found = 0;

    RelightStatus status = relight_stream_create(context, &stream);
    status = status ? status : relight_buffer_alloc(context, sizeof value, &buffer);
    status = status ? status : relight_module_load(context, PTX, sizeof PTX, &module);
    status = status ? status : relight_function_get(module, "work_put", &put);
    const uint64_t address = relight_buffer_address(buffer) + offset;
    const RelightArgument arguments[] = {{&address, sizeof address}, {&value, sizeof value}};
    const RelightShape shape = {.grid = {1, 1, 1}, .block = {1, 1, 1}};
    status = status ? status : relight_launch(stream, put, &shape, arguments, 2);
    status = status ? status : relight_stream_wait(stream, 2000);
    status = status ? status : relight_buffer_read(stream, buffer, 0, &found, sizeof found);
    if (status == RELIGHT_OK) {
        printf("The kernel stored %" PRIu64 ".\n", found);
    }

    relight_function_free(put);
    relight_module_free(module);
    relight_buffer_free(buffer);
    relight_stream_free(stream);
    return status;
}

int main(int argc, char **argv) {
    RelightDriver *driver = NULL;
    RelightContext *context = NULL;
    RelightAction action = RELIGHT_CONTINUE;

    RelightStatus status = argc > 1 && strcmp(argv[1], "--sim") == 0
                               ? relight_driver_simulated(&driver)
                               : relight_driver_load(NULL, &driver);
    if (relight_driver_is_simulated(driver)) {
        puts("This run is simulated.");
    }
    status = status ? status : relight_context_create(driver, RELIGHT_PRIVATE, 0, &context);
    status = status ? status : job(context, UINT64_C(1) << 40U);
    if (status == RELIGHT_LOST && relight_context_probe(context, &action) == RELIGHT_OK) {
        puts(relight_last_message());
        if (action == RELIGHT_NEW_DRIVER_COPY) {
            status = relight_context_recover(context);
        }
    }
    status = status ? status : job(context, 0);
    if (status != RELIGHT_OK) {
        (void)fprintf(stderr, "error: %s\n", relight_last_message());
    }

    relight_context_free(context);
    relight_driver_free(driver);
    return status != RELIGHT_OK;
}
