/* Opening and closing this library's model. */
#include "runtime.h"

enum { MOST_THREADS = 1024 };

static atomic_int open_count;

__attribute__((destructor(101))) static void unload(void) { file_unmap_unless(open_count); }

static const char* model_manifest(ttf_model* model) { return model->manifest; }

static void model_close(ttf_model* model) {
  if (model->state.owner) state_reset(model);
  for (Call* call; (call = model->idle); free(call)) {
    model->idle = call->next;
    call_free_memory(call);
    free(call->lanes);
  }
  for (int k = 0; k < model->signature_count; k++) {
    specs_free(&model->signatures[k].inputs);
    specs_free(&model->signatures[k].outputs);
  }
  specs_free(&model->variables);
  for (int k = 0; DEVICE != kDLCPU && k < model->weight_count; k++) device_free(model->device, (void*)model->weights[k], 0);
  if (model->heap) heap_close(model->heap);
  if (!model->options.manifest) free((void*)model->manifest);
  free(model->feeds);
  free(model->signatures);
  free(model->weights);
  free(model);
  pool_close();
  open_count--;
}

static int call_plainly(const ttf_request* request) { return model_call(request, NULL); }

static const Methods METHODS = {call_plainly, last_error, model_close, model_manifest, state_get, state_set, state_reset};

bool model_is_ours(const ttf_model* model) { return model->methods == &METHODS; }

/* Every weight is a vector of bytes. */
static int read_weights(ttf_model* model, const char* base) {
  Json table = json_field(model->manifest, "weights");
  if (!(model->weights = calloc(json_count(table) + 1, sizeof(void*)))) return out_of_memory(NULL);
  for (Json entry = json_first(table); entry; entry = json_next(entry)) {
    const void* source = base ? base + atoll(json_field(entry, "offset")) : model->options.weights[model->weight_count];
    size_t bytes = atoll(json_first(json_field(entry, "shape")));
    const void* weight = DEVICE == kDLCPU ? source : device_allocate(model->device, bytes);
    if (!weight) return out_of_memory(NULL);
    model->weights[model->weight_count++] = weight;
    if (weight != source && device_copy(NULL, (void*)weight, source, bytes)) return TTF_LOAD_ERROR;
  }
  return 0;
}

static bool read_interface(ttf_model* model) {
  Json interface = json_field(model->manifest, "interface");
  Json signatures = json_field(interface, "signatures");
  model->initial_state = json_field(model->manifest, "initial_state");
  model->needs_fallback = *json_field(interface, "host") == '{';
  bool downloads_feeds = model->needs_fallback && DEVICE != kDLCPU;
  if (downloads_feeds && !feeds_read(model, json_field(json_field(interface, "host"), "clusters"))) return false;
  if (!(model->signatures = calloc(json_count(signatures), sizeof(Signature)))) return false;
  for (Json entry = json_first(signatures); entry; entry = json_next(entry)) {
    Signature* signature = &model->signatures[model->signature_count++];
    signature->name = json_field(entry, "name");
    if (!specs_read(&signature->inputs, json_field(entry, "inputs"))) return false;
    if (!specs_read(&signature->outputs, json_field(entry, "outputs"))) return false;
  }
  return specs_read(&model->variables, json_field(interface, "state"));
}

static int read_model(ttf_model* model) {
  const char *base = NULL, *problem;
  int status = model->manifest ? 0 : file_read(&model->manifest, &base);
  if (status || (status = check_features(json_field(json_field(model->manifest, "machine"), "features")))) return status;
  if ((problem = device_open(model->device))) return fail(NULL, TTF_LOAD_ERROR, "%s", problem);
  if (!read_interface(model) || !(model->heap = heap_open(model->device))) return out_of_memory(NULL);
  return read_weights(model, base);
}

int model_open(ttf_model** result, const ttf_options* options, int device) {
  if (device < 0) return fail(NULL, TTF_USAGE_ERROR, "device must not be negative.");
  if (options->threads < 0) return fail(NULL, TTF_USAGE_ERROR, "threads must not be negative.");
  ttf_model* model = malloc(sizeof(ttf_model));
  if (!model) return out_of_memory(NULL);
  *model = (ttf_model){.methods = &METHODS, .options = *options, .device = device, .manifest = options->manifest};
  open_count++;
  const ttf_pool* own_pool = pool_open();
  if (!options->pool) model->options.pool = own_pool;
  if (!options->threads) model->options.threads = usable_cores();
  if (model->options.threads > MOST_THREADS) model->options.threads = MOST_THREADS;
  int status = read_model(model);
  if (status) model_close(model);
  *result = status ? NULL : model;
  return status;
}
