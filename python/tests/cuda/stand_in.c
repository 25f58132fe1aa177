/* Takes the place of CUDA's runtime, so that torch's own allocators, streams and pinning run on a
   machine with no GPU. test_device.py builds it, and loads it with LD_PRELOAD.

   The device's memory is ordinary memory. Kernels do nothing, so tests may use only copies. It
   models three things, which it cannot show to be true of hardware:

   - A copy on a stream other than the default one waits until something synchronizes with it.
   - A copy from pageable memory reads its source at once, and one from pinned memory when it runs.
   - Once a process has used CUDA, every call fails in its forked children. */

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What the tests read and set. */
long stand_in_registered_bytes, stand_in_most_registered_bytes, stand_in_direct_copies;
long stand_in_registrations_left = 1000;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t user;
static __thread cudaError_t last_error;

static bool is_forked(void) {
    __sync_val_compare_and_swap(&user, 0, getpid());
    return user != getpid();
}

/* Defines one of the runtime's calls. Its body runs under the lock, and may set `error`. */
#define CALL(signature, ...)                                                                       \
    cudaError_t signature {                                                                        \
        cudaError_t error = is_forked() ? cudaErrorInitializationError : cudaSuccess;              \
        if (!error) {                                                                              \
            pthread_mutex_lock(&lock);                                                             \
            __VA_ARGS__;                                                                           \
            pthread_mutex_unlock(&lock);                                                           \
        }                                                                                          \
        return error ? last_error = error : error;                                                 \
    }

/* Memory */

enum Kind { PAGEABLE, DEVICE, PINNED, REGISTERED };

static struct Region {
    char *start;
    size_t size;
    enum Kind kind;
    struct Region *next;
} *regions;

static struct Region **link_to(const void *address) {
    struct Region **link = &regions;
    while (*link && (size_t)((char *)address - (*link)->start) >= (*link)->size)
        link = &(*link)->next;
    return link;
}

static enum Kind kind_of(const void *address) {
    struct Region *region = *link_to(address);
    return region ? region->kind : PAGEABLE;
}

static void *remember(void *start, size_t size, enum Kind kind) {
    struct Region *region = malloc(sizeof *region);
    *region = (struct Region){start, size, kind, regions};
    regions = region;
    return start;
}

/* Returns its size, or zero if there was no such region. */
static size_t forget(void *start) {
    struct Region **link = link_to(start), *region = *link;
    size_t size = region ? region->size : 0;
    if (region)
        *link = region->next;
    free(region);
    return size;
}

static void *allocate(size_t size, enum Kind kind) {
    return remember(aligned_alloc(512, (size + 512) / 512 * 512), size, kind);
}

/* Streams. The copies that wait on any of them are in one list, oldest first. */

static struct Copy {
    cudaStream_t stream;
    long number;
    void *to;
    const void *from;
    size_t size;
    enum Kind source;
    struct Copy *next;
} *waiting;
static long copies_so_far;

/* A point in a stream: all its copies up to this number. */
struct CUevent_st {
    cudaStream_t stream;
    long number;
};

#define EVERY_STREAM ((cudaStream_t)-1)

static void run_up_to(cudaStream_t stream, long number) {
    for (struct Copy **link = &waiting, *copy; (copy = *link);) {
        if (copy->number > number || (stream != EVERY_STREAM && copy->stream != stream)) {
            link = &copy->next;
            continue;
        }
        if (kind_of(copy->from) != copy->source) {
            fputs("a copy's source was freed or unregistered before it ran\n", stderr);
            abort();
        }
        memmove(copy->to, copy->from, copy->size);
        *link = copy->next;
        free(copy);
    }
}

static void begin_copy(void *to, const void *from, size_t size, cudaStream_t stream) {
    struct Copy **end = &waiting;
    while (*end)
        end = &(*end)->next;
    *end = malloc(sizeof **end);
    **end = (struct Copy){stream, ++copies_so_far, to, from, size, kind_of(from), NULL};
    stand_in_direct_copies += kind_of(from) == REGISTERED;
    if (!stream || kind_of(from) == PAGEABLE || kind_of(to) == PAGEABLE)
        run_up_to(stream, copies_so_far);
}

static bool has_passed(cudaEvent_t event) {
    for (struct Copy *copy = waiting; copy; copy = copy->next)
        if (copy->stream == event->stream && copy->number <= event->number)
            return false;
    return true;
}

