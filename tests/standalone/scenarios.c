/* What a C program may ask of the models in support.py: `scenarios NAME...` runs each in turn.
 *
 * It is linked to recurrent.so, and runs in a folder that has that and counter.so.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ttf.h"

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, ttf_error()), _exit(1)))
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(ttf_error(), words))

enum { WIDTH = 512, ROWS = 160, TOTALS = 1 << 16, CALLERS = 8 };
static const int64_t FOR_EVER = INT32_MAX;
static const DLDataType FLOAT32 = {kDLFloat, 32, 1}, INT32 = {kDLInt, 32, 1};
typedef DLManagedTensorVersioned* Output;

static DLTensor tensor(void* data, DLDataType dtype, int rank, int64_t* shape) {
  return (DLTensor){data, {kDLCPU, 0}, rank, dtype, shape, NULL, 0};
}

static float* floats(Output output) { return output->dl_tensor.data; }

static ttf_model* open_model(ttf_options options) {
  ttf_model* model;
  CHECK(!ttf_open_with(&model, &options));
  return model;
}

static void in_threads(void* (*function)(void*), void* argument) {
  pthread_t threads[CALLERS];
  for (int k = 0; k < CALLERS; k++) CHECK(!pthread_create(&threads[k], NULL, function, argument));
  for (int k = 0; k < CALLERS; k++) pthread_join(threads[k], NULL);
}

/* recurrent.so */

typedef struct {
  int64_t shape[2];
  int32_t steps;
  DLTensor inputs[3];
  Output outputs[2];
  ttf_request request;
} Recurrence;

static _Alignas(64) float x[ROWS * WIDTH], scale[ROWS];

static ttf_request* prepare(Recurrence* r, ttf_model* model, int64_t rows, int32_t steps) {
  *r = (Recurrence){.shape = {rows, WIDTH}, .steps = steps};
  r->inputs[0] = tensor(x, FLOAT32, 2, r->shape);
  r->inputs[1] = tensor(scale, FLOAT32, 1, r->shape);
  r->inputs[2] = tensor(&r->steps, INT32, 0, NULL);
  r->request = (ttf_request){.model = model, .inputs = r->inputs, .outputs = r->outputs, .input_count = 3, .output_count = 2};
  return &r->request;
}

/* Call it, and give a hash of both outputs. */
static uint64_t digest(Recurrence* r) {
  CHECK(!ttf_call(&r->request));
  uint64_t hash = 0;
  for (int k = 0; k < 2; k++) {
    const uint64_t* words = r->outputs[k]->dl_tensor.data;
    for (int64_t n = r->shape[0] * WIDTH / 2 * (k ? r->steps : 1); n--;) hash = hash * 31 + words[n];
    r->outputs[k]->deleter(r->outputs[k]);
  }
  return hash;
}

static uint64_t answer(ttf_model* model, int64_t rows) {
  Recurrence r;
  prepare(&r, model, rows, 2);
  return digest(&r);
}

/* counter.so */

static int count_with(ttf_request request, int32_t steps, int32_t index, float* result) {
  DLTensor inputs[] = {tensor(&steps, INT32, 0, NULL), tensor(&index, INT32, 0, NULL)};
  Output output;
  request.inputs = inputs, request.input_count = 2, request.outputs = &output, request.output_count = 1;
  int status = ttf_call(&request);
  if (!status) *result = *floats(output), output->deleter(output);
  return status;
}

static float count(ttf_model* model, int32_t steps, int32_t index) {
  float result;
  CHECK(!count_with((ttf_request){.model = model}, steps, index, &result));
  return result;
}

static int32_t calls(ttf_model* model) {
  Output value;
  CHECK(!ttf_get_state(model, "calls", &value));
  int32_t result = *(int32_t*)value->dl_tensor.data;
  value->deleter(value);
  return result;
}

static ttf_model* open_counter(void) { return open_model((ttf_options){.threads = 2, .path = "counter.so"}); }

/* Scenarios */

