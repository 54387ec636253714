// Tensor cores. Fragments are opaque; each lane sums and stores its own 8 of the 256 results.
#pragma once
#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
enum layout_t { mem_row_major };
namespace precision { struct tf32; }

template <class Use, int M, int N, int K, class Element, class Layout = void> struct fragment {
  static_assert(M == 16 && N == 16 && (K == 16 || K == 8));
  static constexpr int num_elements = __is_same(Use, matrix_a) ? K : __is_same(Use, matrix_b) ? 8 * K : 8;
  float x[num_elements];
};

inline float __float_to_tf32(float x) {
  return x != x ? x : __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, x) + 0x1000) & ~0x1fffu);
}

namespace detail {
inline int row() { return threadIdx.x % 32 / 2; }
inline int column(int j) { return threadIdx.x % 2 * 8 + j; }
inline float value(__half x) { return __half2float(x); }
inline float value(float x) { return x; }

template <class Fragment> void check_rounded(const Fragment& operand) {
  for (float x : operand.x) {
    if (x == x && __float_to_tf32(x) != x) emulator_fail("an operand has not been rounded to TF32");
  }
}

template <class T> void check(const T* matrix, unsigned stride) {
  if (uintptr_t(matrix) % 32 || stride * sizeof(T) % 16) emulator_fail("a fragment is misaligned");
  if (::emulated::shuffle(~0u, matrix, 0) != matrix) emulator_fail("the lanes of a warp name different fragments");
}
}  // namespace detail

template <int K> void fill_fragment(fragment<accumulator, 16, 16, K, float>& sums, float value) {
  for (float& sum : sums.x) sum = value;
}

template <int K, class Element, class T>
void load_matrix_sync(fragment<matrix_a, 16, 16, K, Element, row_major>& a, const T* matrix, unsigned stride) {
  detail::check(matrix, stride);
  for (int k = 0; k < K; ++k) a.x[k] = detail::value(matrix[detail::row() * stride + k]);
}

template <int K, class Element, class T>
void load_matrix_sync(fragment<matrix_b, 16, 16, K, Element, row_major>& b, const T* matrix, unsigned stride) {
  detail::check(matrix, stride);
  for (int i = 0; i < 8 * K; ++i) b.x[i] = detail::value(matrix[i / 8 * stride + detail::column(i % 8)]);
}

template <int K, class A, class B>
void mma_sync(fragment<accumulator, 16, 16, K, float>& result, const A& a, const B& b,
              const fragment<accumulator, 16, 16, K, float>& sums) {
  emulator_wait(WARP_SCOPE, -3);
  if (K == 8) detail::check_rounded(a), detail::check_rounded(b);
  result = sums;
  for (int i = 0; i < 8 * K; ++i) result.x[i % 8] += a.x[i / 8] * b.x[i];
}

template <int K>
void store_matrix_sync(float* matrix, const fragment<accumulator, 16, 16, K, float>& sums, unsigned stride, layout_t) {
  detail::check(matrix, stride);
  for (int j = 0; j < 8; ++j) matrix[detail::row() * stride + detail::column(j)] = sums.x[j];
}

}  // namespace nvcuda::wmma
