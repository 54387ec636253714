/* A GPU as the device.
 *
 * All of a call's work goes to one stream, and is complete when the call ends. Launches are held back until something
 * needs their results or there are many, so that a batch which recurs can be replayed as one graph.
 */
#include "runtime.h"

#include <dlfcn.h>
#include <stdio.h>

#include "cuda_api.h"
#include "cuda_graphs.h"

/* What is queued cannot be cancelled, so the host gets only so many kernels ahead: with a timeout, one batch. */
enum { LONGEST_BATCH = 256, MOST_QUEUED = 16 * LONGEST_BATCH, TIMED_LAUNCHES = 4 };

#define EXPORTED __attribute__((visibility("default")))
#define FORKED "CUDA cannot be used in a process that was forked after it had started. Spawn the process instead."

const DLDeviceType DEVICE = kDLCUDA;

typedef struct {
  Batch batch;
  Graph graphs[MOST_GRAPHS];
  /* `queued` counts the kernels and copies since the last wait. */
  int64_t call_number, queued;
} Queue;

static cuCtxGetCurrent_t* get_context;
static cuCtxSetCurrent_t* set_context;
static cuPointerGetAttribute_t* ask_about_pointer;
/* The fork in which CUDA started, or 0. */
static atomic_uint started_in;

static bool is_forked(void) { return started_in && started_in != fork_count(); }

/* What a thread had chosen. Its context is restored rather than its device's number, since a thread that has none
 * reports GPU 0, and choosing that would make a context there. */
typedef struct {
  void* context;
  int capture_mode;
} Choices;

/* Unless the mode is relaxed, to allocate, free or wait would fail while any thread captures a graph, and spoil it. */
static int enter_gpu(Choices* before, int gpu) {
  *before = (Choices){NULL, CUDA_RELAXED};
  get_context(&before->context);
  int code = cudaSetDevice(gpu);
  if (!code) cudaThreadExchangeStreamCaptureMode(&before->capture_mode);
  return code;
}

static int leave_gpu(Choices* before, int code) {
  cudaThreadExchangeStreamCaptureMode(&before->capture_mode);
  set_context(before->context);
  return code;
}

#define ON_GPU(gpu, operation)                                               \
  ({                                                                         \
    Choices before;                                                          \
    int entered = is_forked() ? CUDA_NOT_STARTED : enter_gpu(&before, gpu);  \
    entered ? entered : leave_gpu(&before, operation);                       \
  })

/* A kernel's fault shows in whichever operation next waits for the GPU. */
static int check_cuda(Call* call, int code) {
  if (!code) return 0;
  if (code == CUDA_NO_MEMORY) return out_of_memory(call);
  if (is_forked()) return fail(call, TTF_RUN_ERROR, FORKED);
  return fail(call, TTF_RUN_ERROR, "The GPU failed: %s (CUDA error %d).", cudaGetErrorString(code), code);
}

static bool find_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return false;
  get_context = dlsym(driver, "cuCtxGetCurrent"), set_context = dlsym(driver, "cuCtxSetCurrent");
  ask_about_pointer = dlsym(driver, "cuPointerGetAttribute");
  if (get_context && set_context && ask_about_pointer) started_in = fork_count();
  return started_in;
}

const char* device_open(int gpu) {
  static _Thread_local char problem[256];
  if (is_forked()) return FORKED;
  int count, code = cudaGetDeviceCount(&count);
  if (code == CUDA_STUB_DRIVER || code == CUDA_OLD_DRIVER || code == CUDA_NO_DEVICE ||
      (!code && !started_in && !find_driver())) {
    return "There is no GPU here, or NVIDIA's driver is missing or older than CUDA 13 needs.";
  }
  if (!code && gpu >= count) {
    snprintf(problem, sizeof problem, "There is no GPU %d here: the last is GPU %d.", gpu, count - 1);
    return problem;
  }
  /* Freeing nothing makes the context, whose failure would otherwise pass for a lack of memory. */
  if (!code && !(code = ON_GPU(gpu, cudaFree(NULL)))) return NULL;
  snprintf(problem, sizeof problem, "The GPU cannot be used: %s (CUDA error %d).%s", cudaGetErrorString(code), code,
           code == CUDA_NOT_STARTED ? " " FORKED : "");
  return problem;
}