/* The runtime's calls */

CALL(cudaMalloc(void **start, size_t size), *start = allocate(size, DEVICE))
CALL(cudaHostAlloc(void **start, size_t size, unsigned flags), *start = allocate(size, PINNED))
CALL(cudaFree(void *start), run_up_to(EVERY_STREAM, copies_so_far), forget(start), free(start))
CALL(cudaFreeHost(void *start), run_up_to(EVERY_STREAM, copies_so_far), forget(start), free(start))

CALL(cudaHostRegister(void *start, size_t size, unsigned flags), {
    if (--stand_in_registrations_left < 0 || kind_of(start) != PAGEABLE) {
        error = cudaErrorInvalidValue;
    } else {
        remember(start, size, REGISTERED);
        if ((stand_in_registered_bytes += size) > stand_in_most_registered_bytes)
            stand_in_most_registered_bytes = stand_in_registered_bytes;
    }
})
CALL(cudaHostUnregister(void *start), stand_in_registered_bytes -= forget(start))

CALL(cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address), {
    enum Kind kind = kind_of(address);
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (kind != PAGEABLE)
        found->type = kind == DEVICE ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
})

CALL(cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind way, cudaStream_t on),
     begin_copy(to, from, size, on))
CALL(cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority),
     *stream = malloc(1))
CALL(cudaStreamSynchronize(cudaStream_t stream), run_up_to(stream, copies_so_far))
CALL(cudaDeviceSynchronize(void), run_up_to(EVERY_STREAM, copies_so_far))

CALL(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags), *event = calloc(1, sizeof **event))
CALL(cudaEventRecord(cudaEvent_t event, cudaStream_t stream),
     *event = (struct CUevent_st){stream, copies_so_far})
CALL(cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags),
     *event = (struct CUevent_st){stream, copies_so_far})
CALL(cudaEventQuery(cudaEvent_t event), error = has_passed(event) ? cudaSuccess : cudaErrorNotReady)
CALL(cudaEventSynchronize(cudaEvent_t event), run_up_to(event->stream, event->number))
CALL(cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags),
     run_up_to(event->stream, event->number))
CALL(cudaEventDestroy(cudaEvent_t event), free(event))

/* What torch asks as it starts, or does with no effect here. There is one device. */

CALL(cudaGetDeviceCount(int *count), *count = 1)
CALL(cudaGetDevice(int *device), *device = 0)
CALL(cudaSetDevice(int device), error = device ? cudaErrorInvalidDevice : cudaSuccess)
CALL(cudaGetDeviceProperties(struct cudaDeviceProp *found, int device),
     *found = (struct cudaDeviceProp){"none", .totalGlobalMem = 1L << 34, .major = 9, .warpSize = 32,
                                      .multiProcessorCount = 1, .maxThreadsPerBlock = 1024,
                                      .maxThreadsPerMultiProcessor = 1024,
                                      .maxGridSize = {1 << 30, 1 << 15, 1 << 15}})
CALL(cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device), *value = 0)
CALL(cudaDeviceGetStreamPriorityRange(int *least, int *greatest), *least = 0, *greatest = -1)
CALL(cudaMemGetInfo(size_t *unused, size_t *total), *unused = *total = 1L << 34)
CALL(cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status),
     *status = cudaStreamCaptureStatusNone)
CALL(cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                              unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                              const cudaGraphEdgeData **edges, size_t *count),
     *status = cudaStreamCaptureStatusNone)
CALL(cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode))
CALL(cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
CALL(__cudaLaunchKernel(void))
CALL(__cudaGetKernel(void **kernel, void *function), *kernel = function)
CALL(__cudaPushCallConfiguration(void))
CALL(__cudaPopCallConfiguration(void))

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* The driver's calls, which torch finds by name. */

CALL(cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active), *flags = 0, *is_active = 1)
CALL(cuCtxGetCurrent(void **context), *context = &user)

static int any_other_call(void) { return cudaErrorNotSupported; }

CALL(cudaGetDriverEntryPointByVersion(const char *name, void **call, unsigned version,
                                      unsigned long long flags,
                                      enum cudaDriverEntryPointQueryResult *result), {
    if (!(*call = dlsym(RTLD_DEFAULT, name)))
        *call = any_other_call;
    if (result)
        *result = cudaDriverEntryPointSuccess;
})
