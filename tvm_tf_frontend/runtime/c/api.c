/* The exported functions. They take the models of other libraries too. */
#include "runtime.h"

#include <dlfcn.h>

static int no_model(void) { return fail(NULL, TTF_USAGE_ERROR, "The model must not be NULL."); }

/* Another library keeps its own last error. */
static int relay(const char* (*error)(void), int status) {
  return status && error != last_error ? fail(NULL, status, "%s", error()) : status;
}

/* dlopen answers a path that it has seen with the old library, even if the file has been replaced. So such a path is
 * spelled another way: after the file's inode in binary, written with "/" and "./". */
static void* load_library(const char* path, uint64_t inode) {
  void* earlier = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  if (!earlier) return dlopen(path, RTLD_NOW | RTLD_LOCAL);
  dlclose(earlier);
  char spelled[2 * 64 + 2 + strlen(path)], *end = stpcpy(spelled, "/");
  for (; inode; inode >>= 1) end = stpcpy(end, inode & 1 ? "./" : "/");
  strcpy(end, path);
  return dlopen(spelled, RTLD_NOW | RTLD_LOCAL);
}

/* The library stays loaded, since outputs that outlive its model need its code. */
static int open_other(ttf_model** model, const ttf_options* given, int device) {
  uint64_t inode;
  if (file_check(given->path, &inode)) return TTF_LOAD_ERROR;
  char* path = realpath(given->path, NULL); /* or dlopen would search for it */
  void* library = path ? load_library(path, inode) : NULL;
  const char* problem = !path ? "there is no such file" : !library ? dlerror() : NULL;
  free(path);
  int (*open_with)(ttf_model**, const ttf_options*) = library ? dlsym(library, "ttf_open_with") : NULL;
  if (!problem && !open_with) problem = "it is not a model with a C API";
  if (open_with == ttf_open_with) problem = "it has replaced a library that is loaded, so give it another name";
  int (*open_on)(ttf_model**, const ttf_options*, int) = library ? dlsym(library, "ttf_open_on") : NULL;
  if (!problem && device && !open_on) problem = "it was compiled by a release that uses only device 0";
  if (problem) return fail(NULL, TTF_LOAD_ERROR, "Cannot open %s: %s.", given->path, problem);
  ttf_options options = *given;
  if (!options.pool) options.pool = ttf_lend_pool();
  return relay(dlsym(library, "ttf_error"), device ? open_on(model, &options, device) : open_with(model, &options));
}

int ttf_open_on(ttf_model** model, const ttf_options* options, int device) {
  if (!model) return no_model();
  *model = NULL;
  static const ttf_options defaults;
  if (!options) options = &defaults;
  return (options->path && !file_is(options->path) ? open_other : model_open)(model, options, device);
}

int ttf_open_with(ttf_model** model, const ttf_options* options) { return ttf_open_on(model, options, 0); }

int ttf_open(ttf_model** model, int threads) { return ttf_open_with(model, &(ttf_options){.threads = threads}); }

int ttf_call(const ttf_request* request) {
  if (!request || !request->model) return no_model();
  const Methods* methods = request->model->methods;
  return relay(methods->error, methods->call(request));
}

void* function_beside(const void* address, const char* name) {
  Dl_info found;
  void* library = dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
  void* function = library ? dlsym(library, name) : NULL;
  if (library) dlclose(library);
  return function;
}

/* Another release's table of methods cannot grow, so the model's library is asked by name. */
static int call_other_on(const ttf_request* request, void* stream) {
  const Methods* methods = request->model->methods;
  int (*call_on)(const ttf_request*, void*) = function_beside(methods, "ttf_call_on");
  if (!call_on) return fail(NULL, TTF_USAGE_ERROR, "The model was compiled by a release that takes no stream.");
  return relay(methods->error, call_on(request, stream));
}

int ttf_call_on(const ttf_request* request, void* stream) {
  if (!stream || !request || !request->model) return ttf_call(request);
  return model_is_ours(request->model) ? model_call(request, stream) : call_other_on(request, stream);
}

int ttf_run(ttf_model* model, const char* signature, const DLTensor* inputs, int input_count,
            DLManagedTensorVersioned** outputs, int output_count) {
  return ttf_call(&(ttf_request){.model = model, .signature = signature, .inputs = inputs, .outputs = outputs,
                                 .input_count = input_count, .output_count = output_count});
}

const char* ttf_error(void) { return last_error(); }

void ttf_close(ttf_model* model) {
  if (model) model->methods->close(model);
}

const char* ttf_manifest(ttf_model* model) { return model ? model->methods->manifest(model) : NULL; }

int ttf_get_state(ttf_model* model, const char* name, DLManagedTensorVersioned** value) {
  return model ? relay(model->methods->error, model->methods->get_state(model, name, value)) : no_model();
}

int ttf_set_state(ttf_model* model, const char* name, const DLTensor* value) {
  return model ? relay(model->methods->error, model->methods->set_state(model, name, value)) : no_model();
}

int ttf_reset_state(ttf_model* model) {
  return model ? relay(model->methods->error, model->methods->reset_state(model)) : no_model();
}

const ttf_pool* ttf_lend_pool(void) { return pool_open(); }
