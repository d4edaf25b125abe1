/* A test double of the CUDA driver and NCCL. Device memory is host memory, and ranks sum through
 * files in $DOUBLE_FOLDER. It ends the process at a call that NCCL's documentation forbids.
 * $DOUBLE_FAULT says what goes wrong on rank 1: init, call, later or hang. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { NCCL_SUM = 0, NCCL_FLOAT32 = 7, CUDA_NOT_READY = 600, POLLS_IN_PROGRESS = 3 };

typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { int follows_sum; } Event;
typedef struct { int has_waited; } Stream;

static __thread void *current_context;
static int device;
static struct {
    int is_live, is_finalized, ranks, polls_left, error, sums_done;
    /* The sum under way. */
    float *buffer;
    size_t len;
    Stream *stream;
} comm;

static void note(const char *call) { fprintf(stderr, "double %d: %s\n", device, call); }

static void require(int holds, const char *rule) {
    if (!holds) note(rule), abort();
}

static int has_fault(const char *name) {
    return device == 1 && strcmp(getenv("DOUBLE_FAULT"), name) == 0;
}

static const char *file_of(int rank) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%d-%d", getenv("DOUBLE_FOLDER"), comm.sums_done, rank);
    return path;
}

/* Finishes the sum under way if every rank has given its terms. */
static int try_to_sum(void) {
    for (int rank = 0; rank < comm.ranks; rank++)
        if (comm.error || access(file_of(rank), F_OK)) return 0;
    memset(comm.buffer, 0, comm.len * sizeof(float));
    for (int rank = 0; rank < comm.ranks; rank++) {
        FILE *file = fopen(file_of(rank), "rb");
        float term;
        for (size_t i = 0; i < comm.len && fread(&term, sizeof term, 1, file); i++)
            comm.buffer[i] += term;
        fclose(file);
    }
    comm.buffer = NULL, comm.sums_done++;
    return 1;
}

static void require_ready(void *handle) {
    require(handle == &comm && comm.is_live, "the communicator must be live");
    require(!comm.polls_left && !comm.error, "the last call must have succeeded");
    require(!comm.buffer && !comm.is_finalized, "the communicator must be idle");
}

int ncclGetUniqueId(Id *id) {
    note("id");
    for (int i = 0; i < 128; i++) id->bytes[i] = (char)(255 - i);
    return 0;
}

int ncclCommInitRankConfig(void **handle, int ranks, Id id, int rank, Config *config) {
    note("init");
    require(current_context && rank == device, "the rank's device must be current");
    require(id.bytes[0] == (char)255 && id.bytes[127] == (char)128, "the id must be rank 0's");
    require(config->magic == 0xcafebeef && config->size >= sizeof(Config), "a bad config");
    require(config->version >= 21400 && config->blocking == 0, "it must not block");
    *handle = &comm, comm.is_live = 1, comm.ranks = ranks, comm.polls_left = POLLS_IN_PROGRESS;
    comm.error = has_fault("init") ? SYSTEM_ERROR : 0;
    return IN_PROGRESS;
}

