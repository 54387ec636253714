/* Calls of the nodes that a model leaves to TensorFlow. */
#include "runtime.h"

int ttf_run_cluster(Call* call, Value* result, int64_t cluster, const Value* arguments) {
  const ttf_request* request = call->request;
  const Object* tuple = arguments->owner;
  DLTensor inputs[tuple->value_count + 1];
  for (int k = 0; k < tuple->value_count; k++) inputs[k] = tensor_view(values_of(tuple)[k].owner, (DLDataType){0});
  if (device_finish(call)) return -1;
  const DLTensor* results;
  int count = -1;
  request->fallback->run(request->context, cluster, inputs, tuple->value_count, &results, &count);
  if (count < 0) return fail(call, TTF_CANCELLED, "A node failed in TensorFlow.");
  if (ttf_box(call, result, 0, count)) return -1;
  for (int k = 0; k < count; k++) {
    if (tensor_box(call, &values_of(result->owner)[k], &results[k], true)) return -1;
  }
  return 0;
}
