// CUPTI's callback for calls to the driver, and a count of the threads inside it. See gate.py.

#include <stdatomic.h>
#include <stdint.h>

enum { ENTER };

typedef struct {  // CUpti_CallbackData
    int site;
    const char *function;
    const void *unused[4];
    uint32_t context_id;
    uint64_t *scratch;
    uint32_t id;
} Call;

typedef void Listener(uint32_t id, const char *function);

static _Atomic(Listener *) current;
static atomic_int threads;

void called(void *user, int domain, uint32_t kind, const Call *call) {
    if (call->site != ENTER) return;
    threads++;  // first, so that whoever takes the listener away then sees this thread
    Listener *listener = current;
    if (listener) listener(call->id, call->function);
    threads--;
}

void admit_to(Listener *listener) { current = listener; }

int inside(void) { return threads; }
