// Stands in for the driver, NVML, NVRTC, cuDNN and cuBLASLt. It counts memory and runs nothing, and what is read from
// it is zero. It has only functions that CUDA 12.0 and cuDNN 9.0 have. `FakeCuda::with` lists the settings.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUCCEEDS(name) int name() { return 0; }
#define MAKES(name) int name(void** handle) { return *handle = (void*)&mapped, 0; }

enum { NOT_READY = 600, OUT_OF_MEMORY = 2, NVML_NEEDS_ROOM = 7, CUDNN_INTEGER = 3, CUDNN_DESCRIPTOR = 15 };

static size_t mapped, context, kernels;
static int busy;

static long setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    return text ? atol(text) : otherwise;
}

static size_t total(void) { return (size_t)setting("FAKE_MIB", 8192) << 20; }
static size_t others(void) { return (size_t)setting("FAKE_OTHERS_MIB", 0) << 20; }
static size_t ours(void) { return mapped + context + kernels; }

static int note(const char* event) {
    FILE* log = fopen(getenv("FAKE_LOG"), "a");
    fprintf(log, "%s\n", event);
    return fclose(log);
}

// The driver.

int cuInit() { return setting("FAKE_INIT_ERROR", 0); }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER", 12000), 0; }
int cuGetErrorName(int error, const char** name) { return *name = "CUDA_ERROR_FAKE", 0; }
int cuGetErrorString(int error, const char** meaning) { return *meaning = "as the test asked", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* card, int ordinal) { return *card = ordinal, 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = total(), 0; }
int cuDevicePrimaryCtxRetain(void** handle) { return context = 300 << 20, *handle = &context, 0; }

int cuDevicePrimaryCtxGetState(int card, unsigned* flags, int* is_active) { return *is_active = context > 0, 0; }
int cuCtxSetLimit() { return note("a limit"); }

int cuDeviceGetName(char* name, int room) {
    snprintf(name, room, "%s", getenv("FAKE_NAME") ? getenv("FAKE_NAME") : "Fake card");
    return 0;
}

int cuDeviceGetUuid(unsigned char* uuid) {
    for (int i = 0; i < 16; i++) uuid[i] = 0x0f * i;
    return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
    enum { MAJOR = 75, MINOR = 76 };
    int arch = setting("FAKE_ARCH", 86);
    return *value = attribute == MAJOR ? arch / 10 : attribute == MINOR ? arch % 10 : 32, 0;
}

int cuMemGetInfo_v2(size_t* left, size_t* all) { return *all = total(), *left = total() - others() - ours(), 0; }
int cuMemGetAllocationGranularity(size_t* page) { return *page = 2 << 20, 0; }
int cuMemAddressReserve(uint64_t* base) { return *base = (uint64_t)1 << 44, 0; }
int cuMemCreate(uint64_t* handle, size_t bytes) { return others() + ours() + bytes > total() ? OUT_OF_MEMORY : 0; }
int cuMemMap(uint64_t address, size_t bytes) { return mapped += bytes, 0; }
int cuMemUnmap(uint64_t address, size_t bytes) { return mapped -= bytes, 0; }
int cuMemHostAlloc(void** data, size_t bytes) { return (*data = calloc(bytes, 1)) ? 0 : OUT_OF_MEMORY; }
int cuMemHostRegister_v2() { return setting("FAKE_LOCKS_PAGES", 1) ? note("locked") : OUT_OF_MEMORY; }
int cuMemFreeHost(void* data) { return free(data), 0; }
int cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes) { return memset(to, 0, bytes), 0; }

int cuMemSetAccess() {
    int is_refused = mapped >> 20 > setting("FAKE_RESIDENT_MIB", 1 << 30) || (busy && setting("FAKE_NEEDS_IDLE", 0));
    return is_refused ? note("not ready"), NOT_READY : 0;
}

// Loading kernels takes memory, as it does on a card.
int cuModuleLoadData(void** module) { return kernels = 48 << 20, *module = &kernels, 0; }
int cuModuleGetFunction(const char** function, void* module, const char* name) { return *function = strdup(name), 0; }
int cuFuncGetAttribute(int* shared_bytes) { return *shared_bytes = 48 << 10, 0; }
int cuLaunchKernelEx(void* config, const char* function) { return busy = 1, note(function); }
int cuLaunchCooperativeKernel(const char* function) { return cuLaunchKernelEx(NULL, function); }
int cuStreamBeginCapture_v2() { return note("captured"); }
int cuGraphLaunch() { return busy = 1, note("a graph"); }
int cuStreamSynchronize() { return busy = 0; }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 2, 0; }

MAKES(cuStreamCreate) MAKES(cuEventCreate)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuMemRelease) SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuStreamEndCapture) SUCCEEDS(cuGraphInstantiateWithFlags) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy)

// NVML, as in a container: it gives the host's process ids, and there another process has ours.

struct Process {
    unsigned id;
    uint64_t bytes;
    unsigned instances[2];
};

int nvmlDeviceGetHandleByUUID(const char* uuid, void** card) {
    return *card = &mapped, strcmp(uuid, "GPU-000f1e2d-3c4b-5a69-7887-96a5b4c3d2e1") ? 6 : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* card, unsigned* count, struct Process* processes) {
    struct Process all[] = {{getpid(), others()}, {getpid() + 1, setting("FAKE_NVML_COUNTS", 1) ? ours() : UINT64_MAX}};
    unsigned room = *count;
    *count = context ? 2 : 1;
    return room < *count ? NVML_NEEDS_ROOM : (memcpy(processes, all, *count * sizeof *all), 0);
}

SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlShutdown)

// The libraries. Each copy of this file is for the CUDA that it was built with.

int nvrtcVersion(int* major, int* minor) { return *major = CUDA, *minor = 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = 1, 0; }

MAKES(nvrtcCreateProgram)
SUCCEEDS(nvrtcCompileProgram) SUCCEEDS(nvrtcGetCUBIN) SUCCEEDS(nvrtcDestroyProgram) SUCCEEDS(nvrtcGetProgramLogSize)
SUCCEEDS(nvrtcGetProgramLog)

size_t cudnnGetVersion() { return CUDA < 12 ? 8900 : setting("FAKE_CUDNN", 91002); }
size_t cudnnGetCudartVersion() { return 1000 * CUDA; }
int cudnnBackendCreateDescriptor(int kind, void** descriptor) { return *descriptor = &mapped, 0; }
int cudnnBackendExecute() { return note("cuDNN"); }

// Every problem has one engine, with no notes, that needs no workspace.
int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t room, int64_t* count, int64_t* values) {
    if (type == CUDNN_INTEGER && room > 0) *values = 0;
    return *count = type == CUDNN_INTEGER || type == CUDNN_DESCRIPTOR, 0;
}

MAKES(cudnnCreate)
SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnGetLastErrorString) SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize) SUCCEEDS(cudnnBackendDestroyDescriptor)

size_t cublasLtGetVersion() { return 10000 * CUDA; }
size_t cublasLtGetCudartVersion() { return 1000 * CUDA; }

int cublasLtMatmulAlgoGetHeuristic(
    void* handle, void* operation, void* a, void* b, void* c, void* d, void* wishes, int room, void* found, int* count) {
    return *count = 1, 0;
}

MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtDestroy) SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
