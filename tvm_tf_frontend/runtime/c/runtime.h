/* What the parts of the runtime share. Generated code calls the functions named ttf_, with int64 arguments. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "ttf.h"

enum { ALIGNMENT = 64, SIZE_CLASSES = 64, LONGEST_MESSAGE = 2048 };

typedef struct Call Call;
typedef struct Heap Heap;

/* Objects (memory.c, objects.c) */

typedef enum { TENSOR, RECORD, LIST, HANDLE } Kind;

/* A counted block of memory. One call at a time uses it, so the count is not atomic. */
typedef struct Object {
  int64_t references, bytes;
  char* data;
  struct Object* next;
  Kind kind;
  int size_class;
  bool is_pooled;
  /* A handle that has gone back to the caller, and is not to be forgotten. */
  bool is_output;
  /* A record's data is its numbers and then its values. */
  int number_count, value_count;
  /* On a GPU: a block's place among its call's, or the stream on which an output's may still be in use. */
  union {
    int64_t serial;
    void* stream;
  };
} Object;

#define ANY_STREAM ((void*)-1)

/* A tensor's elements or an object's data, and a reference to its owner. Inputs and weights have none. */
typedef struct {
  Object* owner;
  char* data;
} Value;

Heap* heap_open(int device);
void heap_close(Heap* heap);
Object* object_new(Call* call, Kind kind, int64_t bytes);
void object_recycle(Call* call, Object* object);
/* Take a pooled tensor out of its call, and give it back from any thread. */
Heap* heap_lend(Call* call);
/* On a GPU: an output's block with this one's elements. The call's own block gets other memory. */
Object* block_exchange(Call* call, Object* block);
void heap_take_back(Heap* heap, Object* object);
int may_hold(Call* call, int64_t bytes);
void call_free_memory(Call* call);
void call_reset_scratch(Call* call);
void call_order_blocks(Call* call);

int ttf_allocate(Call* call, Value* result, int64_t bytes);
int ttf_take_over(Call* call, Value* result, Value* source, int64_t bytes);
int ttf_box(Call* call, Value* result, int64_t number_count, int64_t value_count);
int ttf_share(Value* result, const Value* value);
int ttf_release(Call* call, Value* value);
int handle_new(Call* call, Value* result, void* handle);

static inline int64_t* numbers_of(const Object* record) { return (int64_t*)record->data; }
static inline Value* values_of(const Object* record) { return (Value*)(numbers_of(record) + record->number_count); }

/* The device (cpu.c or cuda.c) */

extern const DLDeviceType DEVICE;
/* A message if it cannot be used, or else NULL. */
const char* device_open(int device);
void* device_allocate(int device, size_t bytes);
void device_free(int device, void* memory, size_t bytes);
/* Before a call copies or launches anything. */
int device_begin(Call* call);
/* The call's stream, to compare with a block's. */
void* device_stream(const Call* call);
/* Have the call's next wait cover what others have queued on its stream. */
void device_inherit(Call* call);
/* Between the device and main memory in any direction, after the call's earlier work. It is complete after
 * `device_finish`, or with no call at once. Main memory that is not pinned has been read when it returns. */
int device_copy(Call* call, void* target, const void* source, size_t bytes);
int device_finish(Call* call);
void device_forget(Call* call);

/* The manifest (json.c, file.c, features.c) */

/* Points at the first character of a value. NULL is a value that is not there. */
typedef const char* Json;
Json json_field(Json object, const char* name);
Json json_first(Json array);
Json json_next(Json item);
int json_count(Json array);
bool json_is(Json string, const char* text);
/* For a message: a string's length and its characters as they are written, for "%.*s". */
int json_length(Json string);
#define JSON_TEXT(string) json_length(string), (string) + 1

int file_read(const char** manifest, const char** base);
/* Check another model's file before any of its code runs. */
int file_check(const char* path, uint64_t* inode);
const char* file_path(void);
bool file_is(const char* path);
void file_unmap_unless(bool is_used);
int check_features(Json features);

/* Tensors at the boundary (tensors.c) */

typedef struct {
  Json name, dtype_name;
  DLDataType dtype;
  int rank;
  int64_t* shape; /* -1 is unknown */
  /* What an input is if it is left out. Its data is NULL if there is no such value. */
  DLTensor preset;
} Spec;

typedef struct {
  int count;
  Spec* specs;
} Specs;

DLDataType dtype_read(Json name);
static inline bool is_string(DLDataType dtype) { return dtype.code == kDLOpaqueHandle && dtype.bits == 128; }
static inline bool is_handle(DLDataType dtype) { return dtype.code == kDLOpaqueHandle && !is_string(dtype); }
bool specs_read(Specs* result, Json array);
void specs_free(Specs* specs);
/* An input that is all zeros stands for its default. */
static inline const DLTensor* or_default(const Spec* spec, const DLTensor* tensor) {
  return !tensor->dtype.lanes && !tensor->data && spec->preset.data ? &spec->preset : tensor;
}
int tensor_check(Call* call, const Spec* spec, const DLTensor* tensor, const char* role);
/* A record of the tensor's dims and elements. Without `copies`, it borrows them if kernels can read them there. */
int tensor_box(Call* call, Value* result, const DLTensor* tensor, bool copies);
/* Give a boxed tensor elements that outlive the call. */
int tensor_keep(Call* call, Object* boxed, DLDataType dtype);
DLTensor tensor_view(const Object* boxed, DLDataType dtype);
int64_t tensor_bytes(const DLTensor* tensor);
int tensor_export(Call* call, Object* boxed, DLDataType dtype, bool may_take, DLManagedTensorVersioned** result);
bool output_is_ours(const DLManagedTensorVersioned* managed);
/* NULL unless it has a pooled block. */
Object* output_block(DLManagedTensorVersioned* managed);

