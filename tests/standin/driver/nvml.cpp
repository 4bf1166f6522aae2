// NVML. torch counts devices through it, because that leaves a process free to fork.
// Each function declares only the arguments that it reads.
#include "driver.h"

namespace standin {

constexpr int SUCCESS = 0, NOT_SUPPORTED = 3;

extern "C" {

int nvmlInit() { return SUCCESS; }
int nvmlInit_v2() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2() { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

// The caller's state stays "not supported".
int nvmlDeviceGetGpuFabricInfoV() { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = installed_devices();
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
    *count = 0;
    return SUCCESS;
}

}  // extern "C"
}  // namespace standin