int ncclAllReduce(const float *terms, float *sums, size_t len, int type, int op, void *handle, Stream *stream) {
    note("sum");
    require_ready(handle);
    require(type == NCCL_FLOAT32 && op == NCCL_SUM, "it must be a sum of floats");
    require((uintptr_t)stream > 2 && stream->has_waited, "its own stream must wait for the terms");
    if (has_fault("call")) return INVALID_ARGUMENT;
    comm.buffer = sums, comm.len = len, comm.stream = stream, comm.polls_left = POLLS_IN_PROGRESS;
    stream->has_waited = 0;
    if (has_fault("hang") || has_fault("later")) return IN_PROGRESS;
    char unfinished[4200];
    snprintf(unfinished, sizeof unfinished, "%s.part", file_of(device));
    FILE *file = fopen(unfinished, "wb");
    fwrite(terms, sizeof(float), len, file), fclose(file), rename(unfinished, file_of(device));
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(void *handle, int *state) {
    require(handle == &comm && comm.is_live, "the communicator must be live");
    *state = comm.polls_left && --comm.polls_left ? IN_PROGRESS : comm.error;
    return 0;
}

int ncclCommFinalize(void *handle) {
    note("finalize");
    require_ready(handle);
    comm.is_finalized = 1, comm.polls_left = POLLS_IN_PROGRESS;
    return IN_PROGRESS;
}

int ncclCommDestroy(void *handle) {
    note("destroy");
    require(handle == &comm && comm.is_finalized && !comm.polls_left, "it must be finalized");
    return comm.is_live = 0;
}

int ncclCommAbort(void *handle) {
    note("abort");
    require(handle == &comm && comm.is_live, "the communicator must be live");
    comm.buffer = NULL;
    return comm.is_live = 0;
}

const char *ncclGetErrorString(int error) {
    static char text[32];
    snprintf(text, sizeof text, "error %d", error);
    return text;
}

const char *ncclGetLastError(void *handle) { return "made to fail"; }

/* For those who ask first, it is a driver without a card. */
int cuDeviceGetCount(int *count) { return *count = 0, 0; }
int cuDeviceGet(int *found, int ordinal) { return *found = device = ordinal, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 1, 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = &device, 0; }
int cuCtxGetCurrent(void **context) { return *context = current_context, 0; }
int cuCtxSetCurrent(void *context) { return current_context = context, 0; }
int cuStreamCreate(Stream **stream) { return *stream = calloc(1, sizeof(Stream)), 0; }
int cuEventCreate(Event **event) { return *event = calloc(1, sizeof(Event)), 0; }
int cuEventDestroy_v2(Event *event) { return free(event), 0; }

/* The handles up to 2 are the default streams. */
int cuStreamWaitEvent(Stream *stream) {
    if ((uintptr_t)stream > 2) stream->has_waited = 1;
    return 0;
}

/* A sum is on its stream only once its call is no longer in progress. */
int cuEventRecord(Event *event, Stream *stream) {
    event->follows_sum = comm.buffer && stream == comm.stream && !comm.polls_left;
    return 0;
}

int cuEventQuery(Event *event) {
    if (!event->follows_sum || !comm.buffer) return 0;
    if (has_fault("later")) comm.error = REMOTE_ERROR;
    return try_to_sum() ? 0 : CUDA_NOT_READY;
}

int cuMemAllocAsync(void **memory, size_t size) { return *memory = malloc(size), 0; }

int cuMemFreeAsync(void *memory) {
    require(!memory || memory != comm.buffer, "a sum's buffer must outlive it");
    return free(memory), 0;
}

int cuMemsetD8Async(void *memory, unsigned char byte, size_t size) { return memset(memory, byte, size), 0; }

#define COPY(name) int name(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
COPY(cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2)

#define CREATE(name) int name(void **handle) { return *handle = &device, 0; }
CREATE(cublasCreate_v2)
CREATE(curandCreateGenerator)

#define SUCCEED(name) int name(void) { return 0; }
SUCCEED(cuInit)
SUCCEED(cuCtxSynchronize)
SUCCEED(cuDevicePrimaryCtxRelease_v2)
SUCCEED(cuStreamSynchronize)
SUCCEED(cuStreamDestroy_v2)
SUCCEED(cublasSetStream_v2)
SUCCEED(cublasDestroy_v2)
SUCCEED(curandSetStream)
SUCCEED(curandSetPseudoRandomGeneratorSeed)
SUCCEED(curandDestroyGenerator)

int cuStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }

#define NEVER(name) int name(void) { return require(0, #name " is not in the double"), 1; }
NEVER(cuCtxDestroy_v2)
NEVER(cuGetErrorString)
NEVER(cuLaunchKernel)
NEVER(cuMemAlloc_v2)
NEVER(cuMemFree_v2)
NEVER(cuMemcpyPeerAsync)
NEVER(cuModuleGetFunction)
NEVER(cuModuleLoad)
NEVER(cuModuleLoadData)
NEVER(cuModuleUnload)
