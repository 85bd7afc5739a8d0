/* Stands in for libnvidia-ml.so.1. It shows how the agent calls NVML, and nothing about a real driver.
 *
 * The file named by STANDIN_GPUS is read at each nvmlInit. It holds "hang", or "fail CODE", or a line for each
 * device: KIND UUID TOTAL_MIB USED_MIB PID, where KIND is gpu, denied, or mig (an instance of the GPU above).
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long bytes;
struct device { char kind[16], uuid[96]; bytes total, used; unsigned pid; };
struct holder { unsigned pid; bytes memory; unsigned instances[2]; };

static struct device devices[65];
static int listed;

static int is_mig(const struct device *d) { return d < devices + listed && !strcmp(d->kind, "mig"); }

int nvmlInitWithFlags(unsigned flags) {
  const char *path = getenv("STANDIN_GPUS");
  FILE *file = path ? fopen(path, "r") : NULL;
  char line[256];
  int error = 0;
  for (listed = 0; file && listed < 64 && fgets(line, sizeof line, file);) {
    struct device *d = &devices[listed];
    while (!strncmp(line, "hang", 4)) pause();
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
    if (!is_mig(*handle) && index-- == 0) return strcmp((*handle)->kind, "denied") ? 0 : 4;
  return 2;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *now, unsigned *next) { *now = *next = is_mig(d + 1); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *count) { *count = 7; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned index, struct device **handle) {
  for (*handle = d + 1; is_mig(*handle); ++*handle)
    if (index-- == 0) return 0;
  return 6;
}

int nvmlDeviceGetUUID(struct device *d, char *text, unsigned room) { strncpy(text, d->uuid, room); return 0; }
int nvmlDeviceGetName(struct device *d, char *text, unsigned room) {
  snprintf(text, room, "Stand-in %lluGB", d->total / 1024);
  return 0;
}

int nvmlDeviceGetMemoryInfo(struct device *d, bytes *memory) {
  memory[0] = d->total << 20;
  memory[2] = d->used << 20;
  memory[1] = memory[0] - memory[2];
  return 0;
}

int nvmlDeviceGetUtilizationRates(struct device *d, unsigned *rates) { rates[0] = rates[1] = d->pid ? 77 : 0; return 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(struct device *d, unsigned *count, struct holder *holders) {
  int fits = holders && *count > 0;
  *count = d->pid > 0;
  if (d->pid && !fits) return 7;
  if (d->pid) *holders = (struct holder){.pid = d->pid, .memory = d->used << 20};
  return 0;
}
