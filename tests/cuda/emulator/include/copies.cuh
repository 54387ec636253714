// Stands in for the compiler's header of this name. The target of a copy holds NaN until the thread waits for it.
#pragma once
#include <scalar.cuh>

namespace ttf {

// It has a first value so that it does not lie among the shared memory, which each launch fills with rubbish.
static struct {
  bool is_initialised;
  struct { int count; void* targets[32]; const void* sources[32]; } of[256];
} copies = {true};

template <class T> void start_copy(T* target, In<T> tensor, int64_t address, bool is_inside) {
  auto& own = copies.of[threadIdx.x];
  if (uintptr_t(target) % 16 || (is_inside && (tensor.device_address + address * sizeof(T)) % 16)) {
    emulator_fail("a copy is misaligned");
  }
  if (own.count == 32) emulator_fail("copies are started and never waited for");
  if (is_inside) tensor[address + 16 / sizeof(T) - 1];
  own.sources[own.count] = is_inside ? &tensor[address] : nullptr;
  own.targets[own.count++] = memset(target, 0xff, 16);
}

inline void finish_copies() {
  auto& own = copies.of[threadIdx.x];
  for (; own.count; --own.count) {
    const void* source = own.sources[own.count - 1];
    source ? memcpy(own.targets[own.count - 1], source, 16) : memset(own.targets[own.count - 1], 0, 16);
  }
}

}  // namespace ttf