/* Aligned to 256 bytes. For no bytes CUDA would give NULL. */
void* device_allocate(int gpu, size_t bytes) {
  void* memory;
  return ON_GPU(gpu, cudaMalloc(&memory, bytes ? bytes : 1)) ? NULL : memory;
}

/* This waits for all that may still use the memory. */
void device_free(int gpu, void* memory, size_t bytes) { (void)bytes, ON_GPU(gpu, cudaFree(memory)); }

/* Streams */

/* A value that is the same only for the same stream. */
static void* stream_identity(void* stream) {
  return stream == (void*)CUDA_DEFAULT_STREAM ? NULL : stream == (void*)CUDA_THREADS_STREAM ? ANY_STREAM : stream;
}

void* device_stream(const Call* call) { return stream_identity(call->stream); }

int device_begin(Call* call) {
  if (is_forked()) return fail(call, TTF_RUN_ERROR, FORKED);
  if (!call->queue && !(call->queue = calloc(1, sizeof(Queue)))) return out_of_memory(call);
  ((Queue*)call->queue)->call_number++;
  int is_capturing = 0;
  if (!call->stream) return 0;
  if (check_cuda(call, ON_GPU(call->model->device, cudaStreamIsCapturing(call->stream, &is_capturing)))) return -1;
  return is_capturing ? fail(call, TTF_USAGE_ERROR, "A call waits for its stream, so it cannot be captured.") : 0;
}

static int launch_failed(Call* call, const char* routine, int code) {
  if (code == CUDA_NO_MEMORY) return out_of_memory(call);
  const char* too_old = "this GPU is older than the one that the model is compiled for, so compile it again here";
  return fail(call, TTF_RUN_ERROR, "CUDA could not launch %s: %s.", routine ? routine : "a kernel",
              code == CUDA_OLD_GPU ? too_old : cudaGetErrorString(code));
}

static int launch_batch(Call* call, Queue* queue) {
  const Batch* batch = &queue->batch;
  void* graph = call->request->profile ? NULL : graph_for(queue->graphs, batch, queue->call_number);
  if (graph) return cudaGraphLaunch(graph, call->stream);
  for (int k = 0; k < batch->count; k++) {
    void* arguments[batch->launches[k].count + 1];
    KernelNode node = batch_node(batch, k, arguments);
    int code = cudaLaunchKernel(node.kernel, node.grid, node.block, arguments, 0, call->stream);
    if (code) return launch_failed(call, batch->launches[k].routine, code), code;
  }
  return 0;
}

/* Gives CUDA's error code. What a call that has failed still holds back is dropped. */
static int flush_batch(Call* call) {
  Queue* queue = call->queue;
  if (!queue->batch.count) return 0;
  int code = call->status ? 0 : ON_GPU(call->model->device, launch_batch(call, queue));
  queue->queued += queue->batch.count;
  queue->batch.count = queue->batch.word_count = 0;
  return code;
}

void device_inherit(Call* call) { ((Queue*)call->queue)->queued++; }

int device_finish(Call* call) {
  Queue* queue = call->queue;
  if (!queue) return 0;
  int status = check_cuda(call, flush_batch(call));
  if (!queue->queued) return status;
  queue->queued = 0;
  call->fuel = 0; /* Time has passed that no count of work shows. */
  return check_cuda(call, ON_GPU(call->model->device, cudaStreamSynchronize(call->stream))) || status;
}

static int clear_graphs(Graph* graphs) {
  for (int k = 0; k < MOST_GRAPHS; k++) graph_clear(&graphs[k]);
  return 0;
}

void device_forget(Call* call) {
  Queue* queue = call->queue;
  if (!queue) return;
  ON_GPU(call->model->device, clear_graphs(queue->graphs));
  for (int k = 0; k < MOST_GRAPHS; k++) batch_free(&queue->graphs[k].batch), free(queue->graphs[k].nodes);
  batch_free(&queue->batch);
  free(queue);
}

/* Copies */

/* The driver needs no context to say, where the runtime might make one on the thread's device. */
static int gpu_of(const void* pointer, int otherwise) {
  int gpu;
  return is_forked() || ask_about_pointer(&gpu, CUDA_DEVICE_NUMBER, pointer) ? otherwise : gpu;
}

