// Devices, their properties, errors, settings and counters.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "driver.h"

namespace standin {
namespace {

thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess, described_error = cudaSuccess;
thread_local std::string description;

struct Logs {
    std::mutex mutex;
    std::atomic<int> kernel_readers = 0;
    std::string kernels, communicators;
};

int device_count() {
    int count = installed_devices();
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return count;
    if (!*visible || *visible == '-') return 0;
    return std::min<int>(count, 1 + std::count(visible, visible + strlen(visible), ','));
}

int driver_version() { return setting("STANDIN_DRIVER", CUDART_VERSION); }

size_t value_limit() {
    static size_t limit = setting("STANDIN_VALUE_LIMIT", 0);
    return limit;
}

const char* snapshot(const std::string& log) {
    thread_local std::string copy;
    std::lock_guard lock(immortal<Logs>().mutex);
    return (copy = log).c_str();
}

}  // namespace

Counters counters;
std::atomic<bool> values_enabled = true;

long setting(const char* name, long fallback) {
    const char* text = getenv(name);
    return text && *text ? atof(text) : fallback;
}

int installed_devices() { return std::min<long>(setting("STANDIN_GPUS", 8), MAX_DEVICES); }
int current_device() { return selected_device; }

size_t device_size() {
    static size_t bytes = setting("STANDIN_MIB", 81000) << 20;
    return bytes;
}

cudaError_t fail(cudaError_t error, std::string message) {
    description = std::move(message);
    return last_error = described_error = error;
}

bool has_value_limit() { return value_limit() > 0; }

bool exceeds_value_limit(Contents contents, size_t bytes) {
    constexpr size_t INTEGER_LIMIT = 64 << 20;  // token ids and lengths steer the host code
    if (!has_value_limit()) return false;
    if (contents == Contents::integers) return bytes > std::max(value_limit(), INTEGER_LIMIT);
    return contents == Contents::bfloat16 || bytes > value_limit();
}

void count_kernel(const char* name, dim3 grid) {
    counters.kernels++;
    auto& logs = immortal<Logs>();
    if (!logs.kernel_readers) return;
    std::lock_guard lock(logs.mutex);
    for (unsigned size : {grid.x, grid.y, grid.z}) logs.kernels += std::to_string(size) + " ";
    logs.kernels += std::string(name) + "\n";
}

void count_communicator(int size) {
    std::lock_guard lock(immortal<Logs>().mutex);
    immortal<Logs>().communicators += std::to_string(size) + " ";
}

extern "C" {

// For tests/standin/__init__.py.
const Counters* standin_counters() { return &counters; }
const char* standin_communicator_sizes() { return snapshot(immortal<Logs>().communicators); }
const char* standin_kernel_log() { return snapshot(immortal<Logs>().kernels); }
bool standin_enable_values(bool enabled) { return values_enabled.exchange(enabled); }

void standin_add_kernel_readers(int change) {
    auto& logs = immortal<Logs>();
    std::lock_guard lock(logs.mutex);
    if ((logs.kernel_readers += change) == 0) logs.kernels.clear();
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
    if (error == cudaSuccess) return "no error";
    // A function that is missing here reaches NVIDIA's runtime, which finds no driver.
    return error == described_error ? description.c_str() : "the stand-in driver lacks this function";
}

cudaError_t cudaGetDeviceCount(int* count) {
    if (driver_version() < CUDART_VERSION / 1000 * 1000)
        return fail(cudaErrorInsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version");
    *count = device_count();
    return *count ? cudaSuccess : fail(cudaErrorNoDevice, "no CUDA-capable device is detected");
}

cudaError_t cudaGetDevice(int* device) {
    *device = selected_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice, "invalid device ordinal");
    selected_device = device;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = driver_version();
    return cudaSuccess;
}

// The figures are those of an H100, an A100 and a T4.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    static int sm = setting("STANDIN_SM", 90);
    auto& p = *properties = {};
    snprintf(p.name, sizeof p.name, "Stand-in sm_%d", sm);
    p.uuid.bytes[15] = p.pciBusID = device;
    p.major = sm / 10;
    p.minor = sm % 10;
    p.totalGlobalMem = device_size();
    p.multiProcessorCount = sm >= 90 ? 132 : sm >= 80 ? 108 : 40;
    p.maxThreadsPerMultiProcessor = sm >= 80 ? 2048 : 1024;
    p.maxBlocksPerMultiProcessor = sm >= 80 ? 32 : 16;
    p.sharedMemPerBlock = 48 << 10;
    p.sharedMemPerBlockOptin = (sm >= 90 ? 227 : sm >= 80 ? 163 : 64) << 10;
    p.sharedMemPerMultiprocessor = p.sharedMemPerBlockOptin + (sm >= 80 ? 1024 : 0);
    p.l2CacheSize = (sm >= 90 ? 50 : sm >= 80 ? 40 : 4) << 20;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.warpSize = 32;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = INT32_MAX;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.unifiedAddressing = p.hostRegisterSupported = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    cudaDeviceProp p;
    cudaGetDeviceProperties(&p, device);
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
        case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
        case cudaDevAttrMaxGridDimY: *value = p.maxGridSize[1]; break;
        case cudaDevAttrMaxGridDimZ: *value = p.maxGridSize[2]; break;
        case cudaDevAttrWarpSize: *value = p.warpSize; break;
        default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    return cudaSuccess;
}

// torch finds most of the driver's functions this way, and insists on some that it never calls.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    CUresult (*unsupported)() = [] { return CUDA_ERROR_NOT_SUPPORTED; };
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(unsupported);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// A grouped matmul on Hopper describes its operands with this, and prints a page of text if that fails.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    return CUDA_SUCCESS;
}

// Only NVIDIA's own libraries call this. When it fails, NVRTC works as on a machine with no GPU.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = cudaGetErrorString(cudaError_t(error));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = reinterpret_cast<CUcontext>(&selected_device);  // torch only checks that there is one
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace standin
