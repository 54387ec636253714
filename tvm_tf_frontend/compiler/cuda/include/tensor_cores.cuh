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
  template <class Fragment> DEVICE static void load(Fragment& fragment, const __half* tile, unsigned stride) {
    wmma::load_matrix_sync(fragment, tile, stride);
  }
};

#if __CUDA_ARCH__ >= 800
#ifdef __CUDACC__
// For TF32, `load_matrix_sync` forgets that the tile is in shared memory, and makes slower, generic loads.
#define LOAD_SHARED(use, letter)                                                                                      \
  DEVICE void load_shared(wmma::fragment<wmma::use, 16, 16, 8, wmma::precision::tf32, wmma::row_major>& to,           \
                          const float* tile, unsigned stride) {                                                       \
    unsigned bits[4];                                                                                                 \
    asm volatile("wmma.load." letter ".sync.aligned.row.m16n16k8.shared.tf32 {%0, %1, %2, %3}, [%4], %5;"             \
                 : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])                                         \
                 : "r"(unsigned(__cvta_generic_to_shared(tile))), "r"(stride) : "memory");                            \
    for (int i = 0; i < 4; ++i) to.x[i] = __uint_as_float(bits[i]);                                                   \
  }
LOAD_SHARED(matrix_a, "a")
LOAD_SHARED(matrix_b, "b")
#else
#define load_shared wmma::load_matrix_sync
#endif

struct Tf32 {
  using Stored = float;
  using Element = wmma::precision::tf32;
  static constexpr int STEP = 8;
  template <class Fragment> DEVICE static void load(Fragment& fragment, const float* tile, unsigned stride) {
    load_shared(fragment, tile, stride);
#pragma unroll
    for (int i = 0; i < Fragment::num_elements; ++i) fragment.x[i] = wmma::__float_to_tf32(fragment.x[i]);
  }
};
#else
struct Tf32;
#endif

// For a block of 2 * HEIGHT threads, in which each warp has 32 rows and half the columns of a tile.
template <class Precision, int HEIGHT, int WIDTH, int STEPS, class Index, class Term, class Left, class Right, class Store>
DEVICE void tensor_core_product(Extents<Index, Term> size, Left left, Right right, Store store) {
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
    sweep<THREADS>(stages, size, at, Term(0), left, right, [&](const Tiles& tiles) {
#pragma unroll
      for (int k = 0; k < DEPTH; k += STEP) {
        wmma::fragment<wmma::matrix_a, 16, 16, STEP, Element, wmma::row_major> rows[ROWS];
        wmma::fragment<wmma::matrix_b, 16, 16, STEP, Element, wmma::row_major> column;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) Precision::load(rows[i], &tiles.a[top + 16 * i][k], sizeof tiles.a[0] / sizeof(Stored));
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
          Precision::load(column, &tiles.b[k][first + 16 * j], sizeof tiles.b[0] / sizeof(Stored));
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
