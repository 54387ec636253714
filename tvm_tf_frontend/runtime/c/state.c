/* The variables that a model writes. Kernels never change them in place, so a call that fails has changed nothing. */
#include "runtime.h"

enum { WAKE_EVERY = 10000000 };

/* Whether this thread is in a callback of a call that has the turn, as a signal handler of Python's is. */
static bool has_turn(ttf_model* model) {
  lock();
  bool has = model->turn == fork_count() && pthread_equal(model->turn_holder, pthread_self());
  unlock();
  return has;
}

int state_take_turn(Call* call) {
  ttf_model* model = call->model;
  if (has_turn(model)) return fail(call, TTF_USAGE_ERROR, "The state cannot be changed from within a call of its model.");
  for (;;) {
    lock();
    if (model->turn == fork_count()) wait_for_change(WAKE_EVERY);
    bool is_free = model->turn != fork_count();
    if (is_free) model->turn = fork_count(), model->turn_holder = pthread_self();
    unlock();
    if (is_free) return 0;
    if (check_limits(call)) return -1;
  }
}

void state_end_turn(ttf_model* model) {
  lock();
  model->turn = 0;
  announce_change();
  unlock();
}

static int first_value(Call* call, Value* result, DLDataType dtype, Json entry) {
  if (is_string(dtype)) {
    return ttf_box(call, result, 0, 2) || first_value(call, &values_of(result->owner)[0], SPAN_DTYPE, entry) ||
           first_value(call, &values_of(result->owner)[1], HEAP_DTYPE, json_field(entry, "heap"));
  }
  Json dims = json_field(entry, "shape");
  int rank = 0;
  int64_t shape[json_count(dims) + 1];
  for (Json dim = json_first(dims); dim; dim = json_next(dim)) shape[rank++] = atoll(dim);
  void* data = (void*)call->model->weights[atoi(json_field(entry, "weight"))];
  return tensor_box(call, result, &(DLTensor){data, {DEVICE, call->model->device}, rank, dtype, shape, NULL, 0}, false);
}

int state_read(Call* call, Value* variables) {
  ttf_model* model = call->model;
  Json entry = json_first(model->initial_state);
  for (int k = 0; k < model->variables.count; k++) {
    if (model->state.owner) {
      ttf_share(&variables[k], &values_of(model->state.owner)[k]);
    } else {
      if (first_value(call, &variables[k], model->variables.specs[k].dtype, entry)) return -1;
      entry = json_next(entry);
    }
  }
  return 0;
}

/* Under the lock, so that a fork sees the old state or the new. */
static void replace_state(Call* call, Value state) {
  lock();
  Value old = call->model->state;
  call->model->state = state;
  unlock();
  ttf_release(call, &old);
}

int state_write(Call* call, const Value* variables) {
  const Specs* specs = &call->model->variables;
  Value state;
  for (int k = 0; k < specs->count; k++) {
    if (tensor_keep(call, variables[k].owner, specs->specs[k].dtype)) return -1;
  }
  if (device_finish(call) || ttf_box(call, &state, 0, specs->count)) return -1;
  for (int k = 0; k < specs->count; k++) ttf_share(&values_of(state.owner)[k], &variables[k]);
  replace_state(call, state);
  return 0;
}

/* Read variable `index` into `result`, or else write `value` to it, or with neither reset them all. */
static int visit(ttf_model* model, int index, DLManagedTensorVersioned** result, const DLTensor* value, void* stream) {
  ttf_request request = {.model = model};
  Call* call = call_begin(&request, stream);
  if (!call) return out_of_memory(NULL);
  if ((result || value) && device_begin(call)) return call_end(call);
  const Spec* spec = &model->variables.specs[index];
  bool takes_turn = !result || !has_turn(model);
  if ((value && tensor_check(call, spec, value, "variable")) || (takes_turn && state_take_turn(call))) return call_end(call);
  Value state = {0};
  if (!result && !value) {
    replace_state(call, state);
  } else if (!ttf_box(call, &state, 0, model->variables.count) && !state_read(call, values_of(state.owner))) {
    Value* variable = &values_of(state.owner)[index];
    if (result) {
      bool is_made = !tensor_export(call, variable->owner, spec->dtype, false, result);
      if (is_made && device_finish(call)) (*result)->deleter(*result), *result = NULL;
    } else {
      ttf_release(call, variable);
      if (!tensor_box(call, variable, value, true)) state_write(call, values_of(state.owner));
    }
  }
  ttf_release(call, &state);
  if (takes_turn) state_end_turn(model);
  return call_end(call);
}

int variable_get(ttf_model* model, int index, DLManagedTensorVersioned** value) {
  return visit(model, index, value, NULL, NULL);
}

int variable_set(ttf_model* model, int index, const DLTensor* value, void* stream) {
  return visit(model, index, NULL, value, stream);
}

int state_reset(ttf_model* model) { return visit(model, 0, NULL, NULL, NULL); }

static int find(const ttf_model* model, const char* name, const void* value) {
  if (!name || !value) return fail(NULL, TTF_USAGE_ERROR, "A variable's name and value must not be NULL."), -1;
  for (int k = 0; k < model->variables.count; k++) {
    if (json_is(model->variables.specs[k].name, name)) return k;
  }
  return fail(NULL, TTF_USAGE_ERROR, "The model writes no variable called '%s'.", name), -1;
}

int state_get(ttf_model* model, const char* name, DLManagedTensorVersioned** value) {
  int index = find(model, name, value);
  return index < 0 ? TTF_USAGE_ERROR : variable_get(model, index, value);
}

int state_set(ttf_model* model, const char* name, const DLTensor* value) {
  int index = find(model, name, value);
  return index < 0 ? TTF_USAGE_ERROR : variable_set(model, index, value, NULL);
}
