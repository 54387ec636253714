/* Where a call's memory comes from.
 *
 *   frame     host code's slots and the arguments of its calls
 *   arena     tensors of fixed size, at offsets that the compiler has planned
 *   blocks    all other tensors and objects. Sizes are powers of two, and pages that are never reached cost nothing
 *   scratch   what a kernel needs while it runs, for each thread
 *
 * Free blocks are kept for later calls. Small ones stay with the call and need no lock. Large ones are pooled in the
 * model's heap, since an output takes its block along and returns it on any thread.
 */
#include "runtime.h"

#include <inttypes.h>

enum { POOLED_CLASS = 18, SMALLEST_CLASS = 7 };
_Static_assert(sizeof(Object) <= ALIGNMENT, "a small block's data follows its header");

struct Heap {
  Object* free[SIZE_CLASSES];
  /* The blocks that callers hold, and the most outputs of a call. */
  int64_t lent, most_outputs;
  bool is_closed;
};

typedef struct Scratch {
  struct Scratch* next;
  char* data;
  size_t bytes;
  bool is_used;
} Scratch;

static int class_of(uint64_t bytes) { return 64 - __builtin_clzll((bytes - (bytes > 0)) | ((1 << SMALLEST_CLASS) - 1)); }
static size_t class_bytes(int size_class) { return (size_t)1 << size_class; }

static void push(Object** chain, Object* object) {
  object->next = *chain;
  *chain = object;
}

static Object* pop(Object** chain) {
  Object* object = *chain;
  if (object) *chain = object->next;
  return object;
}

static void free_chain(Object* chain) {
  for (Object* object; (object = pop(&chain)); free(object)) {
    if (object->is_pooled) device_free(object->data, class_bytes(object->size_class));
  }
}

/* The model's heap */

Heap* heap_open(void) { return calloc(1, sizeof(Heap)); }

static Object* take_classes(Heap* heap, int first, int beyond) {
  Object* taken = NULL;
  for (int size_class = first; size_class < beyond; size_class++) {
    for (Object* object; (object = pop(&heap->free[size_class]));) push(&taken, object);
  }
  return taken;
}

/* Takes the lock over from its caller. The last to use a closed heap frees it. */
static void unlock_and_tidy(Heap* heap) {
  Object* needless = heap->is_closed ? take_classes(heap, 0, SIZE_CLASSES) : NULL;
  bool is_last = heap->is_closed && !heap->lent;
  unlock();
  free_chain(needless);
  if (is_last) free(heap);
}

void heap_close(Heap* heap) {
  lock();
  heap->is_closed = true;
  unlock_and_tidy(heap);
}

Heap* heap_lend(Call* call) {
  lock();
  Heap* heap = call->model->heap;
  heap->lent++;
  if (call->request->output_count > heap->most_outputs) heap->most_outputs = call->request->output_count;
  unlock();
  return heap;
}

void heap_take_back(Heap* heap, Object* object) {
  lock();
  heap->lent--;
  /* The next call needs the last one's blocks. A caller that frees many calls' outputs wants the memory back. */
  bool is_spare = heap->lent < 2 * heap->most_outputs || !heap->free[object->size_class];
  /* Only a GPU lends small blocks, and to free one there is to wait for the GPU. */
  is_spare |= object->size_class < POOLED_CLASS;
  if (is_spare) push(&heap->free[object->size_class], object);
  unlock_and_tidy(heap);
  if (is_spare) return;
  object->next = NULL;
  free_chain(object);
}

static Object* pooled_block(Heap* heap, int size_class) {
  lock();
  Object* object = pop(&heap->free[size_class]);
  /* A value that grows would otherwise leave a block of every smaller size behind. */
  Object* smaller = object ? NULL : take_classes(heap, POOLED_CLASS, size_class);
  unlock();
  free_chain(smaller);
  if (object || !(object = malloc(sizeof(Object)))) return object;
  *object = (Object){.data = device_allocate(class_bytes(size_class)), .size_class = size_class, .is_pooled = true};
  if (object->data) return object;
  free(object);
  return NULL;
}

/* Blocks */

static Object* own_block(Call* call, int size_class) {
  Object* object = pop(&call->free[size_class]);
  if (!object && (object = aligned_alloc(ALIGNMENT, ALIGNMENT + class_bytes(size_class)))) {
    *object = (Object){.data = (char*)object + ALIGNMENT, .size_class = size_class};
  }
  return object;
}

int may_hold(Call* call, int64_t bytes) {
  uint64_t limit = call->model->options.memory_limit;
  if (bytes < 0 || bytes > INT64_MAX / 4) return out_of_memory(call);
  if (!limit || call->held + bytes <= 0 || (uint64_t)(call->held + bytes) <= limit) return 0;
  return fail(call, TTF_OUT_OF_MEMORY, "The call needs more than the memory limit of %" PRIu64 " bytes.", limit);
}

