// Attention with an online softmax. A block of 256 threads has 64 queries, and takes the keys 64 at a time.
#pragma once
#include <product.cuh>
#include <team.cuh>

namespace ttf {

// What stands for a probability in the sum over the values.
struct Weight { float value; bool is_kept; };

// Four neighbouring threads share a query.
template <class Combine> DEVICE float across_query(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
  return combine(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

// The extents are those of the product with the values: m counts queries, and k keys. `keys` is a left operand
// over `depth` terms, and `queries` and `values` are right ones. `score(batch, query, key, product)` is what the
// softmax gets, and `weigh(batch, query, key, power)` is a Weight.
template <class Index, class Keys, class Queries, class Values, class Score, class Weigh, class Store>
DEVICE void attention(Extents<Index, Index> size, int depth, Keys keys, Queries queries, Values values, Score score,
                      Weigh weigh, Store store) {
  constexpr int SIDE = 64;
  constexpr float HIGHEST = 3.4028234e38f;
  using Own = Sums<float, SIDE, SIDE>;
  __shared__ Own::Tiles stages[2];
  __shared__ float weights[SIDE][SIDE + 8], factors[SIDE];  // by key and query; by query
  const int mine = threadIdx.x / 4, lane = threadIdx.x % 4;
  for_tiles<SIDE, SIDE>(size, [&](Corner<Index> at) {
    const Index query = least<Index>(at.m + mine, size.m - 1);
    // Over the keys so far: the greatest score, and for this thread's the sum of powers and whether any is kept.
    float top = -HIGHEST, total = 0, keeps_any = 0;
    Own sums;
#pragma unroll 1
    for (Index first = 0; first < size.k; first += SIDE) {
      const int count = least<Index>(size.k - first, SIDE);
      Own products;
      sweep<256>(stages, Extents<Index, int>{0, size.k, size.m, depth}, Corner<Index>{at.batch, first, at.m}, 0, keys,
                 queries, [&](const Own::Tiles& tiles) { products.accumulate(tiles); });
      Own::each([&](int i, int j) { weights[Own::row(i)][Own::column(j)] = products.at[i][j]; });
      __syncthreads();

      const float before = top;
      for (int key = lane; key < count; key += 4) {
        top = greatest(weights[key][mine] = score(at.batch, query, first + key, weights[key][mine]), top);
      }
      top = least(across_query(top, Max()), HIGHEST);
      const float factor = factors[mine] = expf(before - top);
      total *= factor;
      for (int key = lane; key < count; key += 4) {
        const float power = expf(weights[key][mine] - top);
        const Weight weight = weigh(at.batch, query, first + key, power);
        weights[key][mine] = weight.is_kept ? weight.value : 0;
        total += power, keeps_any = weight.is_kept ? 1 : keeps_any;
      }
      __syncthreads();

      Own::each([&](int i, int j) { sums.at[i][j] *= factors[Own::row(i)]; });
      const auto block = operand<1>([&](Index, Index line) { return int(line - at.m); },
                                    [&](int line, Index key) { return weights[key - first][line]; });
      sweep<256>(stages, Extents<Index, Index>{0, size.m, size.n, first + count}, at, first, block, values,
                 [&](const Own::Tiles& tiles) { sums.accumulate(tiles); });
    }
    // An infinite score makes the whole row NaN, but for what is not kept.
    total = across_query(total, Sum());
    factors[mine] = across_query(keeps_any, Max()) > 0 ? 1 / (total + (total - total)) : 1;
    __syncthreads();
    Own::each([&](int i, int j) {
      const Index m = at.m + Own::row(i), n = at.n + Own::column(j);
      if (m < size.m && n < size.n) store(at.batch, m, n, sums.at[i][j] * factors[Own::row(i)]);
    });
    __syncthreads();
  });
}

}  // namespace ttf
