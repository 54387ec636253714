// Running totals along the middle axis of [outer, length, inner], by blocks of THREADS.
//
// A block takes one part of one line. Where lines are cut into parts, an earlier kernel totals each part.
#pragma once
#include <team.cuh>

namespace ttf {

template <class T, class Combine, bool EXCLUSIVE, bool REVERSE> struct Scan {
  static constexpr int THREADS = 256, MOST_PARTS = 256;  // the parts of all lines together
  using Block = Team<1, THREADS, true>;
  int64_t outer, length, inner;

  ANYWHERE int64_t lines() const { return outer * inner; }
  // Otherwise a thread for each line is better.
  ANYWHERE bool suits_blocks() const { return length >= 64 && (inner < WARP || lines() < 4096); }
  ANYWHERE int64_t parts() const {
    return greatest<int64_t>(1, least(length / (8 * THREADS), MOST_PARTS / greatest<int64_t>(lines(), 1)));
  }
  ANYWHERE int64_t blocks() const { return lines() * parts(); }

  template <class Load> DEVICE void total_parts(T identity, Load load, Out<T> totals) const {
    for (int64_t block = blockIdx.x; block < blocks(); block += gridDim.x) {
      T total = identity;
      for (int64_t i = begin(block) + threadIdx.x; i < end(block); i += THREADS) {
        total = Combine()(total, load(address(block, i)));
      }
      total = Block::reduce(total, Combine());
      if (threadIdx.x == 0) totals[block] = total;
    }
  }

  template <class Load, class Store> DEVICE void run(T identity, Load load, Store store, Out<T> totals) const {
    __shared__ T of_warps[THREADS / WARP];
    const Combine combine;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    for (int64_t block = blockIdx.x; block < blocks(); block += gridDim.x) {
      const int64_t part = block % parts();
      T carry = Block::reduce(threadIdx.x < part ? totals[block - part + threadIdx.x] : identity, combine);
      for (int64_t first = begin(block); first < end(block); first += THREADS) {
        const int64_t i = first + threadIdx.x;
        T total = i < end(block) ? load(address(block, i)) : identity;
        for (int distance = 1; distance < WARP; distance *= 2) {
          const T earlier = __shfl_up_sync(WHOLE_WARP, +total, distance);
          if (lane >= distance) total = combine(earlier, total);
        }
        if (lane == WARP - 1) of_warps[warp] = total;
        if constexpr (EXCLUSIVE) {
          const T earlier = __shfl_up_sync(WHOLE_WARP, +total, 1);
          total = lane ? earlier : identity;
        }
        __syncthreads();
        for (int other = 0; other < THREADS / WARP; ++other) {
          if (other == warp && i < end(block)) store(address(block, i), combine(carry, total));
          carry = combine(carry, of_warps[other]);
        }
        __syncthreads();
      }
    }
  }

 private:
  DEVICE int64_t begin(int64_t block) const { return block % parts() * ceil_div(length, parts()); }
  DEVICE int64_t end(int64_t block) const { return least(length, begin(block) + ceil_div(length, parts())); }
  DEVICE int64_t address(int64_t block, int64_t i) const {
    const int64_t line = block / parts();
    return (line / inner * length + (REVERSE ? length - 1 - i : i)) * inner + line % inner;
  }
};

}  // namespace ttf
