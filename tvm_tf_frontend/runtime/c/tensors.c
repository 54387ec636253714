/* Tensors on their way in and out. Host code sees a complex tensor as reals with a last axis of 2. */
#include "runtime.h"

#include <stdio.h>

/* What kernels assume of an input's address. */
enum { INPUT_ALIGNMENT = 16 };

/* By DLPack's codes. */
static const char* const TYPE_NAMES[] = {"int", "uint", "float", "string", "bfloat", "complex", "bool"};

DLDataType dtype_read(Json name) {
  name += name[1] == 'q'; /* TensorFlow's quantised dtypes are plain integers. */
  for (uint8_t code = 0; code < sizeof TYPE_NAMES / sizeof *TYPE_NAMES; code++) {
    size_t length = strlen(TYPE_NAMES[code]);
    if (strncmp(name + 1, TYPE_NAMES[code], length)) continue;
    if (code == kDLOpaqueHandle) return (DLDataType)TTF_STRING;
    return (DLDataType){code, code == kDLBool ? 8 : atoi(name + 1 + length), 1};
  }
  return (DLDataType){kDLOpaqueHandle, 64, 1};
}

static int64_t* shape_read(Json shape) {
  int64_t *dims = calloc(json_count(shape) + 1, sizeof(int64_t)), *next = dims;
  for (Json dim = json_first(shape); dims && dim; dim = json_next(dim)) {
    *next++ = *dim >= '0' && *dim <= '9' ? atoll(dim) : -1;
  }
  return dims;
}

static int hex_value(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

/* The manifest has a default as its shape and its bytes in hex, those of each string apart. */
static bool default_read(Spec* spec, Json value) {
  Json shape = json_first(value);
  if (!shape) return true;
  Json parts = json_next(shape);
  size_t header = is_string(spec->dtype) ? json_count(parts) * sizeof(ttf_string) : 0, size = header + 1;
  for (Json hex = json_first(parts); hex; hex = json_next(hex)) size += json_length(hex) / 2;
  char* data = malloc(size);
  spec->preset = (DLTensor){data, {kDLCPU, 0}, json_count(shape), spec->dtype, shape_read(shape), NULL, 0};
  if (!data) return false;
  char* next = data + header;
  ttf_string* item = (ttf_string*)data;
  for (Json hex = json_first(parts); hex; hex = json_next(hex)) {
    int count = json_length(hex) / 2;
    if (header) *item++ = (ttf_string){next, count};
    for (int k = 0; k < count; k++) *next++ = hex_value(hex[2 * k + 1]) << 4 | hex_value(hex[2 * k + 2]);
  }
  return spec->preset.shape;
}

bool specs_read(Specs* result, Json array) {
  if (!(result->specs = calloc(json_count(array) + 1, sizeof(Spec)))) return false;
  for (Json item = json_first(array); item; item = json_next(item)) {
    Spec* spec = &result->specs[result->count++];
    Json shape = json_field(item, "shape");
    spec->name = json_field(item, "name"), spec->dtype_name = json_field(item, "dtype");
    spec->dtype = dtype_read(spec->dtype_name);
    spec->rank = json_count(shape);
    if (!(spec->shape = shape_read(shape)) || !default_read(spec, json_field(item, "default"))) return false;
  }
  return true;
}

void specs_free(Specs* specs) {
  for (Spec* spec = specs->specs; spec < specs->specs + specs->count; spec++) {
    free(spec->shape), free(spec->preset.shape), free(spec->preset.data);
  }
  free(specs->specs);
}

/* -1 if it overflows. */
int64_t tensor_bytes(const DLTensor* tensor) {
  int64_t bytes = tensor->dtype.bits / 8;
  bool overflows = false;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (!tensor->shape[axis]) return 0;
    overflows |= __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes);
  }
  return overflows ? -1 : bytes;
}

static bool is_row_major(const DLTensor* tensor) {
  int64_t stride = 1;
  for (int axis = tensor->ndim; tensor->strides && axis--; stride *= tensor->shape[axis]) {
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) return false;
  }
  return true;
}

static const char* mismatch(const Spec* spec, const DLTensor* tensor, int device_id) {
  if (memcmp(&tensor->dtype, &spec->dtype, sizeof spec->dtype)) return "has another dtype";
  if (tensor->ndim != spec->rank) return "has another rank";
  if (tensor->ndim && !tensor->shape) return "has no shape";
  for (int axis = 0; axis < spec->rank; axis++) {
    int64_t size = tensor->shape[axis];
    if (size < 0 || (spec->shape[axis] >= 0 && size != spec->shape[axis])) return "has another shape";
  }
  DLDevice device = tensor->device;
  bool is_ours = device.device_type == DEVICE && device.device_id == device_id && !is_string(spec->dtype);
  if (device.device_type != kDLCPU && !is_ours) return "is on another device";
  int64_t bytes = tensor_bytes(tensor);
  if (bytes < 0) return "is too large for any memory";
  if (bytes && !tensor->data) return "has no data";
  if (bytes && !is_row_major(tensor)) return "is not contiguous";
  return is_string(spec->dtype) ? strings_mismatch(tensor) : NULL;
}

int tensor_check(Call* call, const Spec* spec, const DLTensor* tensor, const char* role) {
  const char* problem = mismatch(spec, tensor, call->model->device);
  if (!problem) return 0;
  char dims[256] = "";
  for (int axis = 0; axis < spec->rank; axis++) {
    size_t used = strlen(dims);
    const char* format = spec->shape[axis] < 0 ? "%s?" : "%s%lld";
    snprintf(dims + used, sizeof dims - used, format, axis ? ", " : "", (long long)spec->shape[axis]);
  }
  return fail(call, TTF_USAGE_ERROR, "The %s '%.*s' must be %.*s[%s], but %s.", role, JSON_TEXT(spec->name),
              JSON_TEXT(spec->dtype_name), dims, problem);
}

