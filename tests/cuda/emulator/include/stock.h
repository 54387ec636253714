// What the source that plain TVM generates needs, beyond device.h. It replaces that source's own preamble.
#pragma once
#include <device.h>
#include <extents.h>

namespace stock {

// A kernel's pointer, which checks each access against its allocation.
template <class T> struct Pointer {
  T* data;
  int64_t count, offset;

  template <class U> U* at(int64_t index) const {
    const int64_t last = index + (sizeof(U) - 1) / sizeof(T);
    if (index < 0 || last >= count) emulator_fail("element %ld of %ld is out of bounds", index, count);
    if (index * sizeof(T) % alignof(U)) emulator_fail("element %ld is misaligned for a vector", index);
    return (U*)(data + index);
  }
  T& operator[](int64_t index) const { return *at<T>(offset + index); }
  Pointer operator+(int64_t index) const { return {data, count, offset + index}; }
  template <class U> explicit operator U*() const { return at<U>(offset); }
};

inline Dim3 place(unsigned flat, Extents size) { return {flat % size.x, flat / size.x % size.y, flat / size.x / size.y}; }
inline unsigned thread() { return threadIdx.x; }
inline unsigned block() { return blockIdx.x; }

// TVM's blocks need not be whole warps, and the emulator's must. So every barrier and shuffle is the whole
// block's, and the threads that fill the last warp only keep the others company.
constexpr int END = 0;
static int sites[1024];

inline void wait() { emulator_wait(BLOCK_SCOPE, 0); }

inline void meet(int site) {
  sites[thread()] = site;
  wait();
  if (sites[0] != site) emulator_fail("threads 0 and %u do not meet at the same barrier", thread());
  wait();
}

inline void idle() {
  for (int site = !END; site != END; wait()) wait(), site = sites[0];
}

template <bool WAITS, class Kernel> void run(Extents size, Kernel kernel) {
  const bool is_real = thread() < size.x * size.y * size.z;
  if (is_real) kernel();
  if (WAITS) is_real ? meet(END) : idle();
}

template <class T> T shuffle(T value, unsigned lane, int site) {
  static T offered[1024];
  offered[thread()] = value;
  meet(site);
  value = offered[thread() / 32 * 32 + lane];
  meet(site);
  return value;
}

inline unsigned lane_below(unsigned distance, unsigned width) {
  return thread() % 32 + (thread() % width + distance < width ? distance : 0);
}

inline unsigned lane_at(unsigned position, unsigned width) { return thread() % 32 / width * width + position % width; }

}  // namespace stock

template <class T> struct emulated::Parameter<stock::Pointer<T>> {
  static stock::Pointer<T> from(void* argument) {
    const Span memory = emulator_memory(*static_cast<void**>(argument), sizeof(T));
    return {reinterpret_cast<T*>(memory.begin), memory.size / int64_t(sizeof(T)), 0};
  }
  static constexpr size_t SIZE = sizeof(void*);
};

namespace ttf {

using stock::Pointer;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;

struct nv_bfloat16 {
  uint16_t bits;

  nv_bfloat16() = default;
  nv_bfloat16(float x) {
    const uint32_t wide = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

inline half __float2half_rn(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __activemask() { return ~0u; }

// As CUDA's do, these drop NaN.
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a < b || a != a ? b : a; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }

#define VECTORS(name, T)                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                    \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(half, half) VECTORS(nv_bfloat16, nv_bfloat16)
VECTORS(char, signed char) VECTORS(short, short) VECTORS(int, int) VECTORS(longlong, int64_t)
VECTORS(uchar, uchar) VECTORS(ushort, ushort) VECTORS(uint, uint) VECTORS(ulonglong, uint64_t)

}  // namespace ttf

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")

#undef __syncthreads
#define __syncthreads() stock::meet(__LINE__)
#define __shfl_sync(mask, value, position, width) stock::shuffle(value, stock::lane_at(position, width), __LINE__)
#define __shfl_down_sync(mask, value, distance, width) stock::shuffle(value, stock::lane_below(distance, width), __LINE__)
#define threadIdx stock::place(stock::thread(), block_size)
#define blockIdx stock::place(stock::block(), grid_size)
