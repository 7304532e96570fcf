/* The simulated device's queue of work, and the part of NVML's interface that reports on it.
 *
 * Work is only a span of time, so the device takes no CPU. Each process has a device of its own. NVML shows two: the
 * first is that device, and the second is always idle. $NVML_MODE makes calls fail as real drivers' do. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KEPT = 1 << 16, SAMPLES = 60 };
static const double SAMPLING_PERIOD = 1.0 / 6; /* the shortest that NVML documents */

static struct { double start, end; } launched[KEPT];
static long launches;

double device_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

void device_wait_until(double moment) {
    struct timespec until = {(time_t)moment, (long)(fmod(moment, 1) * 1e9)};
    while (device_clock() < moment) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

/* When all the work that is queued now will be done. */
double device_idle_at(void) { return fmax(device_clock(), launches ? launched[(launches - 1) % KEPT].end : 0); }

/* Queue `seconds` of work. The caller waits only while `depth` launches are unfinished. */
void device_launch(double seconds, int depth) {
    if (launches >= depth) device_wait_until(launched[(launches - depth) % KEPT].end);
    double start = device_idle_at();
    launched[launches % KEPT].start = start;
    launched[launches % KEPT].end = start + seconds;
    launches++;
}

/* The percentage of the sampling period with this number in which work ran. */
static unsigned busy_percent(long period) {
    double from = period * SAMPLING_PERIOD, to = from + SAMPLING_PERIOD, busy = 0;
    for (long at = launches - 1; at >= 0 && at > launches - KEPT && launched[at % KEPT].end > from; at--)
        busy += fmax(0, fmin(to, launched[at % KEPT].end) - fmax(from, launched[at % KEPT].start));
    return lround(100 * busy / SAMPLING_PERIOD);
}

static long last_period(void) { return (long)(device_clock() / SAMPLING_PERIOD) - 1; }

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, NO_DRIVER = 9, UNSIGNED_INT = 1 };
enum { SIMULATED = 1, IDLE = 2, MIG_SLICE = 3 }; /* the devices' handles */
typedef struct { unsigned long long microseconds, value; } Sample;

static int mode(const char *name) { return getenv("NVML_MODE") && !strcmp(getenv("NVML_MODE"), name); }

int nvmlInitWithFlags(unsigned flags) { return mode("no-driver") ? NO_DRIVER : SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "simulated error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) { *handle = MIG_SLICE; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) {
    *handle = 1 + (mode("reordered") ? 1 - index : index);
    return mode("forbidden") && index == 0 ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(size_t handle, char *text, unsigned size) {
    strncpy(text, handle == SIMULATED ? "GPU-aaaa-1111" : "GPU-bbbb-2222", size);
    return SUCCESS;
}

int nvmlDeviceGetName(size_t handle, char *text, unsigned size) {
    strncpy(text, handle == SIMULATED ? "Simulated GPU" : handle == IDLE ? "Idle GPU" : "Idle GPU MIG 1g", size);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(size_t handle, unsigned long long *memory) {
    memory[0] = 8000, memory[1] = 8000 - 1000 * handle, memory[2] = 1000 * handle;
    return mode("unsupported") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(size_t handle, unsigned *rates) {
    rates[0] = handle == SIMULATED ? busy_percent(last_period()) : 0;
    rates[1] = 0;
    return mode("unsupported") ? NOT_SUPPORTED : SUCCESS;
}

/* "sparse" leaves out the periods in which nothing ran, and "shared" has another program keep the device busy. */
int nvmlDeviceGetSamples(size_t handle, int kind, unsigned long long since, int *type, unsigned *count, Sample *samples) {
    if (mode("unsupported")) return NOT_SUPPORTED;
    *type = UNSIGNED_INT;
    *count = samples ? 0 : SAMPLES;
    for (long last = last_period(), period = last - SAMPLES + 1; samples && period <= last; period++) {
        Sample sample = {(period + 1) * SAMPLING_PERIOD * 1e6, handle == SIMULATED ? busy_percent(period) : 0};
        if (mode("shared")) sample.value = 100;
        if (sample.microseconds > since && (sample.value || !mode("sparse"))) samples[(*count)++] = sample;
    }
    return *count ? SUCCESS : NOT_FOUND;
}
