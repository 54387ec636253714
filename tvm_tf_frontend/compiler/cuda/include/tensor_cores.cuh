// Products of float32 matrices on tensor cores: operands are rounded, and sums stay in float32.
#pragma once
#include <cuda_fp16.h>
#include <mma.h>

#include <tiles.cuh>

namespace ttf {

namespace wmma = nvcuda::wmma;

// Its operands come as halves.
struct Float16 {
  using Stored = __half;
  using Element = __half;
  static constexpr int STEP = 16;
  template <class Fragment> DEVICE static void round(Fragment&) {}
};

#if __CUDA_ARCH__ >= 800
struct Tf32 {
  using Stored = float;
  using Element = wmma::precision::tf32;
  static constexpr int STEP = 8;
  template <class Fragment> DEVICE static void round(Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < Fragment::num_elements; ++i) fragment.x[i] = wmma::__float_to_tf32(fragment.x[i]);
  }
};
#else
struct Tf32;
#endif

// For a block of 2 * HEIGHT threads, in which each warp has 32 rows and half the columns of a tile.
template <class Precision, int HEIGHT, int WIDTH, int STEPS, class Index, class Left, class Right, class Store>
DEVICE void tensor_core_product(Extents<Index> size, Left left, Right right, Store store) {
#ifdef __CUDA_ARCH__
  using Stored = typename Precision::Stored;
  using Element = typename Precision::Element;
  constexpr int STEP = Precision::STEP, DEPTH = STEPS * STEP, THREADS = 2 * HEIGHT, ROWS = 2, COLUMNS = WIDTH / 32;
  using Tiles = Stage<Stored, HEIGHT, WIDTH, DEPTH, 8>;
  __shared__ Tiles stages[2];
  __shared__ __align__(32) float results[THREADS / 32][16 * 16];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int top = warp / 2 * 32, first = warp % 2 * (WIDTH / 2);
  for_tiles<HEIGHT, WIDTH>(size, [&](Corner<Index> at) {
    wmma::fragment<wmma::accumulator, 16, 16, STEP, float> sums[ROWS * COLUMNS];
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) wmma::fill_fragment(sums[i], 0.0f);
    sweep<THREADS>(stages, size, at, Index(0), left, right, [&](const Tiles& tiles) {
#pragma unroll
      for (int k = 0; k < DEPTH; k += STEP) {
        wmma::fragment<wmma::matrix_a, 16, 16, STEP, Element, wmma::row_major> rows[ROWS];
        wmma::fragment<wmma::matrix_b, 16, 16, STEP, Element, wmma::row_major> column;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
          wmma::load_matrix_sync(rows[i], &tiles.a[top + 16 * i][k], sizeof tiles.a[0] / sizeof(Stored));
          Precision::round(rows[i]);
        }
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
          wmma::load_matrix_sync(column, &tiles.b[k][first + 16 * j], sizeof tiles.b[0] / sizeof(Stored));
          Precision::round(column);
#pragma unroll
          for (int i = 0; i < ROWS; ++i) wmma::mma_sync(sums[i * COLUMNS + j], rows[i], column, sums[i * COLUMNS + j]);
        }
      }
    });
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
