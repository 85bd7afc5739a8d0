// A thread for each stream, and the calls that make streams and wait for them.
#include "stream.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <map>
#include <memory>

#include "capture.h"
#include "device.h"
#include "settings.h"
#include "waiting.h"

namespace simgpu {
namespace {

constexpr size_t kLaunchQueue = 1024;

struct Streams {
  std::mutex mutex;
  std::map<cudaStream_t, Stream*> used;
};

}  // namespace

Stream::Stream() {
  // The thread inherits this mask, and so leaves signals to the application's threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread([this] { run(); }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Stream::run() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return !queue_.empty(); });
    Work work = std::move(queue_.front());
    lock.unlock();
    work();
    lock.lock();
    queue_.pop_front();
    changed_.notify_all();
  }
}

void Stream::enqueue(Work work) {
  std::unique_lock lock(mutex_);
  while (queue_.size() >= kLaunchQueue && !device_failed()) changed_.wait_for(lock, std::chrono::milliseconds(50));
  queue_.push_back(std::move(work));
  changed_.notify_all();
}

bool Stream::idle() {
  std::lock_guard lock(mutex_);
  return queue_.empty();
}

void Stream::synchronize() {
  if (idle()) return;
  auto reached = std::make_shared<std::atomic<bool>>(false);
  enqueue([reached] { *reached = true; });
  wait_for_device([&] { return reached->load(); });
}

// torch makes dozens of streams that it never uses, so a handle gets its thread at first use.
Stream& stream_of(cudaStream_t handle) {
  if (handle == cudaStreamLegacy || handle == cudaStreamPerThread) handle = nullptr;
  std::lock_guard lock(the<Streams>().mutex);
  Stream*& stream = the<Streams>().used[handle];
  if (!stream) stream = new Stream;
  return *stream;
}

void synchronize_streams() {
  std::unique_lock lock(the<Streams>().mutex);
  auto streams = the<Streams>().used;
  lock.unlock();
  for (auto [handle, stream] : streams) stream->synchronize();
}

SUCCEEDS(cudaStreamDestroy)

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new char);  // only the address matters
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  auto context = lock_context();
  if (cudaError_t error = check_unsafe_call(stream)) return error;
  return status(stream_of(stream).idle() ? cudaSuccess : cudaErrorNotReady);
}
int cuStreamQuery(cudaStream_t stream) { return cudaStreamQuery(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (cudaError_t error = check_unsafe_call(stream)) return error;
  stream_of(stream).synchronize();
  return status();
}
cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t error = check_no_capture()) return error;
  synchronize_streams();
  return status();
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
  return submit(stream, [=] { call(data); });
}

}  // extern "C"
}  // namespace simgpu
