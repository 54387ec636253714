/* GPU 0 as the device.
 *
 * All work goes to the default stream, which runs it in order. So a block may pass to another call while kernels that
 * use it are still queued, and calls need not take turns.
 */
#include "runtime.h"

#include <stdio.h>

/* As much of CUDA's runtime as is used, so that no header of the toolkit is needed. A NULL stream is the default. */
enum { CUDA_NO_MEMORY = 2, CUDA_STUB_DRIVER = 34, CUDA_OLD_DRIVER = 35, CUDA_NO_DEVICE = 100, CUDA_ANY_DIRECTION = 4 };
typedef struct { unsigned x, y, z; } Dim3;
typedef struct {
  const void* kernel;
  Dim3 grid, block;
  unsigned shared_bytes;
  void **arguments, **extra;
} KernelNode;

const char* cudaGetErrorString(int error);
int cudaGetDeviceCount(int* count);
int cudaGetDevice(int* device);
int cudaSetDevice(int device);
int cudaMalloc(void** memory, size_t bytes);
int cudaFree(void* memory);
int cudaMemcpy(void* target, const void* source, size_t bytes, int direction);
int cudaStreamSynchronize(void* stream);
int cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes, void* stream);
int cudaGraphCreate(void** graph, unsigned flags);
int cudaGraphAddKernelNode(void** node, void* graph, void* const* after, size_t after_count, const KernelNode* launch);
int cudaGraphInstantiate(void** executable, void* graph, unsigned long long flags);
int cudaGraphLaunch(void* executable, void* stream);
int cudaGraphDestroy(void* graph);
int cudaGraphExecDestroy(void* executable);

const DLDeviceType DEVICE = kDLCUDA;

/* The thread may have chosen another GPU, through another library. It gets that one back. */
#define ON_GPU_0(operation)                      \
  ({                                             \
    int chosen = 0, outcome = 0;                 \
    cudaGetDevice(&chosen);                      \
    if (chosen) outcome = cudaSetDevice(0);      \
    if (!outcome) outcome = (operation);         \
    if (chosen) cudaSetDevice(chosen);           \
    outcome;                                     \
  })

/* A kernel's fault shows in whichever operation next waits for the GPU. */
static int check_cuda(Call* call, int code) {
  if (code == CUDA_NO_MEMORY) return out_of_memory(call);
  return code ? fail(call, TTF_RUN_ERROR, "The GPU failed: %s (CUDA error %d).", cudaGetErrorString(code), code) : 0;
}

const char* device_open(void) {
  static _Thread_local char problem[256];
  int count, code = cudaGetDeviceCount(&count);
  if (code == CUDA_STUB_DRIVER || code == CUDA_OLD_DRIVER || code == CUDA_NO_DEVICE) {
    return "There is no GPU here, or NVIDIA's driver is missing or older than CUDA 13 needs.";
  }
  /* Freeing nothing makes the context, whose failure would otherwise pass for a lack of memory. */
  if (!code && !(code = ON_GPU_0(cudaFree(NULL)))) return NULL;
  snprintf(problem, sizeof problem, "The GPU cannot be used: %s (CUDA error %d).", cudaGetErrorString(code), code);
  return problem;
}

/* Aligned to 256 bytes. For no bytes CUDA would give NULL. */
void* device_allocate(size_t bytes) {
  void* memory;
  return ON_GPU_0(cudaMalloc(&memory, bytes ? bytes : 1)) ? NULL : memory;
}

void device_free(void* memory, size_t bytes) { (void)bytes, ON_GPU_0(cudaFree(memory)); }

int device_copy(Call* call, void* target, const void* source, size_t bytes) {
  return bytes ? check_cuda(call, ON_GPU_0(cudaMemcpy(target, source, bytes, CUDA_ANY_DIRECTION))) : 0;
}

/* For a caller that has outputs on the GPU, and no CUDA runtime of its own. */
__attribute__((visibility("default"))) int ttf_cuda_copy(void* target, const void* source, size_t bytes) {
  return device_copy(NULL, target, source, bytes);
}

/* Graphs. A run of launches is recorded node by node as it first runs. Capturing a stream instead would forbid other
 * threads some uses of CUDA meanwhile. Nodes hold addresses in the arena, so graphs belong to the arena's call. */

typedef struct {
  /* The graph being recorded, if any, and its last node. */
  void *recording, *last;
  int64_t count;
  void* executables[];
} Graphs;

static void stop_recording(Graphs* graphs) {
  if (!graphs || !graphs->recording) return;
  cudaGraphDestroy(graphs->recording);
  graphs->recording = graphs->last = NULL;
}

static Graphs* graphs_with(Call* call, int64_t number) {
  Graphs* graphs = call->device;
  int64_t count = graphs ? graphs->count : 0;
  if (number < count) return graphs;
  if (!(graphs = realloc(graphs, sizeof(Graphs) + (number + 1) * sizeof(void*)))) return NULL;
  *graphs = (Graphs){.count = number + 1};
  while (count <= number) graphs->executables[count++] = NULL;
  return call->device = graphs;
}

/* Replay a graph, or else set `must_launch`: host code then launches its kernels, and calls `ttf_end_graph`. */
int ttf_begin_graph(Call* call, int64_t* must_launch, int64_t number) {
  *must_launch = true;
  if (call->request->profile) return 0;
  Graphs* graphs = graphs_with(call, number);
  if (!graphs) return out_of_memory(call);
  if (!graphs->executables[number]) return check_cuda(call, ON_GPU_0(cudaGraphCreate(&graphs->recording, 0)));
  *must_launch = false;
  call->fuel = 0; /* A graph's kernels do not count their work. */
  return check_cuda(call, ON_GPU_0(cudaGraphLaunch(graphs->executables[number], NULL)));
}

int ttf_end_graph(Call* call, int64_t number) {
  Graphs* graphs = call->device;
  if (call->request->profile) return 0;
  void* executable;
  int code = ON_GPU_0(cudaGraphInstantiate(&executable, graphs->recording, 0));
  if (!code) graphs->executables[number] = executable;
  stop_recording(graphs);
  return check_cuda(call, code);
}

void device_forget(Call* call) {
  Graphs* graphs = call->device;
  for (int64_t k = 0; graphs && k < graphs->count; k++) {
    if (graphs->executables[k]) cudaGraphExecDestroy(graphs->executables[k]);
  }
  free(graphs);
  call->device = NULL;
}

/* A call that failed may have left a graph half recorded. */
int device_finish(Call* call) {
  stop_recording(call->device);
  return check_cuda(call, ON_GPU_0(cudaStreamSynchronize(NULL)));
}

/* What launch.cuh calls */

static int launch_and_record(Graphs* graphs, const KernelNode* launch) {
  int code = cudaLaunchKernel(launch->kernel, launch->grid, launch->block, launch->arguments, 0, NULL);
  if (code || !graphs || !graphs->recording) return code;
  void* before = graphs->last;
  return cudaGraphAddKernelNode(&graphs->last, graphs->recording, before ? &before : NULL, before != NULL, launch);
}

/* Gives CUDA's error code. */
int ttf_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments) {
  KernelNode launch = {kernel, {blocks, 1, 1}, {threads, 1, 1}, 0, arguments, NULL};
  return ON_GPU_0(launch_and_record(this_lane->call->device, &launch));
}

void ttf_launch_failed(const char* message) { fail(this_lane->call, TTF_RUN_ERROR, "%s", message); }
