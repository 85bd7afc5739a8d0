/* Stands in for libnvidia-ml.so.1. It shows how the agent calls NVML, and nothing about a real driver.
 *
 * The file named by STANDIN_GPUS is read at each nvmlInit. It holds "hang", or "fail CODE", or a line for each
 * device: KIND UUID TOTAL_MIB USED_MIB PID, where KIND is gpu, denied, or mig (an instance of the GPU above).
 * Settings may follow. CALL=CODE makes a call fail, where CALL is handle, uuid, name, memory, rates, mig or
 * processes. In place of a code, -1 makes the call hang and -2 makes it crash. client=PID adds an MPS client, and
 * graphics=PID a process that draws. Each process holds all the memory in use, or else held=MIB. second=PID adds a
 * compute process that holds the rest. A device whose memory fails cannot tell its processes' either.
 * With a line "wait", nvmlInit returns once that line is gone.
 *
 * Health is "not supported" unless one of these is set: ecc=COUNT, remap=1 (pending) or 2 (failed), retired=PAGES,
 * retiring=1 (a page is pending), throttle=BITS, width=LANES (of 16), and cpus=BITS for the CPUs that are near.
 * xid=N is an event, which comes once, when that setting appears after the device has been registered.
 * The device on line N, counted from 1, has the PCI address 0000:0N:00.0.
 *
 * Built with -DDRIVER_470, it lists processes only with the _v2 functions, as that driver does.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef DRIVER_470
#define PROCESSES(kind) nvmlDeviceGet##kind##RunningProcesses_v2
#else
#define PROCESSES(kind) nvmlDeviceGet##kind##RunningProcesses_v3
#endif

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
  int value = found ? atoi(found + strlen(key)) : 0;
  while (value == -1) pause();
  if (value == -2) raise(SIGKILL);
  return value;
}

int nvmlInitWithFlags(unsigned flags) {
  const char *path = getenv("STANDIN_GPUS");
  FILE *file = path ? fopen(path, "r") : NULL;
  char line[256];
  int error = 0, waits = 0;
  for (listed = 0; file && listed < 64 && fgets(line, sizeof line, file);) {
    struct device *d = &devices[listed];
    while (!strncmp(line, "hang", 4)) pause();
    waits |= !strncmp(line, "wait", 4);
    strcpy(d->line, line);
    sscanf(line, "fail %d", &error);
    listed += sscanf(line, "%15s %95s %llu %llu %u", d->kind, d->uuid, &d->total, &d->used, &d->pid) == 5;
  }
  if (file) fclose(file);
  if (!waits) return error;
  usleep(50000);
  return nvmlInitWithFlags(flags);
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

static int list_holders(struct device *d, unsigned pid, unsigned second, unsigned *count, struct holder *holders) {
  unsigned room = holders ? *count : 0;
  bytes held = setting(d, "held") ?: d->used;
  *count = (pid > 0) + (second > 0);
  if (*count > room) return 7;
  if (pid) *holders++ = (struct holder){.pid = pid, .memory = setting(d, "memory") ? -1ULL : held << 20};
  if (second) *holders = (struct holder){.pid = second, .memory = (d->used - held) << 20};
  return setting(d, "processes");
}

int PROCESSES(Compute)(struct device *d, unsigned *count, struct holder *holders) {
  return list_holders(d, d->pid, setting(d, "second"), count, holders);
}

int PROCESSES(MPSCompute)(struct device *d, unsigned *count, struct holder *holders) {
  return list_holders(d, setting(d, "client"), 0, count, holders);
}

int PROCESSES(Graphics)(struct device *d, unsigned *count, struct holder *holders) {
  return list_holders(d, setting(d, "graphics"), 0, count, holders);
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

int nvmlDeviceGetRetiredPagesPendingStatus(struct device *d, unsigned *is_pending) {
  *is_pending = setting(d, "retiring");
  return supported(d, "retired");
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

struct pci { char legacy_id[16]; unsigned domain, bus, device; };

int nvmlDeviceGetPciInfo_v3(struct device *d, struct pci *pci) {
  *pci = (struct pci){.bus = d - devices + 1};
  return 0;
}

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
