// cuBLAS. A product counts as one kernel. Each function declares only the arguments that it reads.
#include "driver.h"

namespace standin {
namespace {

constexpr int SUCCESS = 0, EXECUTION_FAILED = 13;

struct Handle {
    cudaStream_t stream = nullptr;
};

int multiply(const char* name, cudaStream_t stream) {
    counters.matmuls++;
    if (current_operation) current_operation->used_cublas = true;
    return launch(name, {}, stream) ? EXECUTION_FAILED : SUCCESS;
}

}  // namespace

#define PRODUCT(name) \
    int name(Handle* handle) { return multiply(#name, handle->stream); }
#define IGNORED(name) \
    int name() { return SUCCESS; }
#define DESCRIPTOR(name)               \
    int name##Create(void** result) {  \
        *result = &immortal<Handle>(); \
        return SUCCESS;                \
    }                                  \
    IGNORED(name##SetAttribute)        \
    IGNORED(name##Destroy)

extern "C" {

int cublasCreate_v2(Handle** handle) {
    // It allocates, so the first product of a thread cannot be captured.
    if (forbid_during_capture("cublasCreate")) return EXECUTION_FAILED;
    *handle = new Handle;
    return SUCCESS;
}

int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
    handle->stream = stream;
    return SUCCESS;
}

int cublasGetMathMode(Handle*, int* mode) {
    *mode = 0;
    return SUCCESS;
}

int cublasGetPointerMode_v2(Handle* handle, int* mode) { return cublasGetMathMode(handle, mode); }

IGNORED(cublasDestroy_v2)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetSmCountTarget)
IGNORED(cublasSetWorkspace_v2)

PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasDotEx)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)

DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatmulPreference)
DESCRIPTOR(cublasLtMatrixLayout)

using Unused = const void*;

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int, Unused,
                                   int* found) {
    *found = 1;
    return SUCCESS;
}

int cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                   Unused, Unused, Unused, size_t, cudaStream_t stream) {
    return multiply("cublasLtMatmul", stream);
}

}  // extern "C"
}  // namespace standin
