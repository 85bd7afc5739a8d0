// The devices that a process sees, their properties, and their faults.
#include "device.h"

#include <atomic>
#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "settings.h"
#include "waiting.h"

namespace simgpu {
namespace {

std::atomic<long> timed_kernels{0};
std::atomic<bool> failed{false};
std::atomic<unsigned long> used_devices{0};  // a bit for each
struct Context {
  std::mutex mutex;
};
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;

// Each visible device's index or UUID. As with the real driver, the list ends at the first entry that is neither.
std::vector<std::string> visible_devices() {
  std::vector<std::string> names;
  const char* mask = getenv("CUDA_VISIBLE_DEVICES");
  if (!mask) {
    for (int index = 0; index < Settings::number("SIMGPU_COUNT", 8); index++) names.push_back(std::to_string(index));
    return names;
  }
  std::istringstream entries(mask);
  for (std::string name; std::getline(entries, name, ',');) {
    if (!isdigit(name[0]) && name.rfind("GPU-", 0) != 0 && name.rfind("MIG-", 0) != 0) break;
    names.push_back(name);
  }
  return names;
}

bool is_visible(int index) { return index >= 0 && size_t(index) < visible_devices().size(); }

cudaUUID_t uuid_of(std::string name) {
  cudaUUID_t uuid{};
  if (isdigit(name[0])) {
    uuid.bytes[sizeof uuid.bytes - 1] = atoi(name.c_str());
    return uuid;
  }
  name.erase(std::remove_if(name.begin(), name.end(), [](char c) { return !isxdigit(c); }), name.end());
  for (size_t i = 0; i < std::min(sizeof uuid.bytes, name.size() / 2); i++)
    uuid.bytes[i] = std::stoi(name.substr(2 * i, 2), nullptr, 16);
  return uuid;
}

}  // namespace

bool device_failed() { return failed; }

std::unique_lock<std::mutex> lock_context() { return std::unique_lock(the<Context>().mutex); }

void use_device() { used_devices |= 1ul << current_device; }

cudaError_t status(cudaError_t error) {
  if (failed) return cudaErrorECCUncorrectable;
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

void run_timed_kernel(double seconds) {
  const Settings& settings = the<Settings>();
  long number = ++timed_kernels;
  if (number >= settings.fails_at) failed = true;
  while (number >= settings.hangs_at || failed) pause_for(1);
  pause_for(seconds * settings.slowdown);
}

void wait_for_device(const std::function<bool()>& done) {
  auto over = [&] { return done() || failed; };
  if (!the<Settings>().spins) return poll_until(over);
  while (!over()) std::this_thread::yield();
}

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)

extern "C" {

cudaError_t cudaPeekAtLastError() { return status(last_error); }
cudaError_t cudaGetLastError() {
  cudaError_t error = std::exchange(last_error, cudaSuccess);
  return failed ? status() : error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices().size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* index) { return *index = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int index) {
  if (!is_visible(index)) return cudaErrorInvalidDevice;
  current_device = index;
  use_device();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
  if (!is_visible(index)) return cudaErrorInvalidDevice;
  *p = {};
  strcpy(p->name, "Simulated GPU");
  p->uuid = uuid_of(visible_devices()[index]);
  p->pciBusID = index;
  p->major = 8;
  p->totalGlobalMem = kDeviceMemory;
  p->multiProcessorCount = 108;
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 160 << 10;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    p->maxGridSize[axis] = axis ? 65535 : 0x7fffffff;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
  snprintf(text, size, "0000:%02x:00.0", index);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

// CUPTI cannot trace this driver, and from CUDA 13.2 on it overflows its stack as it finds that out.
#if CUDART_VERSION >= 13020
constexpr int kCuptiNotInitialized = 15;
int cuptiGetVersion(unsigned*) { return kCuptiNotInitialized; }
int cuptiGetResultString(int, const char** text) { return *text = "CUPTI_ERROR_NOT_INITIALIZED", 0; }
#endif

int cuCtxGetCurrent(void** context) { return *context = &failed, 0; }  // any address will do
int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  *flags = 0;
  *active = used_devices >> index & 1;
  return 0;
}
int cuDeviceGet(int* device, int index) { return is_visible(index) ? (*device = index, 0) : cudaErrorInvalidDevice; }
int cuDevicePrimaryCtxRetain(void** context, int index) {
  if (!(used_devices >> index & 1)) fprintf(stderr, "simgpu: a context was made on device %d, which is unused\n", index);
  return cuCtxGetCurrent(context);
}

}  // extern "C"
}  // namespace simgpu
