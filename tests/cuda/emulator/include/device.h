// Makes device code ordinary C++. Only exact functions are declared, so `__expf` or the like will not compile.
#pragma once
#include <math.h>
#include <string.h>

#include <emulator.h>

#define __CUDA_ARCH__ 900
#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulator_wait(BLOCK_SCOPE, __LINE__)
#define __syncwarp() emulator_wait(WARP_SCOPE, __LINE__)
#define __popcll __builtin_popcountll

// Only shared memory is static and uninitialised, so the linker's bounds on such data are its bounds.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace emulated {

template <class T> T shuffle(unsigned mask, T value, unsigned from) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  static T offered[1024];
  if (mask != ~0u || from >= 32) emulator_fail("a shuffle does not span its warp");
  offered[threadIdx.x] = value;
  emulator_wait(WARP_SCOPE, -1);
  value = offered[threadIdx.x / 32 * 32 + from];
  emulator_wait(WARP_SCOPE, -2);
  return value;
}

template <class T> struct Parameter {
  static T from(void* argument) { return *static_cast<T*>(argument); }
  static constexpr size_t SIZE = sizeof(T);
};

template <class... Given> void run(void (*kernel)(Given...), Given... values) {
  auto thread = [&] { kernel(values...); };
  const auto call = [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); };
  emulator_run(call, &thread, Span{__bss_start, _end - __bss_start});
}

template <class Function, Function> struct Entry;
template <class... Given, void (*KERNEL)(Given...)> struct Entry<void (*)(Given...), KERNEL> {
  static constexpr size_t SIZES[] = {Parameter<Given>::SIZE...};
  template <int... I> struct Places {
    static void start(void** arguments) { run(KERNEL, Parameter<Given>::from(arguments[I])...); }
  };
  static constexpr Kernel describe(const char* name, int most_threads) {
    return {name, most_threads, sizeof...(Given), SIZES, Places<__integer_pack(sizeof...(Given))...>::start};
  }
};

}  // namespace emulated

#define EMULATED(kernel, threads) \
  extern "C" const Kernel emulated_##kernel = emulated::Entry<decltype(&ttf::kernel), ttf::kernel>::describe(#kernel, threads);

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return emulated::shuffle(mask, value, threadIdx.x % 32 ^ bits);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return emulated::shuffle(mask, value, lane >= distance ? lane - distance : lane);
}
template <class T> T atomicAdd(T* address, T value) { return (*address += value) - value; }