/* Strings (strings.c). They are boxed as a record of two tensors: int64 spans, and the heap of their bytes. */

#define SPAN_DTYPE ((DLDataType){kDLInt, 64, 1})
#define HEAP_DTYPE ((DLDataType){kDLUInt, 8, 1})
static inline bool holds_strings(const Object* boxed) { return boxed->kind == RECORD && boxed->value_count == 2; }
/* A clause that says what is wrong with the elements, or NULL. */
const char* strings_mismatch(const DLTensor* tensor);
int strings_box(Call* call, Value* result, const DLTensor* tensor);
int strings_export(Call* call, const Object* boxed, DLManagedTensorVersioned** result);
/* A result in main memory with the tensor's shape and dtype, and room for `bytes`. */
DLManagedTensorVersioned* output_new(const DLTensor* like, size_t bytes);

/* Models and calls (model.c, state.c, call.c) */

/* A model may be another library's, so the API reaches it through this table, which every release keeps. */
typedef struct {
  int (*call)(const ttf_request*);
  const char* (*error)(void);
  void (*close)(ttf_model*);
  const char* (*manifest)(ttf_model*);
  int (*get_state)(ttf_model*, const char*, DLManagedTensorVersioned**);
  int (*set_state)(ttf_model*, const char*, const DLTensor*);
  int (*reset_state)(ttf_model*);
} Methods;

typedef struct {
  Json name;
  Specs inputs, outputs;
} Signature;

struct ttf_model {
  const Methods* methods;
  ttf_options options;
  int device;
  Json manifest;
  const void** weights;
  int weight_count, signature_count;
  Signature* signatures;
  Specs variables;
  Json initial_state;
  bool needs_fallback;
  /* On a GPU, the names and dtypes of each cluster's inputs. */
  Json* feeds;
  /* A record of the boxed variables, or empty while they have their first values. */
  Value state;
  /* The fork in which a call holds the turn, or 0. A turn from before a fork is nobody's. */
  unsigned turn;
  pthread_t turn_holder;
  Heap* heap;
  Call* idle;
};

/* What one thread of a call has to itself. */
typedef struct {
  _Alignas(ALIGNMENT) atomic_int next_chunk;
  Call* call;
  struct Scratch* scratch;
  bool is_in_loop;
} Lane;

/* The memory of a call, which later calls reuse, and its progress. */
struct Call {
  /* Work until the next look at the clock. Host code knows that it comes first, as an object's references do. */
  int64_t fuel;
  ttf_model* model;
  const ttf_request* request;
  Call* next;
  Lane* lanes;

  Object* free[SIZE_CLASSES];
  int64_t held;
  char *frame, *arena;
  size_t frame_bytes, arena_bytes;
  Value* slots;
  int64_t slot_count;
  /* On a GPU: the stream, the work for it, and the free blocks of tensors, which that work may still use. */
  void *stream, *queue;
  Object* free_on_gpu[SIZE_CLASSES];
  int64_t blocks_made;

  /* That of the running kernel, if it is much. */
  int64_t work;
  int64_t deadline, next_poll, kernel, kernel_start;
  atomic_int status;
  char message[LONGEST_MESSAGE];
};

/* Guards what calls share, briefly. A fork waits for it. */
void lock(void);
void unlock(void);
void wait_for_change(int64_t nanoseconds);
void announce_change(void);
unsigned fork_count(void);
int64_t now(void);

/* Record the first error of a call, or with NULL this thread's, and give its status. */
int fail(Call* call, ttf_status status, const char* format, ...) __attribute__((format(printf, 3, 4)));
int out_of_memory(Call* call);
const char* last_error(void);

extern _Thread_local Lane* this_lane;
Call* call_begin(const ttf_request* request, void* stream);
int call_end(Call* call);
bool is_late(const Call* call);
int check_limits(Call* call);
int model_open(ttf_model** result, const ttf_options* options, int device);
/* What the library that holds this address exports under a name, or NULL. */
void* function_beside(const void* address, const char* name);
bool model_is_ours(const ttf_model* model);
int model_call(const ttf_request* request, void* stream);

bool feeds_read(ttf_model* model, Json clusters);

int state_take_turn(Call* call);
void state_end_turn(ttf_model* model);
int state_read(Call* call, Value* variables);
int state_write(Call* call, const Value* variables);
int state_get(ttf_model* model, const char* name, DLManagedTensorVersioned** value);
int state_set(ttf_model* model, const char* name, const DLTensor* value);
int state_reset(ttf_model* model);
int variable_get(ttf_model* model, int index, DLManagedTensorVersioned** value);
int variable_set(ttf_model* model, int index, const DLTensor* value, void* stream);

int usable_cores(void);
const ttf_pool* pool_open(void);
void pool_close(void);
void pool_forget_workers(void);

/* The generated code: from a record of boxed inputs and variables, to one of outputs and variables. */
__attribute__((visibility("hidden")))
int ttf_program(Call* call, int64_t signature, const void** weights, const Value* arguments, Value* results);
