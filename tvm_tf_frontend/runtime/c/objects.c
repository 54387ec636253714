/* The values that host code passes around: tensors, records, lists and handles. A result is written to an empty slot. */
#include "runtime.h"

/* The elements are records, or NULL where none has been written. */
typedef struct {
  Object** items;
  int64_t length, capacity;
} List;

static int hold(Value* result, Object* object) {
  if (!object) return -1;
  *result = (Value){object, object->data};
  return 0;
}

static void drop(Call* call, Object* object);

static void destroy(Call* call, Object* object) {
  if (object->kind == RECORD) {
    for (int k = 0; k < object->value_count; k++) drop(call, values_of(object)[k].owner);
  } else if (object->kind == LIST) {
    List* list = (List*)object->data;
    for (int64_t k = 0; k < list->length; k++) drop(call, list->items[k]);
    call->held -= list->capacity * sizeof(Object*);
    free(list->items);
  } else if (object->kind == HANDLE && !object->is_output && call->request->fallback) {
    call->request->fallback->forget(*(void**)object->data, call->request->context);
  }
  object_recycle(call, object);
}

static void drop(Call* call, Object* object) {
  if (object && !--object->references) destroy(call, object);
}

int ttf_share(Value* result, const Value* value) {
  if (value->owner) value->owner->references++;
  *result = *value;
  return 0;
}

int ttf_release(Call* call, Value* value) {
  Object* owner = value->owner;
  value->owner = NULL;
  drop(call, owner);
  return 0;
}

int ttf_allocate(Call* call, Value* result, int64_t bytes) { return hold(result, object_new(call, TENSOR, bytes)); }

int handle_new(Call* call, Value* result, void* handle) {
  if (hold(result, object_new(call, HANDLE, sizeof handle))) return -1;
  *(void**)result->data = handle;
  result->owner->is_output = false;
  return 0;
}

/* Read the first elements of a tensor of integers, as int64s. */
int ttf_read(Call* call, int64_t* numbers, const char* elements, int64_t count, int64_t item_size, int64_t is_signed) {
  const uint8_t* bytes = (const uint8_t*)elements;
  if (DEVICE != kDLCPU) {
    if (device_copy(call, numbers, elements, count * item_size) || device_finish(call)) return -1;
    bytes = (const uint8_t*)numbers;
  }
  for (int64_t k = count, unused_bits = 64 - 8 * item_size; k--;) {
    uint64_t bits = 0;
    for (int64_t byte = item_size; byte--;) bits = bits << 8 | bytes[k * item_size + byte];
    numbers[k] = is_signed ? (int64_t)(bits << unused_bits) >> unused_bits : (int64_t)bits;
  }
  return 0;
}

/* Records: a tuple is values, a shape is numbers, and a boxed tensor is its dims and its elements. */

/* The caller fills it in. */
int ttf_box(Call* call, Value* result, int64_t number_count, int64_t value_count) {
  Object* record = object_new(call, RECORD, number_count * sizeof(int64_t) + value_count * sizeof(Value));
  if (hold(result, record)) return -1;
  record->number_count = number_count, record->value_count = value_count;
  for (int k = 0; k < value_count; k++) values_of(record)[k].owner = NULL;
  return 0;
}

/* Check how many numbers a record has, and share its value at `position`, unless `result` is NULL. */
int ttf_unbox(Call* call, Value* result, const Value* boxed, int64_t number_count, int64_t position) {
  const Object* record = boxed->owner;
  if (record->kind != RECORD || record->number_count != number_count || (result && position >= record->value_count)) {
    return fail(call, TTF_RUN_ERROR, "A value does not have the rank %d that the graph declares.", (int)number_count);
  }
  return result ? ttf_share(result, &values_of(record)[position]) : 0;
}

/* Lists */

int ttf_list_new(Call* call, Value* result) {
  if (hold(result, object_new(call, LIST, sizeof(List)))) return -1;
  *(List*)result->data = (List){0};
  return 0;
}

static Object** item(const Value* value, int64_t index) {
  const List* list = (List*)value->data;
  return index >= 0 && index < list->length && list->items[index] ? &list->items[index] : NULL;
}

int ttf_list_has(Call* call, int64_t* result, const Value* list, int64_t index) {
  (void)call;
  *result = item(list, index) != NULL;
  return 0;
}

int ttf_list_get(Call* call, Value* result, const Value* list, int64_t index) {
  Object** found = item(list, index);
  if (!found) return fail(call, TTF_RUN_ERROR, "A list has no element %lld.", (long long)index);
  (*found)->references++;
  return hold(result, *found);
}

int ttf_list_erase(Call* call, const Value* list, int64_t index) {
  Object** found = item(list, index);
  if (found) drop(call, *found), *found = NULL;
  return 0;
}

static int grow(Call* call, List* list, int64_t index) {
  if (index < 0 || index > INT64_MAX / 64) return out_of_memory(call);
  int64_t capacity = index + index / 2 + 8, more = (capacity - list->capacity) * sizeof(Object*);
  if (may_hold(call, more)) return -1;
  Object** items = calloc(capacity, sizeof(Object*));
  if (!items) return out_of_memory(call);
  if (list->length) memcpy(items, list->items, list->length * sizeof(Object*));
  free(list->items);
  list->items = items, list->capacity = capacity;
  call->held += more;
  return 0;
}

int ttf_list_set(Call* call, const Value* value, int64_t index, const Value* element) {
  List* list = (List*)value->data;
  if ((uint64_t)index >= (uint64_t)list->capacity && grow(call, list, index)) return -1;
  if (index >= list->length) list->length = index + 1;
  element->owner->references++;
  drop(call, list->items[index]);
  list->items[index] = element->owner;
  return 0;
}
