// What the header promises, on the simulator. It is given the text of ptx/faults.ptx.

#include <assert.h>
#include <string.h>

#include "relight.h"

static void says(RelightStatus found, RelightStatus expected, const char *part) {
    assert(found == expected);
    assert(strstr(relight_last_message(), part));
}

static void bad_input_is_refused(const RelightDriver *driver, const RelightContext *context) {
    RelightDriver *absent = NULL;
    RelightContext *other = NULL;
    RelightBuffer *buffer = NULL;
    RelightStream *stream = NULL;
    RelightModule *module = NULL;
    char byte = 0;
    says(relight_driver_load("/no/such/\xFF", &absent), RELIGHT_NOT_LOADED, "/no/such/");
    says(relight_context_create(NULL, 0, 0, &other), RELIGHT_INVALID, "`driver` is null");
    says(relight_context_create(driver, 0, 0, NULL), RELIGHT_INVALID, "`out` is null");
    says(relight_context_create(driver, 9, 0, &other), RELIGHT_INVALID, "no kind 9");
    says(relight_context_create(driver, 0, 7, &other), RELIGHT_INVALID, "no GPU 7");
    says(relight_context_borrow(driver, NULL, &other), RELIGHT_INVALID, "null");
    says(relight_module_load(context, "x", SIZE_MAX, &module), RELIGHT_INVALID, "real length");
    says(relight_module_load(context, NULL, 0, &module), RELIGHT_INVALID, "empty");
    says(relight_buffer_alloc(context, (size_t)1 << 45U, &buffer), RELIGHT_REFUSED, "OUT_OF_MEMORY");
    assert(relight_last_code() == 2 && !absent && !other && !module && !buffer);

    assert(!relight_buffer_alloc(context, 8, &buffer) && !relight_stream_create(context, &stream));
    says(relight_buffer_read(stream, buffer, SIZE_MAX, &byte, 1), RELIGHT_INVALID, "no part");
    says(relight_buffer_write(stream, buffer, 0, NULL, 1), RELIGHT_INVALID, "`from` is null");
    says(relight_launch(stream, NULL, NULL, NULL, 0), RELIGHT_INVALID, "`function` is null");
    assert(relight_context_is_healthy(context) && !relight_context_is_healthy(NULL));
    relight_buffer_free(buffer);
    relight_stream_free(stream);
    relight_stream_free(NULL);
}

static void durable_memory_outlives_a_kill(const RelightContext *context, const char *ptx) {
    RelightDurable *durable = NULL;
    RelightBuffer *buffer = NULL;
    RelightStream *stream = NULL;
    RelightModule *module = NULL;
    RelightFunction *hang = NULL;
    char text[5] = "";
    assert(!relight_durable_create(context, 16, &durable));
    says(relight_durable_attach(durable, context, 4, &buffer), RELIGHT_INVALID, "flags 0x4");
    assert(!relight_durable_attach(durable, context, 0, &buffer));
    assert(!relight_stream_create(context, &stream));
    assert(!relight_buffer_write(stream, buffer, 8, "kept", 5));
    assert(!relight_module_load(context, ptx, strlen(ptx), &module));
    assert(!relight_function_get(module, "fault_hang", &hang));

    const uint64_t values[] = {relight_buffer_address(buffer), 4000000000};
    const RelightArgument arguments[] = {{&values[0], 8}, {&values[1], 8}};
    const RelightShape shape = {.grid = {1, 1, 1}, .block = {1, 1, 1}};
    says(relight_launch(stream, hang, &shape, arguments, 1), RELIGHT_INVALID, "it takes [8, 8]");
    assert(!relight_launch(stream, hang, &shape, arguments, 2));
    relight_set_time_limit(20);
    says(relight_buffer_read(stream, buffer, 8, text, 5), RELIGHT_KILLED, "killed");
    relight_set_time_limit(RELIGHT_FOREVER);
    says(relight_stream_wait(stream, RELIGHT_FOREVER), RELIGHT_LOST, "fault_hang");
    assert(!relight_context_recover(context) && relight_durable_is_suspect(durable));
    says(relight_stream_wait(stream, 0), RELIGHT_STALE, "torn down");
    relight_module_free(module);
    relight_function_free(hang);
    relight_buffer_free(buffer);
    relight_stream_free(stream);

    relight_durable_clear_suspect(durable);
    assert(!relight_durable_attach(durable, context, RELIGHT_ATTACH_READ_ONLY, &buffer));
    assert(!relight_stream_borrow(context, NULL, &stream));
    assert(!relight_buffer_read(stream, buffer, 8, text, 5) && strcmp(text, "kept") == 0);
    assert(relight_buffer_address(buffer) == values[0] && !relight_durable_is_suspect(durable));
    says(relight_buffer_write(stream, buffer, 0, text, 1), RELIGHT_INVALID, "read-only");
    relight_durable_free(durable);
    relight_buffer_free(buffer);
    relight_stream_free(stream);
}

int main(int argc, char **argv) {
    RelightDriver *driver = NULL;
    RelightContext *context = NULL;
    uint32_t devices = 0;
    assert(argc == 2 && !relight_driver_simulated(&driver));
    assert(!relight_driver_device_count(driver, &devices) && devices == 1);
    assert(!relight_context_create(driver, RELIGHT_PRIVATE, 0, &context));
    bad_input_is_refused(driver, context);
    relight_driver_free(driver);
    durable_memory_outlives_a_kill(context, argv[1]);
    relight_context_free(context);
    return 0;
}