static void bad_arguments(void) {
  ttf_model *model = open_model((ttf_options){0}), *other = model;
  uint64_t expected = answer(model, 3);
  Recurrence r;
#define REFUSED(change, words) (prepare(&r, model, 3, 2), change, FAILS(ttf_call(&r.request), TTF_USAGE_ERROR, words))
  REFUSED(r.inputs[0].dtype = INT32, "The input 'x' must be float32[?, 512], but has another dtype.");
  REFUSED(r.inputs[0].dtype.lanes = 4, "another dtype");
  REFUSED(r.inputs[0].ndim = 1, "another rank");
  REFUSED(r.inputs[0].ndim = -1, "another rank");
  REFUSED(r.shape[1] = 511, "another shape");
  REFUSED(r.shape[0] = -3, "another shape");
  REFUSED(r.shape[0] = INT64_MAX / 2, "too large");
  REFUSED(r.inputs[1].shape = NULL, "'scale' must be float32[?], but has no shape");
  REFUSED(r.inputs[2].data = NULL, "'steps' must be int32[], but has no data");
  REFUSED(r.inputs[0].device.device_type = kDLCUDA, "another device");
  REFUSED(r.inputs[0].strides = ((int64_t[]){1, 3}), "not contiguous");
  REFUSED(r.request.input_count = 2, "takes 3 inputs and gives 2 outputs, not 2 and 2");
  REFUSED(r.request.output_count = -1, "not 3 and -1");
  REFUSED(r.request.inputs = NULL, "must not be NULL");
  REFUSED(r.request.outputs = NULL, "must not be NULL");
  REFUSED(r.request.model = NULL, "must not be NULL");
  REFUSED(r.request.signature = "%s%n", "no signature called '%s%n'");
  REFUSED(r.request.buffers = ((void*[]){NULL, scale}), "no fixed size");
  FAILS(ttf_call(NULL), TTF_USAGE_ERROR, "NULL");
  FAILS(ttf_open(NULL, 0), TTF_USAGE_ERROR, "NULL");
  FAILS(ttf_open(&other, -1), TTF_USAGE_ERROR, "negative");
  FAILS(ttf_reset_state(NULL), TTF_USAGE_ERROR, "NULL");
  CHECK(!other && !ttf_manifest(NULL));
  ttf_close(NULL);

  /* Both inputs have `rows` rows. */
  prepare(&r, model, 3, 2), r.inputs[1].shape = (int64_t[]){2};
  CHECK(ttf_call(&r.request) && !r.outputs[0] && !r.outputs[1]);
  CHECK(answer(model, 3) == expected);
  ttf_close(model);
}

static void layouts(void) {
  ttf_model* model = open_model((ttf_options){0});
  uint64_t expected = answer(model, 3);
  Recurrence r;
  size_t bytes = 3 * WIDTH * sizeof(float);
  for (int offset = 0; offset <= 32; offset += offset < 4 ? 1 : 4) {
    char* memory = malloc(offset + bytes);
    memcpy(memory + offset, x, bytes);
    prepare(&r, model, 3, 2), r.inputs[0].data = memory + offset;
    CHECK(digest(&r) == expected);
    r.inputs[0].data = memory, r.inputs[0].byte_offset = offset, r.inputs[0].strides = (int64_t[]){WIDTH, 1};
    CHECK(digest(&r) == expected && !memcmp(memory + offset, x, bytes));
    free(memory);
  }
  prepare(&r, model, 1, 2), r.inputs[0].strides = (int64_t[]){7, 1}; /* An axis of one has any stride. */
  CHECK(digest(&r) == answer(model, 1));
  prepare(&r, model, 0, 2), r.inputs[0].data = r.inputs[1].data = NULL;
  CHECK(digest(&r) == 0);
  ttf_close(model);
}

static void outputs_outlive_the_model(void) {
  ttf_model* model = open_model((ttf_options){0});
  Recurrence held[4];
  for (int k = 0; k < 4; k++) CHECK(!ttf_call(prepare(&held[k], model, ROWS, 2)));
  ttf_close(model);
  for (int k = 0; k < 4; k++) {
    const DLTensor* history = &held[k].outputs[1]->dl_tensor;
    CHECK(held[k].outputs[1]->version.major == 1 && (uintptr_t)history->data % 64 == 0);
    CHECK(history->ndim == 3 && history->strides[0] == ROWS * WIDTH && history->strides[2] == 1);
    CHECK(!memcmp(floats(held[k].outputs[0]), floats(held[k].outputs[1]) + ROWS * WIDTH, sizeof x));
    for (int n = 0; n < 2; n++) held[k].outputs[n]->deleter(held[k].outputs[n]);
  }
}

