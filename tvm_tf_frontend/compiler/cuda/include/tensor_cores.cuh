// Products of float32 matrices on tensor cores: operands are rounded, and sums stay in float32.
#pragma once
#include <cuda_fp16.h>
#include <mma.h>

#include <product.cuh>

namespace ttf {

namespace wmma = nvcuda::wmma;

struct Float16 {
  using Stored = __half;
  using Element = __half;
  static constexpr int STEP = 16;
  DEVICE static Stored rounded(float x) { return __float2half_rn(x); }
};

#if __CUDA_ARCH__ >= 800
struct Tf32 {
  using Stored = float;
  using Element = wmma::precision::tf32;
  static constexpr int STEP = 8;
  DEVICE static Stored rounded(float x) { return wmma::__float_to_tf32(x); }
};
#else
struct Tf32;
#endif

// For a block of 2 * SIDE threads, in which each warp has 32 rows and half the columns of a square tile.
template <class Precision, int SIDE, class Index, class Left, class Right, class Store>
DEVICE void tensor_core_product(Extents<Index> size, Left left, Right right, Store store) {
#ifdef __CUDA_ARCH__
  using Stored = typename Precision::Stored;
  using Element = typename Precision::Element;
  constexpr int STEP = Precision::STEP, DEPTH = 2 * STEP, THREADS = 2 * SIDE, ROWS = 2, COLUMNS = SIDE / 32;
  // The padding avoids bank conflicts, and keeps fragments on the 32-byte boundaries that wmma needs.
  __shared__ __align__(32) Stored a[SIDE][DEPTH + 8];
  __shared__ __align__(32) Stored b[DEPTH][SIDE + 8];
  __shared__ __align__(32) float results[THREADS / 32][16 * 16];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int top = warp / 2 * 32, first = warp % 2 * (SIDE / 2);
  for_tiles<SIDE, SIDE>(size, [&](Corner<Index> at) {
    wmma::fragment<wmma::accumulator, 16, 16, STEP, float> sums[ROWS * COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) wmma::fill_fragment(sums[i], 0.0f);
    const auto multiply = [&] {
#pragma unroll
      for (int k = 0; k < DEPTH; k += STEP) {
        wmma::fragment<wmma::matrix_a, 16, 16, STEP, Element, wmma::row_major> rows[ROWS];
        wmma::fragment<wmma::matrix_b, 16, 16, STEP, Element, wmma::row_major> column;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) wmma::load_matrix_sync(rows[i], &a[top + 16 * i][k], DEPTH + 8);
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
          wmma::load_matrix_sync(column, &b[k][first + 16 * j], SIDE + 8);
#pragma unroll
          for (int i = 0; i < ROWS; ++i) {
            wmma::mma_sync(sums[i * COLUMNS + j], rows[i], column, sums[i * COLUMNS + j]);
          }
        }
      }
    };
    sweep<float, SIDE, SIDE, DEPTH, THREADS>(
        size, at, left, right, [&](int m, int k, float value) { a[m][k] = Precision::rounded(value); },
        [&](int k, int n, float value) { b[k][n] = Precision::rounded(value); }, multiply);
    // Which thread holds which element of a fragment is unspecified, so the sums pass through shared memory.
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      wmma::store_matrix_sync(results[warp], sums[i], 16, wmma::mem_row_major);
      __syncwarp();
#pragma unroll 1
      for (int element = lane; element < 16 * 16; element += 32) {
        const Index m = at.m + top + i / COLUMNS * 16 + element / 16;
        const Index n = at.n + first + i % COLUMNS * 16 + element % 16;
        if (m < size.m && n < size.n) store(at.batch, m, n, results[warp][element]);
      }
      __syncwarp();
    }
  });
#endif
}

}  // namespace ttf
