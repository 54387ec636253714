/* The library as a Relax VM, for programs that load it through TVM. TVM's functions are looked up only when one does. */
#include "runtime.h"

#include <dlfcn.h>

/* TVMFFIAny, and some of its type indices. */
typedef struct {
  int32_t type, padding;
  union {
    int64_t number;
    const void* pointer;
    DLDataType dtype;
    DLDevice device;
  };
} Any;
enum { NONE, INT, DTYPE = 5, DEVICE_TYPE, DLTENSOR, TEXT, FIRST_OBJECT = 64, TENSOR_OBJECT = 70, OBJECT_HEADER = 24 };

#define TVM(name, ...) ((int (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, "TVMFFI" #name))
#define PACKED(name) \
  __attribute__((visibility("default"))) int __tvm_ffi_##name(void* self, const Any* arguments, int count, Any* result)

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static ttf_model* model;

__attribute__((destructor)) static void close_model(void) {
  if (pthread_mutex_trylock(&turn)) return;
  ttf_close(model);
  model = NULL;
}

static int raise_error(const char* message) {
  TVM(ErrorSetRaisedFromCStr, const char*, const char*)("RuntimeError", message);
  return -1;
}

static void release(const Any* value) {
  if (value->type >= FIRST_OBJECT) TVM(ObjectDecRef, const void*)(value->pointer);
}

static int call_tvm(const char* name, const Any* arguments, int count, Any* result) {
  struct { const char* data; size_t size; } text = {name, strlen(name)};
  Any function = {.type = FIRST_OBJECT};
  if (TVM(FunctionGetGlobal, void*, const void**)(&text, &function.pointer)) return -1;
  if (!function.pointer) return raise_error("TVM's runtime is not loaded.");
  int status = TVM(FunctionCall, const void*, const Any*, int32_t, Any*)(function.pointer, arguments, count, result);
  release(&function);
  return status;
}

static const DLTensor* tensor_in(const Any* value) {
  if (value->type == TENSOR_OBJECT) return (const DLTensor*)((const char*)value->pointer + OBJECT_HEADER);
  return value->type == DLTENSOR ? value->pointer : NULL;
}

/* TVM has no complex dtypes, and passes reals with a last axis of 2. What is no tensor gets no dtype. */
static DLTensor from_tvm(const Any* value, const Spec* spec) {
  DLTensor tensor = tensor_in(value) ? *tensor_in(value) : (DLTensor){0};
  bool is_pairs = tensor.dtype.code == kDLFloat && tensor.ndim && tensor.shape[tensor.ndim - 1] == 2;
  if (spec->dtype.code == kDLComplex && is_pairs) {
    tensor.dtype = (DLDataType){kDLComplex, 2 * tensor.dtype.bits, 1}, tensor.ndim--, tensor.strides = NULL;
  }
  return tensor;
}

/* A copy in TVM's own memory, which may outlive this library. */
static int to_tvm(const DLTensor* tensor, Any* result) {
  if (is_string(tensor->dtype)) return raise_error("Strings pass only through the C API and Python.");
  bool is_complex = tensor->dtype.code == kDLComplex;
  Any dims[tensor->ndim + 1], shape = {0};
  for (int axis = 0; axis <= tensor->ndim; axis++) {
    dims[axis] = (Any){.type = INT, .number = axis < tensor->ndim ? tensor->shape[axis] : 2};
  }
  if (call_tvm("ffi.Shape", dims, tensor->ndim + is_complex, &shape)) return -1;
  Any described[] = {shape, {.type = DTYPE}, {.type = DEVICE_TYPE, .device = tensor->device}, {.type = NONE}};
  described[1].dtype = is_complex ? (DLDataType){kDLFloat, tensor->dtype.bits / 2, 1} : tensor->dtype;
  int status = call_tvm("runtime.TVMTensorAllocWithScope", described, 4, result);
  release(&shape);
  if (status || !device_copy(NULL, tensor_in(result)->data, tensor->data, tensor_bytes(tensor))) return status;
  return raise_error(ttf_error());
}

