/* Stands in for libnvidia-ml.so.1. It shows how the agent calls NVML, and nothing about a real driver.
 *
 * The file named by STANDIN_GPUS is read at each nvmlInit. It holds "hang", or "fail CODE", or a line for each
 * device: KIND UUID TOTAL_MIB USED_MIB PID, where KIND is gpu, denied, or mig (an instance of the GPU above).
 * Settings may follow. CALL=CODE makes a call fail, where CALL is handle, uuid, name, memory, rates, mig or
 * processes. client=PID adds an MPS client. A device whose memory fails cannot tell its processes' either.
 *
 * Health is "not supported" unless one of these is set: ecc=COUNT, remap=1 (pending) or 2 (failed), retired=PAGES,
 * throttle=BITS, width=LANES (of 16), and cpus=BITS for the CPUs that are near. xid=N is an event, which comes once,
 * when that setting appears after the device has been registered.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long bytes;
struct device { char kind[16], uuid[96], line[256]; bytes total, used; unsigned pid; };
struct holder { unsigned pid; bytes memory; unsigned instances[2]; };

static struct device devices[65];
static int listed;

static int is_mig(const struct device *d) { return d < devices + listed && !strcmp(d->kind, "mig"); }

static int setting(const struct device *d, const char *name) {
  char key[32];
  snprintf(key, sizeof key, " %s=", name);
  const char *found = strstr(d->line, key);
  return found ? atoi(found + strlen(key)) : 0;
}

int nvmlInitWithFlags(unsigned flags) {
  const char *path = getenv("STANDIN_GPUS");
  FILE *file = path ? fopen(path, "r") : NULL;
  char line[256];
  int error = 0;
  for (listed = 0; file && listed < 64 && fgets(line, sizeof line, file);) {
    struct device *d = &devices[listed];
    while (!strncmp(line, "hang", 4)) pause();
    strcpy(d->line, line);
    sscanf(line, "fail %d", &error);
    listed += sscanf(line, "%15s %95s %llu %llu %u", d->kind, d->uuid, &d->total, &d->used, &d->pid) == 5;
  }
  if (file) fclose(file);
  return error;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 0;
  for (int i = 0; i < listed; i++) *count += !is_mig(&devices[i]);
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **handle) {
  for (*handle = devices; *handle < devices + listed; ++*handle)
    if (!is_mig(*handle) && index-- == 0) return strcmp((*handle)->kind, "denied") ? setting(*handle, "handle") : 4;
  return 2;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *now, unsigned *next) {
  *now = *next = is_mig(d + 1);
  return setting(d, "mig");
}

int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *count) { *count = 7; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned index, struct device **handle) {
  for (*handle = d + 1; is_mig(*handle); ++*handle)
    if (index-- == 0) return 0;
  return 6;
}

int nvmlDeviceGetUUID(struct device *d, char *text, unsigned room) {
  strncpy(text, d->uuid, room);
  return setting(d, "uuid");
}

int nvmlDeviceGetName(struct device *d, char *text, unsigned room) {
  snprintf(text, room, "Stand-in %lluGB", d->total / 1024);
  return setting(d, "name");
}

int nvmlDeviceGetMemoryInfo(struct device *d, bytes *memory) {
  memory[0] = d->total << 20;
  memory[2] = d->used << 20;
  memory[1] = memory[0] - memory[2];
  return setting(d, "memory");
}

int nvmlDeviceGetUtilizationRates(struct device *d, unsigned *rates) {
  rates[0] = rates[1] = d->pid ? 77 : 0;
  return setting(d, "rates");
}

static int list_holder(struct device *d, unsigned pid, unsigned *count, struct holder *holders) {
  int fits = holders && *count > 0;
  *count = pid > 0;
  if (pid && !fits) return 7;
  if (pid) *holders = (struct holder){.pid = pid, .memory = setting(d, "memory") ? -1ULL : d->used << 20};
  return setting(d, "processes");
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct device *d, unsigned *count, struct holder *holders) {
  return list_holder(d, d->pid, count, holders);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(struct device *d, unsigned *count, struct holder *holders) {
  return list_holder(d, setting(d, "client"), count, holders);
}

enum { NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10 };

static int supported(const struct device *d, const char *name) {
  char key[32];
  snprintf(key, sizeof key, " %s=", name);
  return strstr(d->line, key) ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEccErrors(struct device *d, int is_uncorrected, int is_aggregate, bytes *count) {
  *count = is_uncorrected && !is_aggregate ? setting(d, "ecc") : 1000;
  return supported(d, "ecc");
}

int nvmlDeviceGetRemappedRows(struct device *d, unsigned *corrected, unsigned *others, unsigned *pending, unsigned *failed) {
  *corrected = *others = 1;
  *pending = setting(d, "remap") == 1;
  *failed = setting(d, "remap") == 2;
  return supported(d, "remap");
}

int nvmlDeviceGetRetiredPages(struct device *d, int cause, unsigned *count, bytes *pages) {
  unsigned room = *count;
  *count = cause ? setting(d, "retired") : 0;
  return supported(d, "retired") ?: room < *count ? TOO_SMALL : 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(struct device *d, bytes *reasons) {
  *reasons = setting(d, "throttle");
  return supported(d, "throttle");
}

int nvmlDeviceGetCurrPcieLinkWidth(struct device *d, unsigned *lanes) {
  *lanes = setting(d, "width");
  return supported(d, "width");
}

int nvmlDeviceGetMaxPcieLinkWidth(struct device *d, unsigned *lanes) { *lanes = 16; return 0; }

int nvmlDeviceGetCpuAffinity(struct device *d, unsigned words, unsigned long *cpus) {
  memset(cpus, 0, words * sizeof *cpus);
  cpus[0] = setting(d, "cpus");
  return supported(d, "cpus");
}

struct event { struct device *device; bytes type, data; unsigned instances[2]; };
static int is_registered[65], xid_told[65];

int nvmlEventSetCreate(void **set) { *set = is_registered; return 0; }

int nvmlDeviceRegisterEvents(struct device *d, bytes types, void *set) {
  is_registered[d - devices] = types & 8;
  xid_told[d - devices] = setting(d, "xid");
  return setting(d, "events");
}

int nvmlEventSetWait_v2(void *set, struct event *event, unsigned milliseconds) {
  for (int i = 0; i < listed; i++) {
    int xid = setting(&devices[i], "xid");
    if (!is_registered[i] || !xid || xid == xid_told[i] || setting(&devices[i], "events")) continue;
    *event = (struct event){.device = &devices[i], .type = 8, .data = xid_told[i] = xid};
    return 0;
  }
  return TIMEOUT;
}
