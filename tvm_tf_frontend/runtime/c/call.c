/* One call of a model: its arguments, its limits and its results. */
#include "runtime.h"

/* Work is counted in about cycles, and time in nanoseconds. */
enum { WORK_BETWEEN_CHECKS = 1 << 20, POLL_EVERY = 100000000, NO_KERNEL = -1 };

_Thread_local Lane* this_lane;

static Call* call_new(ttf_model* model) {
  Call* call = calloc(1, sizeof(Call));
  Lane* lanes = aligned_alloc(ALIGNMENT, model->options.threads * sizeof(Lane));
  if (!call || !lanes) return free(call), free(lanes), NULL;
  for (int lane = 0; lane < model->options.threads; lane++) lanes[lane] = (Lane){.call = call};
  call->model = model, call->lanes = lanes;
  return call;
}

Call* call_begin(const ttf_request* request, void* stream) {
  ttf_model* model = request->model;
  lock();
  Call* call = model->idle;
  if (call) model->idle = call->next;
  unlock();
  if (!call && !(call = call_new(model))) return NULL;
  call->request = request, call->stream = stream;
  call->held = call->next_poll = call->work = 0;
  call->kernel = NO_KERNEL;
  call->fuel = request->profile ? 0 : WORK_BETWEEN_CHECKS;
  call->deadline = request->timeout > 0 && request->timeout < 1e9 ? now() + (int64_t)(request->timeout * 1e9) : 0;
  return call;
}

int call_end(Call* call) {
  if (DEVICE != kDLCPU) {
    /* Even after a failure, since queued kernels may be reading the caller's inputs. */
    device_finish(call);
    call_order_blocks(call);
  }
  int status = call->status;
  if (status) {
    fail(NULL, status, "%s", call->message);
    call_reset_scratch(call);
    call->status = TTF_OK;
  }
  lock();
  call->next = call->model->idle;
  call->model->idle = call;
  unlock();
  return status;
}

/* Limits */

bool is_late(const Call* call) { return call->deadline && now() > call->deadline; }

int check_limits(Call* call) {
  const ttf_request* request = call->request;
  if (is_late(call)) return fail(call, TTF_TIMED_OUT, "The call took longer than its timeout of %g s.", request->timeout);
  if (!request->is_cancelled) return 0;
  int64_t time = now();
  if (call->next_poll && time < call->next_poll) return 0;
  bool is_cancelled = call->next_poll && request->is_cancelled(request->context);
  call->next_poll = time + POLL_EVERY;
  return is_cancelled ? fail(call, TTF_CANCELLED, "The call was cancelled.") : 0;
}

/* Charge the time since the last kernel began to that kernel. */
static int time_kernel(Call* call, int64_t next) {
  if (device_finish(call)) return -1;
  if (call->kernel != NO_KERNEL) {
    int64_t* counters = call->request->profile + 2 * call->kernel;
    counters[0]++, counters[1] += now() - call->kernel_start;
  }
  call->kernel = next, call->kernel_start = now();
  return 0;
}

__attribute__((noinline)) static int refuel(Call* call, int64_t kernel) {
  /* After a long kernel the next comes here too, so that it is not taken for long itself. */
  call->fuel = call->request->profile || call->work > WORK_BETWEEN_CHECKS ? 0 : WORK_BETWEEN_CHECKS;
  return check_limits(call) || (call->request->profile && time_kernel(call, kernel));
}

/* Host code calls this before each kernel and each iteration. */
int ttf_step(Call* call, int64_t kernel, int64_t work) {
  call->work = work;
  if ((uint64_t)work >= (uint64_t)call->fuel) return refuel(call, kernel);
  call->fuel -= work;
  return 0;
}

/* Running */

static int find_signature(Call* call) {
  const ttf_model* model = call->model;
  const char* name = call->request->signature;
  for (int k = 0; k < model->signature_count; k++) {
    if (!name || json_is(model->signatures[k].name, name)) return k;
  }
  return fail(call, TTF_USAGE_ERROR, "The model has no signature called '%s'.", name), -1;
}

static bool has_fixed_size(const Spec* spec) {
  for (int axis = 0; axis < spec->rank; axis++) {
    if (spec->shape[axis] < 0) return false;
  }
  return spec->dtype.code != kDLOpaqueHandle;
}

