/* Runs a model through the C API on tensors from standard input, and writes its outputs to standard output.
 *
 *     driver THREADS CALLERS OUTPUT_COUNT [PATH]
 *
 * Without PATH the model is the one that the driver is linked to. Each call is a count of inputs and then those; each
 * answer is a status and then the outputs or a message. A tensor is its dtype's code and bits, its rank, its dims and
 * its elements, with no bits if it is left out, and every number is an int64. A string is its length and its bytes.
 * Several callers then all make every call again at once, and must get the same bytes unless the model has state.
 */
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ttf.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s: %s\n", #condition, ttf_error()), exit(1)))

typedef struct Run {
  struct Run* next;
  int input_count, status;
  DLTensor* inputs;
  DLManagedTensorVersioned** outputs;
} Run;

static ttf_model* model;
static int output_count;
static Run* runs;

static size_t bytes_of(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

/* How many strings it has. */
static size_t strings_in(const DLTensor* tensor) {
  return tensor->dtype.code == kDLOpaqueHandle ? bytes_of(tensor) / sizeof(ttf_string) : 0;
}

static bool same(const DLTensor* a, const DLTensor* b) {
  if (bytes_of(a) != bytes_of(b)) return false;
  const ttf_string *x = a->data, *y = b->data;
  for (size_t k = 0; k < strings_in(a); k++) {
    if (x[k].size != y[k].size || memcmp(x[k].data, y[k].data, x[k].size)) return false;
  }
  return strings_in(a) || !memcmp(a->data, b->data, bytes_of(a));
}

static void* read_bytes(size_t count) {
  void* bytes = malloc(count);
  REQUIRE(fread(bytes, 1, count, stdin) == count);
  return bytes;
}

static DLTensor read_tensor(void) {
  int64_t* head = read_bytes(3 * sizeof(int64_t));
  DLTensor tensor = {.device = {kDLCPU, 0}, .ndim = head[2], .dtype = {head[0], head[1], 1}};
  free(head);
  if (!tensor.dtype.bits) return (DLTensor){0};
  tensor.shape = read_bytes(tensor.ndim * sizeof(int64_t));
  ttf_string* items = tensor.data = strings_in(&tensor) ? malloc(bytes_of(&tensor)) : read_bytes(bytes_of(&tensor));
  for (size_t k = 0; k < strings_in(&tensor); k++) {
    REQUIRE(fread(&items[k].size, sizeof(int64_t), 1, stdin));
    items[k].data = read_bytes(items[k].size);
  }
  return tensor;
}

static void write_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void write_tensor(const DLTensor* tensor) {
  write_number(tensor->dtype.code), write_number(tensor->dtype.bits), write_number(tensor->ndim);
  for (int axis = 0; axis < tensor->ndim; axis++) write_number(tensor->shape[axis]);
  const ttf_string* items = tensor->data;
  for (size_t k = 0; k < strings_in(tensor); k++) write_number(items[k].size), fwrite(items[k].data, 1, items[k].size, stdout);
  if (!strings_in(tensor)) fwrite((char*)tensor->data + tensor->byte_offset, 1, bytes_of(tensor), stdout);
}

static void answer(Run* run) {
  run->status = ttf_run(model, NULL, run->inputs, run->input_count, run->outputs, output_count);
  write_number(run->status);
  if (run->status) write_number(strlen(ttf_error())), fputs(ttf_error(), stdout);
  for (int k = 0; !run->status && k < output_count; k++) write_tensor(&run->outputs[k]->dl_tensor);
}

static void* repeat_all(void* unused) {
  bool has_state = !strstr(ttf_manifest(model), "\"state\": []");
  DLManagedTensorVersioned* outputs[output_count];
  for (const Run* run = runs; run; run = run->next) {
    REQUIRE(ttf_run(model, NULL, run->inputs, run->input_count, outputs, output_count) == run->status);
    for (int k = 0; !run->status && k < output_count; k++) {
      REQUIRE(has_state || same(&run->outputs[k]->dl_tensor, &outputs[k]->dl_tensor));
      outputs[k]->deleter(outputs[k]);
    }
  }
  return unused;
}

static void free_run(Run* run) {
  for (DLTensor* input = run->inputs; input < run->inputs + run->input_count; input++) {
    for (size_t k = 0; k < strings_in(input); k++) free((void*)((ttf_string*)input->data)[k].data);
    free(input->shape), free(input->data);
  }
  for (int k = 0; !run->status && k < output_count; k++) run->outputs[k]->deleter(run->outputs[k]);
  free(run->inputs), free(run->outputs), free(run);
}

int main(int argc, char** argv) {
  REQUIRE(argc >= 4);
  int caller_count = atoi(argv[2]);
  output_count = atoi(argv[3]);
  REQUIRE(!ttf_open_with(&model, &(ttf_options){.threads = atoi(argv[1]), .path = argv[4]}));
  for (int64_t count; fread(&count, sizeof count, 1, stdin);) {
    Run* run = malloc(sizeof(Run));
    *run = (Run){runs, count, 0, calloc(count, sizeof(DLTensor)), calloc(output_count, sizeof(void*))};
    for (int k = 0; k < count; k++) run->inputs[k] = read_tensor();
    answer(runs = run);
  }
  pthread_t callers[caller_count];
  for (int k = 0; caller_count > 1 && k < caller_count; k++) REQUIRE(!pthread_create(&callers[k], NULL, repeat_all, NULL));
  for (int k = 0; caller_count > 1 && k < caller_count; k++) pthread_join(callers[k], NULL);
  ttf_close(model);
  for (Run* run; (run = runs); free_run(run)) runs = run->next;
}
