/* The CPU as the device. Its large blocks are mapped, so that freeing one returns it to the system. */
#include "runtime.h"

#include <sys/mman.h>

/* They save misses of the TLB, but memory is then taken 2 MiB at a time. */
enum { WORTH_HUGE_PAGES = 16 << 20 };

const DLDeviceType DEVICE = kDLCPU;

const char* device_open(int device) { return device ? "The model is compiled for a CPU, so its device must be 0." : NULL; }

void* device_allocate(int device, size_t bytes) {
  (void)device;
  void* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  if (bytes >= WORTH_HUGE_PAGES) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

void device_free(int device, void* memory, size_t bytes) { (void)device, munmap(memory, bytes); }

int device_begin(Call* call) { return (void)call, 0; }

void* device_stream(const Call* call) { return (void)call, NULL; }

void device_inherit(Call* call) { (void)call; }

int device_copy(Call* call, void* target, const void* source, size_t bytes) {
  (void)call;
  if (bytes) memcpy(target, source, bytes);
  return 0;
}

int device_finish(Call* call) { return (void)call, 0; }

void device_forget(Call* call) { (void)call; }