Object* object_new(Call* call, Kind kind, int64_t bytes) {
  if (may_hold(call, bytes)) return NULL;
  int size_class = class_of(bytes);
  bool is_pooled = kind == TENSOR && (size_class >= POOLED_CLASS || DEVICE != kDLCPU);
  Object* object = is_pooled ? pooled_block(call->model->heap, size_class) : own_block(call, size_class);
  if (!object) {
    out_of_memory(call);
    return NULL;
  }
  object->references = 1, object->kind = kind, object->bytes = bytes;
  call->held += bytes;
  return object;
}

/* Move a block to a tensor of another size, if nothing else refers to it and it suits. Otherwise leave no result. */
int ttf_take_over(Call* call, Value* result, Value* source, int64_t bytes) {
  Object* block = source->owner;
  result->owner = NULL;
  if (!block || block->references != 1 || bytes <= 0 || class_of(bytes) != block->size_class) return 0;
  if (bytes > block->bytes && may_hold(call, bytes - block->bytes)) return -1;
  call->held += bytes - block->bytes;
  block->bytes = bytes;
  *result = *source;
  source->owner = NULL;
  return 0;
}

void object_recycle(Call* call, Object* object) {
  call->held -= object->bytes;
  if (!object->is_pooled) return push(&call->free[object->size_class], object);
  lock();
  push(&call->model->heap->free[object->size_class], object);
  unlock();
}

/* The frame and the arena */

/* The address of the first slot, or NULL. The words for arguments lie below it. */
Value* ttf_frame(Call* call, int64_t word_count, int64_t slot_count) {
  size_t bytes = word_count * sizeof(int64_t) + (slot_count + 1) * sizeof(Value);
  if (bytes > call->frame_bytes) {
    free(call->frame);
    call->frame = malloc(bytes);
    call->frame_bytes = call->frame ? bytes : 0;
    if (!call->frame) return out_of_memory(call), NULL;
  }
  call->slots = (Value*)(call->frame + word_count * sizeof(int64_t));
  call->slot_count = slot_count;
  return memset(call->slots, 0, slot_count * sizeof(Value));
}

static void free_arena(Call* call) {
  device_forget(call);
  if (call->arena) device_free(call->arena, call->arena_bytes);
  call->arena = NULL, call->arena_bytes = 0;
}

char* ttf_arena(Call* call, int64_t bytes) {
  if (may_hold(call, bytes)) return NULL;
  call->held += bytes;
  if (call->arena && (size_t)bytes <= call->arena_bytes) return call->arena;
  free_arena(call);
  call->arena_bytes = bytes + ALIGNMENT;
  if (!(call->arena = device_allocate(call->arena_bytes))) out_of_memory(call);
  return call->arena;
}

/* Scratch. TVM's code asks for it through two pointers. */

static void* scratch_allocate(int device_type, int device_id, uint64_t bytes, int dtype_code, int dtype_bits) {
  (void)device_type, (void)device_id, (void)dtype_code, (void)dtype_bits;
  Lane* lane = this_lane;
  if (may_hold(lane->call, bytes)) return NULL;
  Scratch** link = &lane->scratch;
  while (*link && (*link)->is_used) link = &(*link)->next;
  Scratch* scratch = *link ? *link : (*link = calloc(1, sizeof(Scratch)));
  if (scratch && (!scratch->data || scratch->bytes < bytes)) {
    free(scratch->data);
    scratch->bytes = class_bytes(class_of(bytes));
    scratch->data = aligned_alloc(ALIGNMENT, scratch->bytes);
  }
  if (!scratch || !scratch->data) return out_of_memory(lane->call), NULL;
  scratch->is_used = true;
  return scratch->data;
}

static int scratch_free(int device_type, int device_id, void* data) {
  (void)device_type, (void)device_id;
  for (Scratch* scratch = this_lane->scratch; scratch; scratch = scratch->next) {
    if (scratch->data == data) scratch->is_used = false;
  }
  return 0;
}

void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = scratch_allocate;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = scratch_free;

/* A kernel that fails does not free its scratch. */
void call_reset_scratch(Call* call) {
  for (int lane = 0; lane < call->model->options.threads; lane++) {
    for (Scratch* scratch = call->lanes[lane].scratch; scratch; scratch = scratch->next) scratch->is_used = false;
  }
}

void call_free_memory(Call* call) {
  for (int size_class = 0; size_class < SIZE_CLASSES; size_class++) free_chain(call->free[size_class]);
  for (int lane = 0; lane < call->model->options.threads; lane++) {
    for (Scratch *scratch = call->lanes[lane].scratch, *next; scratch; scratch = next) {
      next = scratch->next;
      free(scratch->data);
      free(scratch);
    }
  }
  free_arena(call);
  free(call->frame);
}
