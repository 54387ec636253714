// Copies of 16 bytes from a tensor to shared memory, which go on while the thread does other work.
#pragma once
#include <scalar.cuh>

namespace ttf {

// Both places are aligned to 16 bytes. Unless `is_inside`, nothing is read and the bytes are zeros.
template <class T> DEVICE void start_copy(T* target, In<T> tensor, int64_t address, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  const unsigned shared = __cvta_generic_to_shared(target), bytes = is_inside ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(tensor + address), "r"(bytes) : "memory");
#else
  *reinterpret_cast<uint4*>(target) = is_inside ? *reinterpret_cast<const uint4*>(tensor + address) : uint4{};
#endif
}

// Those of this thread. The others' need a barrier after it.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace ttf