static int copy_in(Call* call, Value* result, const char* data, int64_t bytes) {
  return ttf_allocate(call, result, bytes) || device_copy(call, result->data, data, bytes);
}

int tensor_box(Call* call, Value* result, const DLTensor* tensor, bool copies) {
  if (is_handle(tensor->dtype)) return handle_new(call, result, tensor->data);
  if (is_string(tensor->dtype)) return strings_box(call, result, tensor);
  bool is_complex = tensor->dtype.code == kDLComplex;
  if (ttf_box(call, result, tensor->ndim + is_complex, 1)) return -1;
  int64_t* dims = numbers_of(result->owner);
  for (int axis = 0; axis < tensor->ndim; axis++) dims[axis] = tensor->shape[axis];
  if (is_complex) dims[tensor->ndim] = 2;
  char* data = (char*)tensor->data + tensor->byte_offset;
  int64_t bytes = tensor_bytes(tensor);
  /* An empty tensor may have no address at all. */
  if (copies || !bytes || tensor->device.device_type != DEVICE || (uintptr_t)data % INPUT_ALIGNMENT) {
    return copy_in(call, values_of(result->owner), data, bytes);
  }
  values_of(result->owner)->data = data;
  return 0;
}

DLTensor tensor_view(const Object* boxed, DLDataType dtype) {
  if (boxed->kind == HANDLE) return (DLTensor){.data = *(void**)boxed->data, .dtype = {kDLOpaqueHandle, 64, 1}};
  int rank = boxed->number_count - (dtype.code == kDLComplex);
  return (DLTensor){values_of(boxed)->data, {DEVICE, 0}, rank, dtype, numbers_of(boxed), NULL, 0};
}

int tensor_keep(Call* call, Object* boxed, DLDataType dtype) {
  Value* parts = values_of(boxed);
  if (is_string(dtype)) return tensor_keep(call, parts[0].owner, SPAN_DTYPE) || tensor_keep(call, parts[1].owner, HEAP_DTYPE);
  DLTensor view = tensor_view(boxed, dtype);
  return parts->owner ? 0 : copy_in(call, parts, view.data, tensor_bytes(&view));
}

/* An output. Its elements are a pooled block, or follow its shape and strides. */
typedef struct {
  DLManagedTensorVersioned managed;
  Heap* heap;
  Object* block;
  int64_t dims[];
} Output;

static void delete_output(DLManagedTensorVersioned* managed) {
  Output* output = (Output*)managed;
  if (output->block) heap_take_back(output->heap, output->block);
  free(output);
}

bool output_is_ours(const DLManagedTensorVersioned* managed) { return managed->deleter == delete_output; }
Object* output_block(DLManagedTensorVersioned* managed) { return ((Output*)managed)->block; }

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

DLManagedTensorVersioned* output_new(const DLTensor* like, size_t bytes) {
  size_t header = aligned(sizeof(Output) + 2 * like->ndim * sizeof(int64_t));
  Output* output = aligned_alloc(ALIGNMENT, header + aligned(bytes));
  if (!output) return NULL;
  DLTensor own = {(char*)output + header, {kDLCPU, 0}, like->ndim, like->dtype, output->dims, output->dims + like->ndim, 0};
  *output = (Output){{{1, 0}, NULL, delete_output, 0, own}, NULL, NULL};
  uint64_t stride = 1;
  for (int axis = like->ndim; axis--; stride *= own.shape[axis]) own.shape[axis] = like->shape[axis], own.strides[axis] = stride;
  return &output->managed;
}

static bool has_input_on_device(const ttf_request* request) {
  for (int k = 0; k < request->input_count; k++) {
    if (request->inputs[k].device.device_type == DEVICE) return true;
  }
  return false;
}

/* With `may_take`, elements that nothing else refers to leave the record and are not copied. */
int tensor_export(Call* call, Object* boxed, DLDataType dtype, bool may_take, DLManagedTensorVersioned** result) {
  if (holds_strings(boxed)) return strings_export(call, boxed, result);
  DLTensor tensor = tensor_view(boxed, dtype);
  int64_t bytes = boxed->kind == HANDLE ? 0 : tensor_bytes(&tensor);
  Value elements = {0};
  if (boxed->kind == HANDLE) {
    boxed->is_output = true;
  } else if (DEVICE == kDLCPU || has_input_on_device(call->request)) {
    Object* block = values_of(boxed)->owner;
    if (may_take && block && block->is_pooled && block->references == 1 && boxed->references == 1) {
      elements = *values_of(boxed), values_of(boxed)->owner = NULL;
    } else if (DEVICE != kDLCPU && copy_in(call, &elements, tensor.data, bytes)) {
      return ttf_release(call, &elements), -1;
    }
  }
  Output* output = (Output*)output_new(&tensor, elements.owner ? 0 : bytes);
  Object* block = output && elements.owner && DEVICE != kDLCPU ? block_exchange(call, elements.owner) : elements.owner;
  if (!output || (elements.owner && !block)) return free(output), ttf_release(call, &elements), out_of_memory(call);
  DLTensor* own = &output->managed.dl_tensor;
  if (elements.owner) {
    output->heap = heap_lend(call), output->block = block;
    own->data = elements.data, own->device = (DLDevice){DEVICE, call->model->device};
  } else if (boxed->kind == HANDLE) {
    own->data = tensor.data;
  } else if (device_copy(call, own->data, tensor.data, bytes)) {
    return free(output), -1;
  }
  *result = &output->managed;
  return 0;
}