/* The outputs, which are freed, and then the variables. One value alone may be `bare`. */
static int give(DLManagedTensorVersioned** outputs, int output_count, bool bare, Any* result) {
  int count = output_count + model->variables.count, status = 0;
  Any values[count + 1];
  memset(values, 0, sizeof values);
  for (int k = 0; k < count; k++) {
    DLManagedTensorVersioned* value = k < output_count ? outputs[k] : NULL;
    if (!value && !status && variable_get(model, k - output_count, &value)) status = raise_error(ttf_error());
    if (!status) status = to_tvm(&value->dl_tensor, &values[k]);
    if (value) value->deleter(value);
  }
  if (!status && bare && count == 1) return *result = values[0], 0;
  if (!status) status = call_tvm("ffi.Array", values, count, result);
  for (int k = 0; k < count; k++) release(&values[k]);
  return status;
}

static void* current_stream(void) {
  void* (*get)(int32_t, int32_t) = DEVICE == kDLCPU ? NULL : dlsym(RTLD_DEFAULT, "TVMFFIEnvGetStream");
  return get ? get(DEVICE, model->device) : NULL;
}

static int run_main(const Any* arguments, int count, Any* result) {
  const Specs *inputs = &model->signatures->inputs, *outputs = &model->signatures->outputs;
  if (count != inputs->count + model->variables.count) return raise_error("main takes the inputs and then the state.");
  void* stream = current_stream();
  DLTensor tensors[inputs->count + 1];
  DLManagedTensorVersioned* results[outputs->count + 1];
  for (int k = 0; k < inputs->count; k++) tensors[k] = from_tvm(&arguments[k], &inputs->specs[k]);
  for (int k = 0; k < model->variables.count; k++) {
    DLTensor value = from_tvm(&arguments[inputs->count + k], &model->variables.specs[k]);
    if (variable_set(model, k, &value, stream)) return raise_error(ttf_error());
  }
  ttf_request request = {.model = model, .inputs = tensors, .outputs = results,
                         .input_count = inputs->count, .output_count = outputs->count};
  if (ttf_call_on(&request, stream)) return raise_error(ttf_error());
  return give(results, outputs->count, true, result);
}

static int initial_state(const Any* arguments, int count, Any* result) {
  (void)arguments, (void)count;
  return state_reset(model) ? raise_error(ttf_error()) : give(NULL, 0, false, result);
}

/* Open the model if need be, and call `function`, if any, with nothing else running. */
static int in_turn(int (*function)(const Any*, int, Any*), const Any* arguments, int count, Any* result) {
  const char* threads = getenv("TVM_NUM_THREADS");
  pthread_mutex_lock(&turn);
  int status = !model && ttf_open(&model, threads ? atoi(threads) : 0) ? raise_error(ttf_error()) : 0;
  if (!status && function) status = function(arguments, count, result);
  pthread_mutex_unlock(&turn);
  return status;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"

PACKED(vm_load_executable) {
  Any file[] = {{.type = TEXT, .pointer = file_path()}, {.type = TEXT, .pointer = "so"}};
  return call_tvm("ffi.Module.load_from_file.so", file, 2, result);
}

PACKED(vm_initialization) { return in_turn(NULL, arguments, count, result); }
PACKED(main) { return in_turn(run_main, arguments, count, result); }
PACKED(initial_state) { return in_turn(initial_state, arguments, count, result); }

/* relax.VirtualMachine looks all of these up when it is made. */
#define REFUSED(name) PACKED(name) { return raise_error("This model is native code, so it has no " #name "."); }
REFUSED(invoke_closure) REFUSED(save_function) REFUSED(set_input) REFUSED(invoke_stateful) REFUSED(get_output)
REFUSED(get_output_arity) REFUSED(get_function_arity) REFUSED(get_function_param_name) REFUSED(set_instrument)

#pragma GCC diagnostic pop
