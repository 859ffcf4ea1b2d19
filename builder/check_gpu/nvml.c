/* Stands in for libnvidia-ml.so.1. STAND_IN_GPUS is "count major.minor MiB name".
   A name with "MIG" in it is a slice, as a container sees one. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, DRIVER_NOT_LOADED = 9 };
enum { SLICE = 1000 };

static unsigned count;
static int major, minor;
static unsigned long long mebibytes;
static char name[64];

int nvmlInit(void) {
    const char *gpus = getenv("STAND_IN_GPUS");
    int read = gpus ? sscanf(gpus, "%u %d.%d %llu %63[^\n]", &count, &major, &minor, &mebibytes, name) : 0;
    return read == 5 ? SUCCESS : DRIVER_NOT_LOADED;
}
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "stand-in NVML error"; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    *out = count;
    return SUCCESS;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index + 1;
    return index < count ? SUCCESS : INVALID_ARGUMENT;
}
int nvmlDeviceGetName(uintptr_t device, char *out, unsigned room) {
    snprintf(out, room, "%s", name);
    return SUCCESS;
}
int nvmlDeviceGetUUID(uintptr_t device, char *out, unsigned room) {
    snprintf(out, room, "GPU-00000000-0000-0000-0000-%012u", (unsigned)device);
    return SUCCESS;
}
int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *out_major, int *out_minor) {
    *out_major = major;
    *out_minor = minor;
    return SUCCESS;
}
int nvmlDeviceGetMigMode(uintptr_t device, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return strstr(name, "MIG") ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t device, unsigned index, uintptr_t *slice) {
    *slice = SLICE;
    return strstr(name, "MIG") ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMemoryInfo(uintptr_t device, unsigned long long total_free_used[3]) {
    if (strstr(name, "MIG") && device != SLICE) return NO_PERMISSION;
    const char *taken = getenv("STAND_IN_TAKEN_MIB");
    total_free_used[0] = mebibytes << 20;
    total_free_used[2] = taken ? strtoull(taken, NULL, 10) << 20 : 0;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return SUCCESS;
}
