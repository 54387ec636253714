/* As much of CUDA as is used, so that no header of the toolkit is needed. A NULL stream is the default one. */
#pragma once
#include <stddef.h>

enum {
  CUDA_NO_MEMORY = 2,
  CUDA_NOT_STARTED = 3,
  CUDA_STUB_DRIVER = 34,
  CUDA_OLD_DRIVER = 35,
  CUDA_NO_DEVICE = 100,
  CUDA_OLD_GPU = 209,
  CUDA_ANY_DIRECTION = 4,
  CUDA_RELAXED = 2,
  CUDA_DEVICE_NUMBER = 9,
  CUDA_DEFAULT_STREAM = 1,
  CUDA_THREADS_STREAM = 2,
};

typedef struct { unsigned x, y, z; } Dim3;

typedef struct {
  const void* kernel;
  Dim3 grid, block;
  unsigned shared_bytes;
  void **arguments, **extra;
} KernelNode;

const char* cudaGetErrorString(int error);
int cudaGetDeviceCount(int* count);
int cudaSetDevice(int device);
int cudaThreadExchangeStreamCaptureMode(int* mode);
int cudaMalloc(void** memory, size_t bytes);
int cudaFree(void* memory);
int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int direction, void* stream);
int cudaStreamIsCapturing(void* stream, int* status);
int cudaStreamSynchronize(void* stream);
int cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes, void* stream);
int cudaEventCreate(void** event);
int cudaEventRecord(void* event, void* stream);
int cudaEventElapsedTime(float* milliseconds, void* start, void* end);
int cudaEventDestroy(void* event);
int cudaGraphCreate(void** graph, unsigned flags);
int cudaGraphAddKernelNode(void** node, void* graph, void* const* after, size_t after_count, const KernelNode* launch);
int cudaGraphInstantiate(void** executable, void* graph, unsigned long long flags);
int cudaGraphExecKernelNodeSetParams(void* executable, void* node, const KernelNode* launch);
int cudaGraphLaunch(void* executable, void* stream);
int cudaGraphDestroy(void* graph);
int cudaGraphExecDestroy(void* executable);

/* The driver's, which are looked up, since a library must load where there is none. */
typedef int cuCtxGetCurrent_t(void** context);
typedef int cuCtxSetCurrent_t(void* context);
typedef int cuPointerGetAttribute_t(void* value, int attribute, const void* pointer);
