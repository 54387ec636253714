/* A kernel's parallel loop, cut into chunks.
 *
 * Each thread begins with its own run of chunks, which are the rows that it had in the kernel before and still has in
 * its cache. Then it takes what is left of the others' runs.
 */
#include "runtime.h"

/* The least work that is worth a chunk of its own, and the most chunks for each thread. */
enum { CHUNK_WORK = 1 << 22, MOST_CHUNKS = 8 };

/* TVM's TVMParallelGroupEnv and FTVMParallelLambda. */
typedef struct {
  void* barrier;
  int32_t chunk_count;
} Group;
typedef int (*Body)(int chunk, Group* group, void* closure);

typedef struct {
  Call* call;
  Body body;
  void* closure;
  Group group;
  int threads, chunks_each;
  atomic_bool has_failed;
} Loop;

static void work(void* data, int lane) {
  Loop* loop = data;
  Call* call = loop->call;
  Lane* outer = this_lane;
  this_lane = &call->lanes[lane];
  this_lane->is_in_loop = true;
  for (int step = 0; step < loop->threads; step++) {
    int owner = (lane + step) % loop->threads;
    for (int k; !loop->has_failed && (k = call->lanes[owner].next_chunk++) < loop->chunks_each;) {
      bool is_stopped = loop->chunks_each > 1 && (lane == 0 || is_late(call)) && check_limits(call);
      if (is_stopped || loop->body(owner * loop->chunks_each + k, &loop->group, loop->closure)) loop->has_failed = true;
    }
  }
  this_lane->is_in_loop = false;
  this_lane = outer;
}

static int launch(Body body, void* closure, int asked) {
  (void)asked;
  Call* call = this_lane->call;
  const ttf_options* options = &call->model->options;
  if (options->threads == 1 || this_lane->is_in_loop) return body(0, &(Group){NULL, 1}, closure);
  int64_t worth = call->work / options->threads / CHUNK_WORK;
  int chunks_each = worth < 1 ? 1 : worth < MOST_CHUNKS ? worth : MOST_CHUNKS;
  Loop loop = {call, body, closure, {NULL, options->threads * chunks_each}, options->threads, chunks_each, false};
  for (int lane = 0; lane < options->threads; lane++) {
    atomic_store_explicit(&call->lanes[lane].next_chunk, 0, memory_order_relaxed);
  }
  options->pool->share(options->pool, options->threads, work, &loop);
  return loop.has_failed ? -1 : 0;
}

int (*__TVMBackendParallelLaunch)(Body, void*, int) = launch;
