// The SIMGPU_* variables.
#pragma once
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace simgpu {

struct Settings {
  const double flops = number("SIMGPU_GFLOPS", 10) * 1e9;
  const double link_bytes_per_second = number("SIMGPU_LINK_MBPS", 2000) * 1e6;
  const double slowdown = own_number("SIMGPU_SLOW", 1);
  const double hangs_at = own_number("SIMGPU_HANG", INFINITY);
  const double fails_at = own_number("SIMGPU_ERROR", INFINITY);
  const bool spins = number("SIMGPU_SPIN", 0);
  const bool sums_all = number("SIMGPU_SUMS", 0);
  const bool traces = number("SIMGPU_TRACE", 0);
  const std::string folder = getenv("SIMGPU_FOLDER") ? getenv("SIMGPU_FOLDER") : "/dev/shm";

  static double number(const char* name, double otherwise) {
    const char* text = getenv(name);
    return text ? atof(text) : otherwise;
  }

  // Reads RANK:VALUE, which holds for that rank alone.
  static double own_number(const char* name, double otherwise) {
    const char *text = getenv(name), *rank = getenv("RANK");
    int chosen;
    double value;
    return text && rank && sscanf(text, "%d:%lf", &chosen, &value) == 2 && chosen == atoi(rank) ? value : otherwise;
  }
};

// The process's one T. It is made at first use, since a worker may be forked from a process that has imported torch.
// It is never destroyed, since streams may still be running while the process exits.
template <class T>
T& the() {
  static T* one = new T;
  return *one;
}

}  // namespace simgpu
