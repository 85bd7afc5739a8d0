// The device's health, and the errors that calls return.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <mutex>

// Defines an entry point that has nothing to do here, whatever the headers say of its parameters.
#define SUCCEEDS(name)                           \
  extern "C" int simgpu_##name() __asm__(#name); \
  int simgpu_##name() { return 0; }

namespace simgpu {

constexpr size_t kDeviceMemory = size_t{16} << 30;

bool device_failed();

// The context's lock. Freeing memory holds it while it waits for the streams, and queries need it.
std::unique_lock<std::mutex> lock_context();

// Notes that this thread's current device has got a context.
void use_device();

// What a call returns: the device's failure if there is one, or else `error`, which cudaGetLastError then gives too.
cudaError_t status(cudaError_t error = cudaSuccess);

// Occupies the calling stream's thread as a kernel of that length would. This is where injected faults strike.
void run_timed_kernel(double seconds);

// Blocks a thread of the application until `done` or until the device fails.
void wait_for_device(const std::function<bool()>& done);

}  // namespace simgpu
