// The three callbacks that CUPTI calls. callbacks.py compiles this file and says why it is in C.

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

// Buffers for activity records. Filled ones wait in a queue until Python reads them.

typedef struct Buffer {
    uint64_t records[BUFFER_BYTES / 8];  // first, so that their address is the buffer's
    size_t used;
    struct Buffer *next;
} Buffer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer *first, **end = &first;

void buffer_requested(Buffer **buffer, size_t *size, size_t *most_records) {
    *buffer = malloc(sizeof(Buffer));
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

void buffer_completed(void *context, uint32_t stream, Buffer *buffer, size_t size, size_t used) {
    if (!buffer) return;
    buffer->used = used;
    buffer->next = NULL;
    pthread_mutex_lock(&lock);
    *end = buffer;
    end = &buffer->next;
    pthread_mutex_unlock(&lock);
}

// Returns the oldest filled buffer, which the caller must release, or null.
Buffer *take_buffer(size_t *used) {
    pthread_mutex_lock(&lock);
    Buffer *buffer = first;
    if (buffer) {
        *used = buffer->used;
        first = buffer->next;
        if (!first) end = &first;
    }
    pthread_mutex_unlock(&lock);
    return buffer;
}

void release_buffer(Buffer *buffer) { free(buffer); }

// Driver calls. Each is forwarded to the listener as it starts.

enum { ENTER };

typedef struct {  // CUpti_CallbackData
    int site;
    const char *function;
    const void *unused[4];
    uint32_t context_id;
    uint64_t *scratch;
    uint32_t correlation_id;
} Call;

typedef void Listener(uint32_t correlation_id, const char *function);

static _Atomic(Listener *) current;
static atomic_int threads;

void driver_called(void *user, int domain, uint32_t kind, const Call *call) {
    if (call->site != ENTER) return;
    threads++;  // first, so that whoever removes the listener then sees this thread
    Listener *listener = current;
    if (listener) listener(call->correlation_id, call->function);
    threads--;
}

void set_listener(Listener *listener) { current = listener; }

int threads_inside(void) { return threads; }
