/* The C API of a compiled model.
 *
 * A function that returns an int gives 0 or a ttf_status, and then ttf_error() says why. A model may be called from
 * several threads at once. Calls of a model with state take turns, and one that fails leaves the state as it was.
 */
#ifndef TTF_H_
#define TTF_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#ifndef DLPACK_DLPACK_H_ /* As much of DLPack 1's layout as this API uses. */
typedef enum { kDLCPU = 1, kDLCUDA = 2 } DLDeviceType;
enum { kDLInt, kDLUInt, kDLFloat, kDLOpaqueHandle, kDLBfloat, kDLComplex, kDLBool };
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape, *strides; /* Strides count elements. NULL means row-major. */
  uint64_t byte_offset;
} DLTensor;
#elif defined(DLPACK_VERSION) && DLPACK_VERSION < 80
enum { kDLBool = 6 };
#endif

#ifndef DLPACK_MAJOR_VERSION /* A dlpack.h from before release 1 lacks these. */
typedef struct { uint32_t major, minor; } DLPackVersion;
typedef struct DLManagedTensorVersioned {
  DLPackVersion version;
  void* manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned* self);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

#pragma GCC visibility push(default)

typedef struct ttf_model ttf_model;

/* An element of a tensor of strings, which is always in main memory. The bytes need not end with a NUL. */
typedef struct {
  const char* data;
  size_t size;
} ttf_string;
#define TTF_STRING {kDLOpaqueHandle, 128, 1} /* The DLDataType of such a tensor. */

typedef enum {
  TTF_OK,
  TTF_USAGE_ERROR, /* An argument is wrong. */
  TTF_LOAD_ERROR,  /* The file is damaged, or this machine cannot run it. */
  TTF_RUN_ERROR,   /* A node failed on these inputs, as it does in TensorFlow. */
  TTF_OUT_OF_MEMORY,
  TTF_TIMED_OUT,
  TTF_CANCELLED,
} ttf_status;

/* Open this library's model. With 0 threads it uses every core that the process may. */
int ttf_open(ttf_model** model, int threads);

/* Run a signature, or with NULL the first. Inputs are row-major, and are only read. A zeroed DLTensor stands for that
 * input's default. The caller calls each output's deleter, which it may do on any thread and after ttf_close, for as
 * long as the library is loaded. Outputs are in main memory, unless the model is for CUDA and an input is on its GPU:
 * then they all stay there. */
int ttf_run(ttf_model* model, const char* signature, const DLTensor* inputs, int input_count,
            DLManagedTensorVersioned** outputs, int output_count);

/* This thread's last error. It names the node at fault. */
const char* ttf_error(void);

/* Free a model, no call of which may be running. NULL is allowed. */
void ttf_close(ttf_model* model);

/* The manifest as JSON, with the name, dtype and shape of every input, output and variable. */
const char* ttf_manifest(ttf_model* model);

/* Copy a variable that the model writes, out or in. */
int ttf_get_state(ttf_model* model, const char* name, DLManagedTensorVersioned** value);
int ttf_set_state(ttf_model* model, const char* name, const DLTensor* value);
int ttf_reset_state(ttf_model* model);

/* Threads for kernels. `share` calls `work(data, 0)` itself, and may meanwhile have other threads call it with
 * distinct lanes below `threads`. It returns when all those calls have. */
typedef struct ttf_pool {
  void (*share)(const struct ttf_pool* pool, int threads, void (*work)(void* data, int lane), void* data);
} ttf_pool;

/* This library's pool, for the models of other libraries. The library must then stay loaded. */
const ttf_pool* ttf_lend_pool(void);

/* Zero is the default of every field here and in a ttf_request. */
typedef struct {
  int threads;
  /* The most bytes of tensors that a call may hold at once, beside its inputs, the weights and the state. */
  uint64_t memory_limit;
  /* Another model's file. This is how one program runs several: it links to any one, and opens the rest by path. */
  const char* path;
  const ttf_pool* pool;
  /* For a loader that has read the file itself. Both must outlive the model. */
  const char* manifest;
  const void* const* weights;
} ttf_options;

int ttf_open_with(ttf_model** model, const ttf_options* options);

/* The same, on the GPU of this number. The others use GPU 0. */
int ttf_open_on(ttf_model** model, const ttf_options* options, int device);

/* Runs the nodes that a model leaves to TensorFlow. Tensors come with their shapes alone, and a complex one as reals
 * with a last axis of 2. A variant is a kDLOpaqueHandle of 64 bits, whose `data` is a number of the caller's choice;
 * outputs of the model may be too. */
typedef struct {
  /* The results must last until its next call. If it does not set their count, the model's call is cancelled. */
  void (*run)(void* context, int64_t cluster, const DLTensor* inputs, int input_count, const DLTensor** results,
              int* result_count);
  void (*forget)(void* handle, void* context);
} ttf_fallback;

typedef struct {
  ttf_model* model;
  const char* signature;
  const DLTensor* inputs;
  DLManagedTensorVersioned** outputs;
  int input_count, output_count;
  /* An output of fixed shape whose entry is not NULL is copied there, in main memory, and not to `outputs`. */
  void* const* buffers;
  double timeout; /* in seconds */
  /* Asked a few times a second, on the calling thread. */
  int (*is_cancelled)(void* context);
  const ttf_fallback* fallback;
  void* context;
  /* For each of the manifest's kernels, two counters to add to: calls and nanoseconds. The state is left as it is. */
  int64_t* profile;
} ttf_request;

/* ttf_run, with more to say. */
int ttf_call(const ttf_request* request);

/* The same, with all of the call's work on a cudaStream_t of the model's GPU, and complete when it returns. The others
 * use the default stream, NULL. A model for a CPU ignores the stream. */
int ttf_call_on(const ttf_request* request, void* stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
#endif
