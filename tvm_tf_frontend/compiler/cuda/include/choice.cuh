// Which of a few kernels that do the same work is the fastest on this GPU.
#pragma once

namespace ttf {

// A routine has one for the life of the process. Threads may race to make it, and the first wins.
class Choice {
 public:
  bool is_made() const { return __atomic_load_n(&winner_, __ATOMIC_RELAXED) > 0; }

  // A time of 0 is no measurement: the launch was empty, say. Then the first kernel runs, and the choice waits.
  template <int COUNT> void make(const double (&seconds)[COUNT]) {
    int best = 0, none = 0;
    for (int i = 1; i < COUNT; ++i) best = seconds[i] < seconds[best] ? i : best;
    if (seconds[best] > 0) __atomic_compare_exchange_n(&winner_, &none, best + 1, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }

  int winner() const { return greatest(__atomic_load_n(&winner_, __ATOMIC_RELAXED) - 1, 0); }

 private:
  int winner_ = 0;  // from 1
};

}  // namespace ttf
