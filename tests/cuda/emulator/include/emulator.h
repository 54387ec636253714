// What emulated kernels and the mock runtime know of each other.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct Dim3 { unsigned x, y, z; };
struct Span { char* begin; int64_t size; };  // from a pointer to the end of its allocation
enum Scope { WARP_SCOPE, BLOCK_SCOPE };

extern "C" {
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
// Ends the launch with an error.
[[noreturn]] void emulator_fail(const char* format, ...);
// The memory behind a device pointer, for a kernel's parameter.
Span emulator_memory(const void* device_pointer, size_t alignment);
// Returns once every thread of the scope is waiting at the same `site`.
void emulator_wait(Scope scope, int site);
// Runs the grid. `shared` is the memory to fill with rubbish first.
void emulator_run(void (*thread)(void*), void* closure, Span shared);
// A launch keeps a copy of its arguments, since a graph may replay it.
struct Kernel {
  const char* name;
  int most_threads, count;
  const size_t* sizes;
  void (*run)(void** arguments);
};
}
