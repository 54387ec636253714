// A block that works on ROWS rows at once, with LANES threads for each.
#pragma once
#include <scalar.cuh>

namespace ttf {

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

// If ADJACENT, neighbouring threads share a row. Otherwise they have neighbouring rows, which coalesces
// the loads of a reduction down columns.
template <int ROWS, int LANES, bool ADJACENT> struct Team {
  static_assert(!ADJACENT || LANES % WARP == 0);
  DEVICE static int row() { return ADJACENT ? threadIdx.x / LANES : threadIdx.x % ROWS; }
  DEVICE static int lane() { return ADJACENT ? threadIdx.x % LANES : threadIdx.x / ROWS; }

  // Gives each lane the combined values of its row. Every thread of the block must call it.
  template <class T, class Combine> DEVICE static T reduce(T value, Combine combine) {
    constexpr int SHUFFLED = ADJACENT ? WARP : 1, PARTS = LANES / SHUFFLED;
#pragma unroll
    for (int distance = SHUFFLED / 2; distance > 0; distance /= 2) {
      // The plus widens bools and small integers, for which there is no shuffle.
      value = combine(value, T(__shfl_xor_sync(WHOLE_WARP, +value, distance)));
    }
    if constexpr (PARTS > 1) {
      __shared__ T parts[PARTS][ROWS];
      if (lane() % SHUFFLED == 0) parts[lane() / SHUFFLED][row()] = value;
      __syncthreads();
      value = parts[0][row()];
#pragma unroll
      for (int part = 1; part < PARTS; ++part) value = combine(value, parts[part][row()]);
      __syncthreads();
    }
    return value;
  }
};

}  // namespace ttf