static int check_request(Call* call, const Signature* signature) {
  const ttf_request* request = call->request;
  if (request->input_count != signature->inputs.count || request->output_count != signature->outputs.count) {
    return fail(call, TTF_USAGE_ERROR, "The model takes %d inputs and gives %d outputs, not %d and %d.",
                signature->inputs.count, signature->outputs.count, request->input_count, request->output_count);
  }
  if ((request->input_count && !request->inputs) || (request->output_count && !request->outputs)) {
    return fail(call, TTF_USAGE_ERROR, "The inputs and the outputs must not be NULL.");
  }
  if (call->model->needs_fallback && !request->fallback) {
    return fail(call, TTF_USAGE_ERROR, "The model leaves some nodes to TensorFlow, so it must be run from Python.");
  }
  for (int k = 0; k < signature->inputs.count; k++) {
    const Spec* spec = &signature->inputs.specs[k];
    if (tensor_check(call, spec, or_default(spec, &request->inputs[k]), "input")) return -1;
  }
  for (int k = 0; request->buffers && k < signature->outputs.count; k++) {
    const Spec* spec = &signature->outputs.specs[k];
    if (request->buffers[k] && !has_fixed_size(spec)) {
      return fail(call, TTF_USAGE_ERROR, "The output '%.*s' has no fixed size, so it cannot be copied to a buffer.",
                  JSON_TEXT(spec->name));
    }
  }
  return 0;
}

static int box_arguments(Call* call, const Specs* inputs, Value* arguments) {
  int count = inputs->count;
  if (ttf_box(call, arguments, 0, count + call->model->variables.count)) return -1;
  Value* values = values_of(arguments->owner);
  for (int k = 0; k < count; k++) {
    if (tensor_box(call, &values[k], or_default(&inputs->specs[k], &call->request->inputs[k]), false)) return -1;
  }
  return state_read(call, values + count);
}

static int run_program(Call* call, int signature, const Value* arguments, Value* results) {
  Lane* outer = this_lane; /* A callback may call another model of this library. */
  this_lane = &call->lanes[0];
  call->slot_count = 0;
  int status = ttf_program(call, signature, call->model->weights, arguments, results);
  this_lane = outer;
  for (int64_t k = 0; k < call->slot_count; k++) ttf_release(call, &call->slots[k]);
  if (status) return fail(call, TTF_RUN_ERROR, "A kernel failed on these inputs.");
  return (call->request->profile && time_kernel(call, NO_KERNEL)) || (is_late(call) && check_limits(call));
}

static int export_outputs(Call* call, const Specs* specs, const Value* values) {
  const ttf_request* request = call->request;
  for (int k = 0; k < specs->count; k++) {
    DLDataType dtype = specs->specs[k].dtype;
    if (request->buffers && request->buffers[k]) {
      DLTensor view = tensor_view(values[k].owner, dtype);
      view.device.device_id = call->model->device;
      if (tensor_check(call, &specs->specs[k], &view, "output")) return -1;
      if (device_copy(call, request->buffers[k], view.data, tensor_bytes(&view))) return -1;
    } else if (tensor_export(call, values[k].owner, dtype, true, &request->outputs[k])) {
      return -1;
    }
  }
  return DEVICE != kDLCPU && (device_finish(call) || (is_late(call) && check_limits(call)));
}

static int run(Call* call, int signature) {
  const Specs *inputs = &call->model->signatures[signature].inputs, *outputs = &call->model->signatures[signature].outputs;
  Value arguments = {0}, results = {0};
  int status = box_arguments(call, inputs, &arguments) || run_program(call, signature, &arguments, &results);
  ttf_release(call, &arguments);
  status = status || export_outputs(call, outputs, values_of(results.owner));
  if (!status && call->model->variables.count && !call->request->profile) {
    status = state_write(call, values_of(results.owner) + outputs->count);
  }
  ttf_release(call, &results);
  return status;
}

int model_call(const ttf_request* request, void* stream) {
  ttf_model* model = request->model;
  Call* call = call_begin(request, stream);
  if (!call) return out_of_memory(NULL);
  int signature = find_signature(call);
  if (signature < 0 || check_request(call, &model->signatures[signature])) return call_end(call);
  for (int k = 0; k < request->output_count; k++) request->outputs[k] = NULL;
  if (device_begin(call) || (model->variables.count && state_take_turn(call))) return call_end(call);
  if (run(call, signature)) {
    device_finish(call); /* before another call can have the outputs' blocks or the state's */
    for (int k = 0; k < request->output_count; k++) {
      if (request->outputs[k]) request->outputs[k]->deleter(request->outputs[k]);
      request->outputs[k] = NULL;
    }
  }
  if (model->variables.count) state_end_turn(model);
  return call_end(call);
}
