// A stable merge sort of positions, in which each element finds its own place. It needs no barriers.
#pragma once
#include <scalar.cuh>

namespace ttf {

// The first position in [low, high] that is not `before`.
template <class Before> DEVICE int64_t partition_point(int64_t low, int64_t high, Before before) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (before(middle)) low = middle + 1; else high = middle;
  }
  return low;
}

// Sorts rows of `length` keys. NaN is greater than every number. `i` counts the elements of all rows.
template <class Key, bool DESCENDING> struct Sort {
  static constexpr int64_t FIRST_RUN = 128;

  ANYWHERE static int64_t merges(int64_t length) {
    int64_t count = 0;
    while ((FIRST_RUN << count) < length) ++count;
    return count;
  }

  // Makes the first runs by counting, for each element, those that go before it.
  DEVICE static void start(In<Key> keys, Out<int64_t> to, int64_t length, int64_t i) {
    const int64_t place = i % length, row = i - place, first = place - place % FIRST_RUN;
    const Key key = keys[i];
    int64_t rank = first;
    for (int64_t other = first; other < least(first + FIRST_RUN, length); ++other) {
      rank += goes_first(keys[row + other], key, other < place);
    }
    to[row + rank] = place;
  }

  DEVICE static void merge(In<Key> keys, Out<int64_t> from, Out<int64_t> to, int64_t length, int64_t run,
                           int64_t i) {
    const int64_t place = i % length, row = i - place, first = place & -(2 * run);
    const int64_t middle = least(first + run, length), last = least(middle + run, length);
    const bool is_right = place >= middle;
    const Key key = keys[row + from[i]];
    const int64_t in_other = partition_point(is_right ? first : middle, is_right ? middle : last, [&](int64_t j) {
      return goes_first(keys[row + from[row + j]], key, is_right);
    });
    to[row + place + in_other - middle] = from[i];
  }

 private:
  DEVICE static bool less(Key a, Key b) { return a < b || (is_nan(b) && !is_nan(a)); }
  DEVICE static bool precedes(Key a, Key b) { return DESCENDING ? less(b, a) : less(a, b); }
  DEVICE static bool goes_first(Key a, Key b, bool was_first) { return was_first ? !precedes(b, a) : precedes(a, b); }
};

}  // namespace ttf
