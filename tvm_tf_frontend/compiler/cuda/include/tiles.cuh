// How the operands of a product travel, a tile at a time, from global to shared memory.
#pragma once
#include <copies.cuh>

namespace ttf {

// The main loop counts in its own type, which is narrow unless the sums have an unknown length.
template <class Index, class Term> struct Extents { Index batches, m, n; Term k; };
template <class Index> struct Corner { Index batch, m, n; };
// The integers of an operand's address that do not depend on k.
template <class Index, int COUNT> struct Hoisted { Index at[COUNT]; };

// An operand is two functions, so a convolution never builds its matrix of patches. A *line* is a row of the
// left operand or a column of the right. `hoist(batch, line)` runs once for each tile. With a VECTOR of 1,
// `read(hoisted, k)` is an element. Otherwise `read(hoisted, k, target, is_inside)` starts a copy of so many
// neighbours. Both are called only within bounds.
template <int VECTOR, class Hoist, class Read> struct Operand { Hoist hoist; Read read; };
template <int VECTOR, class Hoist, class Read> DEVICE Operand<VECTOR, Hoist, Read> operand(Hoist hoist, Read read) {
  return {hoist, read};
}

// Calls `work(corner)` for each tile of the result that falls to this block.
template <int HEIGHT, int WIDTH, class Index, class Term, class Work>
DEVICE void for_tiles(Extents<Index, Term> size, Work work) {
  const Index down = ceil_div(size.m, HEIGHT), across = ceil_div(size.n, WIDTH);
  for (Index tile = blockIdx.x; tile < size.batches * down * across; tile += gridDim.x) {
    work(Corner<Index>{tile / across / down, tile / across % down * HEIGHT, tile % across * WIDTH});
  }
}

// A tile of each operand. The padding avoids bank conflicts, and keeps rows aligned.
template <class T, int HEIGHT, int WIDTH, int DEPTH, int RIGHT_PADDING> struct Stage {
  __align__(32) T a[HEIGHT][DEPTH + 16 / sizeof(T)];
  __align__(32) T b[DEPTH][WIDTH + RIGHT_PADDING];
};

// One thread's part of each tile of an operand. A line past the last repeats it, and its results are dropped.
template <bool IS_LEFT, int LINES, int DEPTH, int THREADS, class T, class Index, int VECTOR, class Hoist, class Read>
struct Share {
  static constexpr int ROWS = IS_LEFT ? LINES : DEPTH, ACROSS = (IS_LEFT ? DEPTH : LINES) / VECTOR;
  static constexpr int DOWN = THREADS / ACROSS, COUNT = (ROWS + DOWN - 1) / DOWN;
  static_assert(THREADS % ACROSS == 0 && (ROWS % DOWN == 0 || COUNT == 1));

  Operand<VECTOR, Hoist, Read> source;
  decltype(source.hoist(0, 0)) hoisted[IS_LEFT ? COUNT : 1];
  T values[COUNT];

  DEVICE static int row(int i) { return threadIdx.x / ACROSS + i * DOWN; }
  DEVICE static int column() { return threadIdx.x % ACROSS * VECTOR; }
  DEVICE static bool is_idle() { return ROWS < DOWN && row(0) >= ROWS; }

  DEVICE Share(Operand<VECTOR, Hoist, Read> source, Index batch, Index first, Index lines) : source(source) {
#pragma unroll
    for (int i = 0; i < (IS_LEFT ? COUNT : 1); ++i) {
      hoisted[i] = source.hoist(batch, least<Index>(first + (IS_LEFT ? row(i) : column()), lines - (IS_LEFT ? 1 : VECTOR)));
    }
  }

  // Vectors go straight to the tile. Single elements wait in registers.
  template <class Tile, class Term> DEVICE void start(Tile& tile, Term first, Term end) {
    if (is_idle()) return;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Term k = first + (IS_LEFT ? column() : row(i));
      const bool is_inside = end % DEPTH == 0 || k < end;  // The first test is mostly made by the compiler.
      if constexpr (VECTOR == 1) {
        values[i] = is_inside ? source.read(hoisted[IS_LEFT * i], k) : T{};
      } else {
        source.read(hoisted[IS_LEFT * i], is_inside ? k : 0, &tile[row(i)][column()], is_inside);
      }
    }
  }

  template <class Tile> DEVICE void finish(Tile& tile) const {
    if (VECTOR > 1 || is_idle()) return;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) tile[row(i)][column()] = values[i];
  }
};

// Steps along k from `first`, a multiple of DEPTH, to `size.k`. One stage fills while `multiply(stage)` works on the other.
template <int THREADS, class T, int HEIGHT, int WIDTH, int DEPTH, int PADDING, class Index, class Term, int LEFT,
          class HoistLeft, class ReadLeft, int RIGHT, class HoistRight, class ReadRight, class Multiply>
DEVICE void sweep(Stage<T, HEIGHT, WIDTH, DEPTH, PADDING> (&stages)[2], Extents<Index, Term> size, Corner<Index> at, Term first,
                  Operand<LEFT, HoistLeft, ReadLeft> left, Operand<RIGHT, HoistRight, ReadRight> right, Multiply multiply) {
  if (first >= size.k) return;
  Share<true, HEIGHT, DEPTH, THREADS, T, Index, LEFT, HoistLeft, ReadLeft> a(left, at.batch, at.m, size.m);
  Share<false, WIDTH, DEPTH, THREADS, T, Index, RIGHT, HoistRight, ReadRight> b(right, at.batch, at.n, size.n);
  a.start(stages[0].a, first, size.k), b.start(stages[0].b, first, size.k);
  int side = 0;
#pragma unroll 1
  for (Term k = first; k < size.k; k += DEPTH, side ^= 1) {
    a.finish(stages[side].a), b.finish(stages[side].b);
    finish_copies();
    __syncthreads();
    if (k + DEPTH < size.k) a.start(stages[side ^ 1].a, k + DEPTH, size.k), b.start(stages[side ^ 1].b, k + DEPTH, size.k);
    multiply(stages[side]);
  }
  __syncthreads();
}

}  // namespace ttf
