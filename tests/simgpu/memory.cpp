// Device memory, which is the host's, and copies, which are real.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>

#include "capture.h"
#include "device.h"
#include "settings.h"

namespace simgpu {
namespace {

class Blocks {
 public:
  cudaError_t allocate(void** pointer, size_t size) {
    if (cudaError_t error = check_unsafe_call()) return error;
    if (size > kDeviceMemory) return cudaErrorMemoryAllocation;
    size = std::max<size_t>(size, 1);
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block == MAP_FAILED) return cudaErrorMemoryAllocation;
    std::lock_guard lock(mutex_);
    sizes_[static_cast<char*>(block)] = size;
    *pointer = block;
    return cudaSuccess;
  }

  cudaError_t release(void* pointer) {
    if (cudaError_t error = check_unsafe_call()) return error;
    if (!pointer) return status();
    auto context = lock_context();
    synchronize_streams();  // queued work may still use the block
    std::lock_guard lock(mutex_);
    auto block = sizes_.extract(static_cast<char*>(pointer));
    if (block && !device_failed()) munmap(pointer, block.mapped());
    return status(block ? cudaSuccess : cudaErrorInvalidValue);
  }

  bool holds(const void* pointer) {
    auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    auto block = sizes_.lower_bound(address);
    return block != sizes_.end() && address < block->first + block->second;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t, std::greater<>> sizes_;
};
struct DeviceBlocks : Blocks {};
struct PinnedBlocks : Blocks {};

}  // namespace

SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) { return use_device(), the<DeviceBlocks>().allocate(pointer, size); }
cudaError_t cudaFree(void* pointer) { return the<DeviceBlocks>().release(pointer); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return the<PinnedBlocks>().allocate(pointer, size); }
cudaError_t cudaFreeHost(void* pointer) { return the<PinnedBlocks>().release(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kDeviceMemory, cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = the<PinnedBlocks>().holds(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// The caller may use pageable memory again as soon as the call returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice && !the<PinnedBlocks>().holds(from)) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
    return submit(stream, [=] { memcpy(to, staged->data(), size); });
  }
  if (cudaError_t error = submit(stream, [=] { memmove(to, from, size); })) return error;
  return kind == cudaMemcpyDeviceToHost && !the<PinnedBlocks>().holds(to) ? cudaStreamSynchronize(stream) : status();
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return submit(stream, [=] { memset(to, value, size); });
}
cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

}  // extern "C"
}  // namespace simgpu
