/* Where a call's memory comes from.
 *
 *   frame     host code's slots and the arguments of its calls
 *   arena     tensors of fixed size, at offsets that the compiler has planned
 *   blocks    all other tensors and objects. Sizes are powers of two, and pages that are never reached cost nothing
 *   scratch   what a kernel needs while it runs, for each thread
 *
 * Free blocks are kept for later calls. Small ones stay with the call and need no lock. Large ones are pooled in the
 * model's heap, since an output takes its block along and returns it on any thread.
 *
 * On a GPU, queued work may still use a free block. So a call keeps all of its own, and the heap has only those of
 * outputs, each for later calls on the stream that may still be reading it.
 */
#include "runtime.h"

#include <inttypes.h>

enum { POOLED_CLASS = 18, SMALLEST_CLASS = 7, MOST_STREAMS = 8 };
_Static_assert(sizeof(Object) <= ALIGNMENT, "a small block's data follows its header");

struct Heap {
  Object* free[SIZE_CLASSES];
  /* The blocks that callers hold, and the most outputs of a call. */
  int64_t lent, most_outputs;
  int device;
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

static void free_chain(int device, Object* chain) {
  for (Object* object; (object = pop(&chain)); free(object)) {
    if (object->is_pooled) device_free(device, object->data, class_bytes(object->size_class));
  }
}

/* The model's heap */

Heap* heap_open(int device) {
  Heap* heap = calloc(1, sizeof(Heap));
  if (heap) heap->device = device;
  return heap;
}

static Object* take_classes(Object** free, int first, int beyond) {
  Object* taken = NULL;
  for (int size_class = first; size_class < beyond; size_class++) {
    for (Object* object; (object = pop(&free[size_class]));) push(&taken, object);
  }
  return taken;
}

/* Takes the lock over from its caller. The last to use a closed heap frees it. */
static void unlock_and_tidy(Heap* heap) {
  Object* needless = heap->is_closed ? take_classes(heap->free, 0, SIZE_CLASSES) : NULL;
  bool is_last = heap->is_closed && !heap->lent;
  int device = heap->device;
  unlock();
  free_chain(device, needless);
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
  is_spare &= object->stream != ANY_STREAM;
  int device = heap->device;
  if (is_spare) push(&heap->free[object->size_class], object);
  unlock_and_tidy(heap);
  if (is_spare) return;
  object->next = NULL;
  free_chain(device, object);
}

static Object* new_block(int device, int size_class) {
  Object* object = malloc(sizeof(Object));
  if (!object) return NULL;
  *object = (Object){.data = device_allocate(device, class_bytes(size_class)), .size_class = size_class, .is_pooled = true};
  if (object->data) return object;
  free(object);
  return NULL;
}

static Object* pooled_block(Heap* heap, int size_class, void* stream) {
  lock();
  Object** link = &heap->free[size_class];
  int64_t passed = 0;
  for (; *link && (*link)->stream != stream; passed++) link = &(*link)->next;
  Object* object = pop(link);
  /* A value that grows would otherwise leave a block of every smaller size behind, and so would streams that end. */
  Object* smaller = object ? NULL : take_classes(heap->free, POOLED_CLASS, size_class);
  bool is_crowded = !object && passed > MOST_STREAMS * heap->most_outputs;
  Object* others = is_crowded ? take_classes(heap->free, size_class, size_class + 1) : NULL;
  unlock();
  if (object) return object;
  free_chain(heap->device, smaller), free_chain(heap->device, others);
  return new_block(heap->device, size_class);
}

/* A GPU's blocks */

static Object* gpu_block(Call* call, int size_class) {
  Object* object = pop(&call->free_on_gpu[size_class]);
  if (object) return object;
  Object* smaller = take_classes(call->free_on_gpu, POOLED_CLASS, size_class);
  bool has_failed = smaller && device_finish(call);
  free_chain(call->model->device, smaller);
  if (!has_failed && (object = new_block(call->model->device, size_class))) object->serial = call->blocks_made++;
  return object;
}

Object* block_exchange(Call* call, Object* block) {
  Object* lent = pooled_block(call->model->heap, block->size_class, device_stream(call));
  if (!lent) return NULL;
  char* data = lent->data;
  lent->data = block->data, lent->stream = device_stream(call), block->data = data;
  push(&call->free_on_gpu[block->size_class], block);
  device_inherit(call);
  return lent;
}

/* A merge sort. */
static Object* by_serial(Object* chain) {
  if (!chain || !chain->next) return chain;
  Object *halves[2] = {NULL, NULL}, **end = &chain;
  for (int k = 0; chain; k ^= 1) push(&halves[k], pop(&chain));
  Object *a = by_serial(halves[0]), *b = by_serial(halves[1]);
  for (; a && b; end = &(*end)->next) *end = pop(a->serial < b->serial ? &a : &b);
  *end = a ? a : b;
  return chain;
}

/* So that the next call gives each tensor the same address, and can replay this one's launches. */
void call_order_blocks(Call* call) {
  for (int k = 0; k < SIZE_CLASSES; k++) call->free_on_gpu[k] = by_serial(call->free_on_gpu[k]);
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
  Object* object = !is_pooled         ? own_block(call, size_class)
                   : DEVICE == kDLCPU ? pooled_block(call->model->heap, size_class, NULL)
                                      : gpu_block(call, size_class);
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
  if (DEVICE != kDLCPU) return push(&call->free_on_gpu[object->size_class], object);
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
  if (call->arena) device_free(call->model->device, call->arena, call->arena_bytes);
  call->arena = NULL, call->arena_bytes = 0;
}

char* ttf_arena(Call* call, int64_t bytes) {
  if (may_hold(call, bytes)) return NULL;
  call->held += bytes;
  if (call->arena && (size_t)bytes <= call->arena_bytes) return call->arena;
  free_arena(call);
  call->arena_bytes = bytes + ALIGNMENT;
  if (!(call->arena = device_allocate(call->model->device, call->arena_bytes))) out_of_memory(call);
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
  device_forget(call);
  free_chain(call->model->device, take_classes(call->free, 0, SIZE_CLASSES));
  free_chain(call->model->device, take_classes(call->free_on_gpu, 0, SIZE_CLASSES));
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
