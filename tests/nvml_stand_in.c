/* Two GPUs, the first 11% busy and the second 87%. $NVML_MODE makes calls fail as real drivers do. */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NO_DRIVER = 9 };

static int mode(const char *name) { return getenv("NVML_MODE") && !strcmp(getenv("NVML_MODE"), name); }

int nvmlInitWithFlags(unsigned flags) { return mode("no-driver") ? NO_DRIVER : SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) {
    *handle = 1 + (mode("reordered") ? 1 - index : index);
    return mode("forbidden") && index == 0 ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) { *handle = 3; return SUCCESS; }

int nvmlDeviceGetUUID(size_t handle, char *text, unsigned size) {
    strncpy(text, handle == 1 ? "GPU-aaaa-1111" : "GPU-bbbb-2222", size);
    return SUCCESS;
}

int nvmlDeviceGetName(size_t handle, char *text, unsigned size) {
    strncpy(text, handle == 1 ? "NVIDIA Small" : handle == 2 ? "NVIDIA Large" : "NVIDIA Large MIG 1g", size);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(size_t handle, unsigned *rates) {
    rates[0] = mode("zero") ? 0 : handle == 1 ? 11 : 87;
    rates[1] = 0;
    return mode("unsupported") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long *memory) {
    memory[0] = 8000, memory[1] = 8000 - 1000 * handle, memory[2] = 1000 * handle;
    return mode("unsupported") ? NOT_SUPPORTED : SUCCESS;
}
