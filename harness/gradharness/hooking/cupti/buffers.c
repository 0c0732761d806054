// CUPTI's two buffer callbacks, and a queue of the buffers it has filled. See buffers.py.

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct Buffer {
    uint64_t records[BUFFER_BYTES / 8];  // first, so that their address is the buffer's
    size_t used;
    struct Buffer *next;
} Buffer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer *first, **end = &first;

void lend(Buffer **buffer, size_t *size, size_t *most_records) {
    *buffer = malloc(sizeof(Buffer));
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

void collect(void *context, uint32_t stream, Buffer *buffer, size_t size, size_t used) {
    if (!buffer) return;
    buffer->used = used;
    buffer->next = NULL;
    pthread_mutex_lock(&lock);
    *end = buffer;
    end = &buffer->next;
    pthread_mutex_unlock(&lock);
}

// The oldest filled buffer, which the caller must release; or null.
Buffer *take(size_t *used) {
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

void release(Buffer *buffer) { free(buffer); }
