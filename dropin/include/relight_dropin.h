// What relight's drop-in driver adds to libcuda.so.1. docs/drop-in.md says what survives a fault.
//
// Start the program with `relight run`. To link it without the drop-in, look the functions up with
// dlsym(RTLD_DEFAULT, ...), or define RELIGHT_DROPIN_WEAK first: they are then null when absent.
//
// A result of 0 means success. Any other is a CUresult, and relight_report() then names the cause
// and the next step. Any thread may call these, but not from a callback of the driver's.

#ifndef RELIGHT_DROPIN_H
#define RELIGHT_DROPIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef RELIGHT_DROPIN_WEAK
#define RELIGHT_DROPIN __attribute__((weak))
#else
#define RELIGHT_DROPIN
#endif

// Recover though something is alive that cannot be carried. That may then only be destroyed.
#define RELIGHT_ACCEPT_LOSS 1U
// Restart the driver even if nothing is wrong, once running work has finished.
#define RELIGHT_FORCE 2U

#define RELIGHT_REPORT_TEXT 0
#define RELIGHT_REPORT_JSON 1

#ifdef __cplusplus
extern "C" {
#endif

// Waits for running work, and if there is a fault brings back the handles and the memory. Returns 0
// once the canary has passed, or if nothing was wrong. After a failure the memory is still held,
// and a later attempt can work.
//
// Other threads may go on making CUDA calls, which wait until the recovery is over.
RELIGHT_DROPIN int relight_recover(void);

// The same, with the flags above.
RELIGHT_DROPIN int relight_recover_with(unsigned flags);

// Writes this thread's latest report, or the process's if it has had none, as snprintf would: it
// returns the whole length without the NUL, and writes nothing to a null buffer.
RELIGHT_DROPIN size_t relight_report(int format, char *buffer, size_t capacity);

// Returns 0, or the code of the fault that needs a recovery. It waits for no work.
RELIGHT_DROPIN int relight_health(void);

// Ends every kernel of the program, even while threads are blocked in the driver. Those get 702,
// as does every call until a recovery or a reset.
RELIGHT_DROPIN int relight_kill(void);

// Kills when a wait of any thread has lasted this long. 0 means no limit.
RELIGHT_DROPIN int relight_set_deadline_ms(uint64_t milliseconds);

#ifdef __cplusplus
}
#endif

#endif
