/* Calls of the nodes that a model leaves to TensorFlow. */
#include "runtime.h"

/* Found once, since the clusters' graphs lie between them. */
bool feeds_read(ttf_model* model, Json clusters) {
  Json* next = model->feeds = calloc(json_count(clusters) + 1, sizeof(Json));
  for (Json entry = json_first(clusters); next && entry; entry = json_next(entry)) *next++ = json_field(entry, "feeds");
  return model->feeds;
}

/* Put a copy in main memory in place of a tensor's elements. Only the manifest knows its dtype. */
static int download(Call* call, DLTensor* tensor, Json feed, void** copy) {
  if (tensor->dtype.code == kDLOpaqueHandle) return 0;
  DLTensor typed = *tensor;
  typed.dtype = dtype_read(json_next(json_first(feed)));
  if (typed.dtype.code == kDLComplex) typed.dtype.bits /= 2;
  int64_t bytes = tensor_bytes(&typed);
  if (!(*copy = malloc(bytes + 1))) return out_of_memory(call);
  tensor->data = *copy, tensor->device.device_type = kDLCPU;
  return device_copy(call, *copy, typed.data, bytes);
}

static int call_tensorflow(Call* call, Value* result, int64_t cluster, const DLTensor* inputs, int input_count) {
  const DLTensor* results;
  int count = -1;
  call->request->fallback->run(call->request->context, cluster, inputs, input_count, &results, &count);
  if (count < 0) return fail(call, TTF_CANCELLED, "A node failed in TensorFlow.");
  if (ttf_box(call, result, 0, count)) return -1;
  for (int k = 0; k < count; k++) {
    if (tensor_box(call, &values_of(result->owner)[k], &results[k], true)) return -1;
  }
  return 0;
}

int ttf_run_cluster(Call* call, Value* result, int64_t cluster, const Value* arguments) {
  const Object* tuple = arguments->owner;
  int count = tuple->value_count, status = 0;
  DLTensor inputs[count + 1];
  void* copies[count + 1];
  DLManagedTensorVersioned* strings[count + 1];
  Json feed = DEVICE == kDLCPU ? NULL : json_first(call->model->feeds[cluster]);
  for (int k = 0; k < count; k++) {
    const Object* boxed = values_of(tuple)[k].owner;
    copies[k] = strings[k] = NULL;
    if (holds_strings(boxed)) status = status || strings_export(call, boxed, &strings[k]);
    inputs[k] = strings[k] ? strings[k]->dl_tensor : tensor_view(boxed, (DLDataType){0});
    if (feed) status = status || download(call, &inputs[k], feed, &copies[k]), feed = json_next(feed);
  }
  status = device_finish(call) || status || call_tensorflow(call, result, cluster, inputs, count);
  for (int k = 0; k < count; k++) {
    free(copies[k]);
    if (strings[k]) strings[k]->deleter(strings[k]);
  }
  return status;
}
