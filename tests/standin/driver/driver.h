// What the parts of the stand-in driver share with each other and with values.cpp.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace standin {

// For state that torch's threads and exit handlers use after static destructors have run.
template <typename T>
T& immortal() {
    static T* instance = new T;
    return *instance;
}

// Devices and errors.
constexpr int MAX_DEVICES = 64;
long setting(const char* name, long fallback);
int installed_devices();
int current_device();
size_t device_size();
cudaError_t fail(cudaError_t error, std::string message);

// Counters. tests/standin/__init__.py reads them in this order.
struct Counters {
    std::atomic<int64_t> kernels, matmuls, waits, captures, replays, links;
    std::atomic<int64_t> device_bytes, peak_device_bytes, pinned_bytes, peak_pinned_bytes;
};
extern Counters counters;
void count_kernel(const char* name, dim3 grid = {});
void count_communicator(int size);

// Memory.
enum class Memory { pageable, pinned, device };
Memory memory_at(const void* address);
bool charge(int device, int64_t bytes);  // false if it does not fit; negative bytes are a refund
bool charges_overheads();

// Values.
enum class Contents { bfloat16, integers, other };
extern std::atomic<bool> values_enabled;
bool has_value_limit();
bool exceeds_value_limit(Contents contents, size_t bytes);

// The torch operator that this thread is running. If it launches a kernel, values.cpp computes it.
struct Operation {
    bool launched = false;
    bool used_cublas = false;
    bool over_limit = false;
    cudaStream_t stream = nullptr;
};
extern thread_local Operation* current_operation;
cudaError_t launch(const char* name, dim3 grid, cudaStream_t stream);

// Streams and graphs.
using Work = std::function<cudaError_t()>;
bool is_capturing(cudaStream_t stream);
// Runs the work now or, if the stream is capturing, at each replay. It touches the given addresses.
cudaError_t submit(cudaStream_t stream, const std::vector<const void*>& addresses, Work work);
cudaError_t forbid_during_capture(const char* action);
cudaError_t invalidate_capture(cudaStream_t stream, const char* action);
void count_blocking_copy();
void note_freed(const void* address, size_t bytes);

}  // namespace standin