static void state(void) {
  ttf_model *model = open_counter(), *twin = open_counter();
  float result, *zeros = calloc(TOTALS, sizeof(float));
  Output total;
  CHECK(calls(model) == 0 && count(model, 2, 5) == 7 && count(model, 1, 5) == 8 && count(twin, 1, 5) == 6);
  FAILS(count_with((ttf_request){.model = model}, 1, TOTALS, &result), TTF_RUN_ERROR, "pick' (GatherV2)");
  CHECK(!ttf_get_state(model, "total", &total) && floats(total)[9] == 12 && calls(model) == 2);
  floats(total)[9] = -1;
  CHECK(count(model, 0, 9) == 12);

  DLTensor value = tensor(zeros, FLOAT32, 1, (int64_t[]){TOTALS});
  CHECK(!ttf_set_state(model, "total", &value));
  zeros[9] = -1;
  CHECK(count(model, 1, 9) == 1 && calls(model) == 4);
  FAILS(ttf_set_state(model, "calls", &value), TTF_USAGE_ERROR, "The variable 'calls' must be int32[]");
  FAILS(ttf_set_state(model, "tota", &value), TTF_USAGE_ERROR, "no variable called 'tota'");
  FAILS(ttf_set_state(model, "total", NULL), TTF_USAGE_ERROR, "NULL");
  FAILS(ttf_get_state(model, NULL, &total), TTF_USAGE_ERROR, "NULL");
  CHECK(!ttf_reset_state(model) && calls(model) == 0 && count(model, 0, 9) == 9);

  int32_t one = 1;
  DLTensor inputs[] = {tensor(&one, INT32, 0, NULL), tensor(&one, INT32, 0, NULL)};
  Output unused;
  CHECK(!ttf_call(&(ttf_request){model, NULL, inputs, &unused, 2, 1, .buffers = (void*[]){&result}}));
  CHECK(result == 2 && !unused);
  ttf_close(model), ttf_close(twin);
  total->deleter(total), free(zeros);
}

static int read_and_cancel(void* model) {
  FAILS(ttf_reset_state(model), TTF_USAGE_ERROR, "within a call");
  CHECK(calls(model) == 1);
  return true;
}

static void timeout_and_cancelling(void) {
  ttf_model *model = open_model((ttf_options){.threads = 2}), *counter = open_counter();
  uint64_t expected = answer(model, ROWS);
  Recurrence r;
  prepare(&r, model, ROWS, FOR_EVER)->timeout = 0.02;
  FAILS(ttf_call(&r.request), TTF_TIMED_OUT, "timeout of 0.02 s");
  CHECK(!r.outputs[0] && answer(model, ROWS) == expected);

  float result = count(counter, 1, 0);
  FAILS(count_with((ttf_request){counter, .timeout = 0.02}, FOR_EVER, 0, &result), TTF_TIMED_OUT, "timeout");
  ttf_request cancelled = {counter, .is_cancelled = read_and_cancel, .context = counter};
  FAILS(count_with(cancelled, FOR_EVER, 0, &result), TTF_CANCELLED, "cancelled");
  CHECK(count(counter, 1, 0) == 2 && calls(counter) == 2);
  ttf_close(model), ttf_close(counter);
}

static void memory_limit(void) {
  ttf_model* model = open_model((ttf_options){.memory_limit = 4 << 20});
  uint64_t expected = answer(model, ROWS);
  Recurrence r;
  for (int k = 0; k < 3; k++) {
    FAILS(ttf_call(prepare(&r, model, ROWS, 40)), TTF_OUT_OF_MEMORY, "memory limit of 4194304 bytes");
    CHECK(answer(model, ROWS) == expected);
  }
  ttf_close(model);
}

static ttf_model *shared_model, *shared_counter;
static uint64_t shared_answers[2];

static void* call_both(void* unused) {
  Recurrence r;
  char name[32];
  snprintf(name, sizeof name, "%p", (void*)&r);
  for (int k = 0; k < 6; k++) {
    prepare(&r, shared_model, 1, 1)->signature = name;
    CHECK(ttf_call(&r.request) == TTF_USAGE_ERROR);
    CHECK(answer(shared_model, k % 2 ? ROWS : 1) == shared_answers[k % 2]);
    count(shared_counter, 1, 0), calls(shared_counter);
    CHECK(strstr(ttf_error(), name));
  }
  return unused;
}

static int count_workers(void) {
  int found = 0;
  DIR* tasks = opendir("/proc/self/task");
  for (struct dirent* task; (task = readdir(tasks));) {
    char path[300], name[32] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
    FILE* file = fopen(path, "r");
    found += file && fgets(name, sizeof name, file) && !strcmp(name, "ttf-worker\n");
    if (file) fclose(file);
  }
  closedir(tasks);
  return found;
}

static void eight_callers(void) {
  shared_model = open_model((ttf_options){.threads = 3}), shared_counter = open_counter();
  shared_answers[0] = answer(shared_model, 1), shared_answers[1] = answer(shared_model, ROWS);
  in_threads(call_both, NULL);
  CHECK(count(shared_counter, 0, 0) == 6 * CALLERS);
  CHECK(count_workers() >= 2 && count_workers() < CALLERS);
  ttf_close(shared_model), ttf_close(shared_counter);
}

