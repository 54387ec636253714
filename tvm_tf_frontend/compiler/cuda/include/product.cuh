// Batched matrix products of any type. `store(batch, m, n, sum)` holds the epilogue, and is called only within bounds.
#pragma once
#include <tiles.cuh>

namespace ttf {

// The sums of one thread, in a block of 16 x 16.
template <class T, int HEIGHT, int WIDTH> struct Sums {
  static constexpr int DEPTH = 16, ROWS = HEIGHT / 16, COLUMNS = WIDTH / 16;
  using Tiles = Stage<T, HEIGHT, WIDTH, DEPTH, 0>;
  T at[ROWS][COLUMNS] = {};

  DEVICE static int row(int i) { return i * 16 + threadIdx.x / 16; }
  // Runs of up to four make one load from shared memory.
  DEVICE static int column(int j) {
    constexpr int RUN = COLUMNS < 4 ? COLUMNS : 4;
    return (j / RUN * 16 + threadIdx.x % 16) * RUN + j % RUN;
  }

  template <class Visit> DEVICE static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) visit(i, j);
    }
  }

  DEVICE void accumulate(const Tiles& tiles) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      each([&](int i, int j) { at[i][j] = multiply_add(tiles.a[row(i)][k], tiles.b[k][column(j)], at[i][j]); });
    }
  }
};

// With a RUN, sums start afresh after that many terms, to keep their rounding error small. That takes as many
// registers again.
template <class T, int HEIGHT, int WIDTH, int RUN, class Index, class Term, class Left, class Right, class Store>
DEVICE void tiled_product(Extents<Index, Term> size, Left left, Right right, Store store) {
  using Own = Sums<T, HEIGHT, WIDTH>;
  __shared__ typename Own::Tiles stages[2];
  for_tiles<HEIGHT, WIDTH>(size, [&](Corner<Index> at) {
    Own sums, totals;
    int terms = 0;
    sweep<256>(stages, size, at, Term(0), left, right, [&](const typename Own::Tiles& tiles) {
      if (RUN && (terms += Own::DEPTH) > RUN) {
        terms = Own::DEPTH;
        Own::each([&](int i, int j) { totals.at[i][j] = add(totals.at[i][j], sums.at[i][j]), sums.at[i][j] = 0; });
      }
      sums.accumulate(tiles);
    });
    Own::each([&](int i, int j) {
      const Index m = at.m + Own::row(i), n = at.n + Own::column(j);
      if (m < size.m && n < size.n) store(at.batch, m, n, RUN ? add(totals.at[i][j], sums.at[i][j]) : sums.at[i][j]);
    });
  });
}

}  // namespace ttf
