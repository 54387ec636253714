/* Strings on their way in and out. Inside, each is a span of a heap: `start << 32 | length`. */
#include "runtime.h"

static const size_t HEAP_LIMIT = (size_t)1 << 31;

static const ttf_string* items_of(const DLTensor* tensor, int64_t* count) {
  *count = tensor_bytes(tensor) / sizeof(ttf_string);
  return *count ? (const ttf_string*)((const char*)tensor->data + tensor->byte_offset) : NULL;
}

const char* strings_mismatch(const DLTensor* tensor) {
  int64_t count;
  const ttf_string* items = items_of(tensor, &count);
  for (int64_t k = 0; k < count; k++) {
    if (items[k].size && !items[k].data) return "holds a string with no data";
  }
  return NULL;
}

int strings_box(Call* call, Value* result, const DLTensor* tensor) {
  int64_t count, size = 0;
  const ttf_string* items = items_of(tensor, &count);
  for (int64_t k = 0; k < count; size += items[k++].size) {
    if (items[k].size >= HEAP_LIMIT - size) {
      return fail(call, TTF_USAGE_ERROR, "The strings of one tensor must have less than 2 GiB in all.");
    }
  }
  if (may_hold(call, count * sizeof(int64_t) + size)) return -1;
  int64_t* spans = malloc(count * sizeof(int64_t) + size + 1);
  if (!spans) return out_of_memory(call);
  char* heap = (char*)(spans + count);
  for (int64_t k = 0, start = 0; k < count; start += items[k++].size) {
    spans[k] = start << 32 | items[k].size;
    if (items[k].size) memcpy(heap + start, items[k].data, items[k].size);
  }
  DLTensor parts[] = {{spans, {kDLCPU, 0}, tensor->ndim, SPAN_DTYPE, tensor->shape, NULL, 0},
                      {heap, {kDLCPU, 0}, 1, HEAP_DTYPE, &size, NULL, 0}};
  int status = ttf_box(call, result, 0, 2);
  for (int k = 0; k < 2 && !status; k++) status = tensor_box(call, &values_of(result->owner)[k], &parts[k], true);
  free(spans);
  return status;
}

/* The result's memory has its items, then the spans that they are made from, and then the heap. */
int strings_export(Call* call, const Object* boxed, DLManagedTensorVersioned** result) {
  DLTensor spans = tensor_view(values_of(boxed)[0].owner, SPAN_DTYPE), heap = tensor_view(values_of(boxed)[1].owner, HEAP_DTYPE);
  int64_t count = tensor_bytes(&spans) / sizeof(int64_t), size = heap.shape[0];
  spans.dtype = (DLDataType)TTF_STRING;
  DLManagedTensorVersioned* output = output_new(&spans, count * (sizeof(ttf_string) + sizeof(int64_t)) + size);
  if (!output) return out_of_memory(call);
  ttf_string* items = output->dl_tensor.data;
  int64_t* copied = (int64_t*)(items + count);
  char* bytes = (char*)(copied + count);
  if (device_copy(call, copied, spans.data, count * sizeof(int64_t)) || device_copy(call, bytes, heap.data, size) ||
      device_finish(call)) {
    return output->deleter(output), -1;
  }
  for (int64_t k = 0; k < count; k++) items[k] = (ttf_string){bytes + (copied[k] >> 32), (uint32_t)copied[k]};
  *result = output;
  return 0;
}