static void* open_call_and_close(void* expected) {
  for (int k = 0; k < 4; k++) {
    ttf_model* model = open_model((ttf_options){.threads = 2});
    CHECK(answer(model, 16) == *(uint64_t*)expected);
    ttf_close(model);
  }
  return NULL;
}

static void opening_at_once(void) {
  ttf_model* model = open_model((ttf_options){.threads = 2});
  uint64_t expected = answer(model, 16);
  ttf_close(model);
  in_threads(open_call_and_close, &expected);
}

static atomic_bool is_inside, may_leave;

static int wait_inside(void* unused) {
  for (is_inside = true; !may_leave;) usleep(1000);
  return (void)unused, true;
}

static void* hold_the_turn(void* counter) {
  float result;
  CHECK(count_with((ttf_request){counter, .is_cancelled = wait_inside}, FOR_EVER, 0, &result) == TTF_CANCELLED);
  return NULL;
}

static void fork_during_a_call(void) {
  ttf_model *model = open_model((ttf_options){.threads = 2}), *counter = open_counter();
  uint64_t expected = answer(model, ROWS);
  float result = count(counter, 3, 0);
  pthread_t holder;
  pthread_create(&holder, NULL, hold_the_turn, counter);
  while (!is_inside) usleep(1000);
  FAILS(count_with((ttf_request){counter, .timeout = 0.01}, 1, 0, &result), TTF_TIMED_OUT, "timeout");
  if (!fork()) {
    alarm(60);
    CHECK(count(counter, 1, 0) == 4 && answer(model, ROWS) == expected);
    ttf_close(model), ttf_close(counter);
    _exit(0);
  }
  int status;
  CHECK(wait(&status) > 0 && status == 0);
  may_leave = true;
  pthread_join(holder, NULL);
  CHECK(count(counter, 0, 0) == 3);
  ttf_close(model), ttf_close(counter);
}

/* Each library's own functions open its own model, and take the other's. */
static void two_libraries(void) {
  void* library = dlopen("./counter.so", RTLD_NOW | RTLD_GLOBAL);
  int (*open_theirs)(ttf_model**, int) = dlsym(library, "ttf_open");
  void (*close_theirs)(ttf_model*) = dlsym(library, "ttf_close");
  ttf_model *ours, *theirs, *by_path = open_model((ttf_options){.path = "recurrent.so"});
  CHECK(!ttf_open(&ours, 0) && !open_theirs(&theirs, 0));
  CHECK(strstr(ttf_manifest(ours), "\"scale\"") && strstr(ttf_manifest(theirs), "\"total\""));
  CHECK(count(theirs, 1, 1) == 2 && answer(ours, 2) == answer(by_path, 2));
  close_theirs(ours), ttf_close(theirs), ttf_close(by_path);
}

static void replacing_the_file(void) {
  ttf_model* old = open_model((ttf_options){0});
  uint64_t expected = answer(old, 2);
  CHECK(!rename("counter.so", "recurrent.so"));
  ttf_model *same = open_model((ttf_options){0}), *new = open_model((ttf_options){.path = "recurrent.so"});
  CHECK(!unlink("recurrent.so"));
  CHECK(answer(old, 2) == expected && answer(same, 2) == expected && count(new, 1, 1) == 2);
  ttf_close(old), ttf_close(same), ttf_close(new);
}

static const struct {
  const char* name;
  void (*run)(void);
} SCENARIOS[] = {
#define SCENARIO(name) {#name, name}
    SCENARIO(bad_arguments), SCENARIO(layouts), SCENARIO(outputs_outlive_the_model), SCENARIO(state),
    SCENARIO(timeout_and_cancelling), SCENARIO(memory_limit), SCENARIO(eight_callers), SCENARIO(opening_at_once),
    SCENARIO(fork_during_a_call), SCENARIO(two_libraries), SCENARIO(replacing_the_file),
};

int main(int argc, char** argv) {
  for (int k = 0; k < ROWS * WIDTH; k++) x[k] = k % 17 / 8.f - 1;
  for (int k = 0; k < ROWS; k++) scale[k] = 1 + k % 3;
  for (int k = 1; k < argc; k++) {
    size_t n = 0;
    while (strcmp(SCENARIOS[n].name, argv[k])) CHECK(++n < sizeof SCENARIOS / sizeof *SCENARIOS);
    SCENARIOS[n].run();
  }
}