static int copy_and_wait(void* target, const void* source, size_t bytes) {
  int code = cudaMemcpyAsync(target, source, bytes, CUDA_ANY_DIRECTION, NULL);
  return code ? code : cudaStreamSynchronize(NULL);
}

int device_copy(Call* call, void* target, const void* source, size_t bytes) {
  if (!bytes) return 0;
  if (!call) return check_cuda(NULL, ON_GPU(gpu_of(source, gpu_of(target, 0)), copy_and_wait(target, source, bytes)));
  if (check_cuda(call, flush_batch(call))) return -1;
  ((Queue*)call->queue)->queued++;
  int gpu = call->model->device;
  return check_cuda(call, ON_GPU(gpu, cudaMemcpyAsync(target, source, bytes, CUDA_ANY_DIRECTION, call->stream)));
}

/* For a caller that has outputs on the GPU, and no CUDA runtime of its own. */
EXPORTED int ttf_cuda_copy(void* target, const void* source, size_t bytes) {
  /* The output may be another library's. */
  if (!started_in && !find_driver()) return fail(NULL, TTF_RUN_ERROR, "NVIDIA's driver is missing.");
  return device_copy(NULL, target, source, bytes);
}

/* For a caller that may free an output while work on another stream than its call's still uses it. */
EXPORTED void ttf_cuda_share(DLManagedTensorVersioned* output, void* stream) {
  if (!output) return;
  if (!output_is_ours(output)) {
    void (*share)(DLManagedTensorVersioned*, void*) = function_beside(output->deleter, "ttf_cuda_share");
    if (share && share != ttf_cuda_share) share(output, stream);
    return;
  }
  Object* block = output_block(output);
  if (block && block->stream != stream_identity(stream)) block->stream = ANY_STREAM;
}

/* What launch.cuh calls. The first two give CUDA's error code. */

int ttf_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments, const unsigned* sizes, int count) {
  Launch launch = {.kernel = kernel, .blocks = blocks, .threads = threads, .sizes = sizes, .count = count};
  return batch_add(&((Queue*)this_lane->call->queue)->batch, launch, arguments) ? 0 : CUDA_NO_MEMORY;
}

static int time_launches(const KernelNode* node, void* stream, double* seconds) {
  void *start = NULL, *end = NULL;
  float milliseconds = 0;
  int code = cudaEventCreate(&start);
  if (!code) code = cudaEventCreate(&end);
  for (int k = 0; k <= TIMED_LAUNCHES && !code; k++) {
    code = cudaLaunchKernel(node->kernel, node->grid, node->block, node->arguments, 0, stream);
    if (!code && !k) code = cudaEventRecord(start, stream); /* The first loads the code and fills the caches. */
  }
  if (!code) code = cudaEventRecord(end, stream);
  if (!code) code = cudaStreamSynchronize(stream);
  if (!code) code = cudaEventElapsedTime(&milliseconds, start, end);
  if (start) cudaEventDestroy(start);
  if (end) cudaEventDestroy(end);
  *seconds = milliseconds / 1e3 / TIMED_LAUNCHES;
  return code;
}

int ttf_time_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments, double* seconds) {
  Call* call = this_lane->call;
  KernelNode node = {kernel, {blocks, 1, 1}, {threads, 1, 1}, 0, arguments, NULL};
  int code = flush_batch(call);
  ((Queue*)call->queue)->queued++;
  *seconds = 0;
  return code ? code : ON_GPU(call->model->device, time_launches(&node, call->stream, seconds));
}

/* After a routine's launches, with the first error among them. */
int ttf_end_routine(const char* name, int code) {
  Call* call = this_lane->call;
  Queue* queue = call->queue;
  Batch* batch = &queue->batch;
  if (code) return launch_failed(call, name, code), -1;
  for (int k = batch->count; k-- && !batch->launches[k].routine;) batch->launches[k].routine = name;
  if (batch->count < LONGEST_BATCH) return 0;
  bool must_wait = call->deadline || queue->queued + batch->count >= MOST_QUEUED;
  return (must_wait ? device_finish(call) : check_cuda(call, flush_batch(call))) ? -1 : 0;
}
