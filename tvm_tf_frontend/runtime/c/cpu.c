/* The CPU as the device. Its large blocks are mapped, so that freeing one returns it to the system. */
#include "runtime.h"

#include <sys/mman.h>

/* They save misses of the TLB, but memory is then taken 2 MiB at a time. */
enum { WORTH_HUGE_PAGES = 16 << 20 };

const DLDeviceType DEVICE = kDLCPU;

const char* device_open(void) { return NULL; }

void* device_allocate(size_t bytes) {
  void* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return NULL;
  if (bytes >= WORTH_HUGE_PAGES) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

void device_free(void* memory, size_t bytes) { munmap(memory, bytes); }

int device_copy(Call* call, void* target, const void* source, size_t bytes) {
  (void)call;
  if (bytes) memcpy(target, source, bytes);
  return 0;
}

int device_finish(Call* call) { return (void)call, 0; }

void device_forget(Call* call) { (void)call; }
