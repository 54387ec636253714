/* Batches of launches, and the graphs that replay those which recur. Part of cuda.c.
 *
 * A graph is found by what it launches, so it can never be stale. It is built node by node: capturing a stream instead
 * would forbid other threads some uses of CUDA meanwhile.
 */
#pragma once
#include "cuda_api.h"
#include "runtime.h"

/* Fewer kernels are launched about as fast one by one. A graph is altered if at most one launch in so many differs,
 * as those that read an input or a loop's counter do. */
enum { FEWEST_IN_GRAPH = 4, ALTERED_ONE_IN = 4, MOST_GRAPHS = 64 };

typedef struct {
  const void* kernel;
  const char* routine;
  unsigned blocks, threads;
  /* The arguments' sizes, and their place among the batch's words. Each begins a word. */
  const unsigned* sizes;
  int count, first_word, word_count;
} Launch;

typedef struct {
  Launch* launches;
  uint64_t* words;
  int count, word_count, room, word_room;
} Batch;

/* A batch that has been seen. It gets its graph when it is seen again. */
typedef struct {
  Batch batch;
  void *graph, *executable, **nodes;
  int64_t last_call;
} Graph;

static int words_in(unsigned bytes) { return (bytes + 7) / 8; }

static bool batch_make_room(Batch* batch, int count, int word_count) {
  if (count > batch->room) {
    Launch* launches = realloc(batch->launches, 2 * count * sizeof(Launch));
    if (!launches) return false;
    batch->launches = launches, batch->room = 2 * count;
  }
  if (word_count >= batch->word_room) {
    uint64_t* words = realloc(batch->words, (2 * word_count + 1) * sizeof(uint64_t));
    if (!words) return false;
    batch->words = words, batch->word_room = 2 * word_count + 1;
  }
  return true;
}

static bool batch_add(Batch* batch, Launch launch, void** arguments) {
  launch.first_word = batch->word_count;
  for (int k = 0; k < launch.count; k++) launch.word_count += words_in(launch.sizes[k]);
  if (!batch_make_room(batch, batch->count + 1, batch->word_count + launch.word_count)) return false;
  uint64_t* word = memset(batch->words + launch.first_word, 0, launch.word_count * sizeof(uint64_t));
  for (int k = 0; k < launch.count; word += words_in(launch.sizes[k++])) memcpy(word, arguments[k], launch.sizes[k]);
  batch->launches[batch->count++] = launch, batch->word_count += launch.word_count;
  return true;
}

static void batch_copy(Batch* target, const Batch* source) {
  if (!batch_make_room(target, source->count, source->word_count)) return;
  target->count = source->count, target->word_count = source->word_count;
  memcpy(target->launches, source->launches, source->count * sizeof(Launch));
  memcpy(target->words, source->words, source->word_count * sizeof(uint64_t));
}

static void batch_free(Batch* batch) { free(batch->launches), free(batch->words); }

/* `arguments` has room for the launch's. */
static KernelNode batch_node(const Batch* batch, int index, void** arguments) {
  const Launch* launch = &batch->launches[index];
  uint64_t* word = batch->words + launch->first_word;
  for (int k = 0; k < launch->count; word += words_in(launch->sizes[k++])) arguments[k] = word;
  return (KernelNode){launch->kernel, {launch->blocks, 1, 1}, {launch->threads, 1, 1}, 0, arguments, NULL};
}

/* For batches with the same kernels so far. */
static bool launches_differ(const Batch* a, const Batch* b, int index) {
  const Launch *x = &a->launches[index], *y = &b->launches[index];
  return x->blocks != y->blocks || x->threads != y->threads ||
         memcmp(a->words + x->first_word, b->words + y->first_word, x->word_count * sizeof(uint64_t));
}

/* How many launches differ, or `limit` if as many do or the kernels are others. */
static int batch_distance(const Batch* a, const Batch* b, int limit) {
  int distance = a->count == b->count ? 0 : limit;
  for (int k = 0; k < a->count && distance < limit; k++) {
    distance = a->launches[k].kernel == b->launches[k].kernel ? distance + launches_differ(a, b, k) : limit;
  }
  return distance;
}

static Graph* nearest_graph(Graph* graphs, const Batch* batch) {
  Graph* nearest = NULL;
  int least = batch->count / ALTERED_ONE_IN + 1;
  for (Graph* graph = graphs; graph < graphs + MOST_GRAPHS && least; graph++) {
    int distance = batch_distance(&graph->batch, batch, least);
    if (distance < least) nearest = graph, least = distance;
  }
  return nearest;
}

/* CUDA lets a replay that is still queued finish. */
static void graph_clear(Graph* graph) {
  if (graph->executable) cudaGraphExecDestroy(graph->executable);
  if (graph->graph) cudaGraphDestroy(graph->graph);
  graph->graph = graph->executable = NULL, graph->batch.count = 0;
}

static int graph_build(Graph* graph, const Batch* batch) {
  free(graph->nodes);
  void** nodes = graph->nodes = malloc(batch->count * sizeof(void*));
  int code = nodes ? cudaGraphCreate(&graph->graph, 0) : CUDA_NO_MEMORY;
  for (int k = 0; k < batch->count && !code; k++) {
    void* arguments[batch->launches[k].count + 1];
    KernelNode node = batch_node(batch, k, arguments);
    code = cudaGraphAddKernelNode(&nodes[k], graph->graph, k ? &nodes[k - 1] : NULL, k > 0, &node);
  }
  void* executable;
  if (!code && !(code = cudaGraphInstantiate(&executable, graph->graph, 0))) graph->executable = executable;
  return code;
}

/* Replays that are already queued stay as they were. */
static int graph_alter(Graph* graph, const Batch* batch) {
  int code = 0;
  for (int k = 0; k < batch->count && !code; k++) {
    if (!launches_differ(&graph->batch, batch, k)) continue;
    void* arguments[batch->launches[k].count + 1];
    KernelNode node = batch_node(batch, k, arguments);
    code = cudaGraphExecKernelNodeSetParams(graph->executable, graph->nodes[k], &node);
  }
  return code;
}

/* A call never displaces its own batches, or one with more than there is room for would replay none. */
static void remember_batch(Graph* graphs, const Batch* batch, int64_t call_number) {
  Graph* oldest = graphs;
  for (Graph* graph = graphs; graph < graphs + MOST_GRAPHS; graph++) {
    if (graph->last_call < oldest->last_call) oldest = graph;
  }
  if (oldest->last_call == call_number) return;
  graph_clear(oldest);
  batch_copy(&oldest->batch, batch);
  oldest->last_call = call_number;
}

/* An executable graph that does what the batch does, or NULL. Calls are numbered from 1. */
static void* graph_for(Graph* graphs, const Batch* batch, int64_t call_number) {
  if (batch->count < FEWEST_IN_GRAPH) return NULL;
  Graph* graph = nearest_graph(graphs, batch);
  if (!graph) return remember_batch(graphs, batch, call_number), NULL;
  if (graph->executable ? graph_alter(graph, batch) : graph_build(graph, batch)) return graph_clear(graph), NULL;
  batch_copy(&graph->batch, batch);
  graph->last_call = call_number;
  return graph->executable;
}
