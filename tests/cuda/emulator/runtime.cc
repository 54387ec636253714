// Stands in for CUDA's runtime and driver, as far as TVM and compiled models use it.
//
// A device pointer is an address at which nothing is mapped, so host code that follows one crashes. Copies and
// kernels look up the memory behind it. Addresses are never reused, so a use after free is caught too.
//
// Work on a stream is put off until something has to wait for it, so whatever is not ordered happens too late.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <emulator.h>
#include <tvm/ffi/c_api.h>

char failure[512];
bool run_kernel(const Kernel& kernel, void** arguments);

// What tests may set and read. It must agree with `Device` in __init__.py.
struct Device {
  int64_t count, most_blocks, launches, replays, uploads, downloads;
  int64_t allocations, frees, memory_queries, waits, graphs, alterations, refuses_launches;
} emulator_device;

namespace {

enum { SUCCESS, FAILED, OUT_OF_MEMORY, NOT_STARTED, NO_DEVICE = 100, OLD_GPU = 209 };
enum { TO_DEVICE = 1, TO_HOST, WITHIN_DEVICE, ANY_DIRECTION };
enum { GLOBAL, THREAD_LOCAL, RELAXED };
constexpr int MOST_DEVICES = 2;
constexpr size_t ADDRESSES = size_t(1) << 42, LARGEST = size_t(1) << 33;

// The size of each of a routine's tensors, by its address. Many lie in one allocation, the arena.
using Bounds = std::map<const void*, int64_t>;
using Arguments = std::vector<std::string>;
struct Launch { const Kernel* kernel; Dim3 grid, block; Arguments arguments; Bounds bounds; };
struct KernelNode { const void* handle; Dim3 grid, block; unsigned shared; void **arguments, **extra; };
using Work = std::function<void()>;
struct Graph { int device; std::vector<Work> nodes; std::vector<const void*> kernels; };

struct Stream {
  int device;
  bool is_blocking, is_destroyed;
  std::deque<Work> queue;
  int64_t done;
  Graph* capture;
  int capture_mode;
  const void* capturer;
  bool is_spoilt;

  int64_t end() const { return done + queue.size(); }
};

struct Event { Stream* stream; int64_t place; std::shared_ptr<double> time; };
struct Allocation { Span memory; int device; };

// A thread's context is its device's number from 1, or 0 if it has none.
thread_local intptr_t context;
thread_local int capture_mode = GLOBAL;
int running_device;
thread_local Bounds routine_bounds;
const Bounds* running_bounds;

// Never destroyed: models are unloaded while the process exits.
struct State {
  std::recursive_mutex mutex;
  char* const first = (char*)mmap(0, ADDRESSES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* next = first;
  std::map<const char*, Allocation> allocations;
  std::vector<std::pair<std::string, void*>> modules;  // an object file from nvcc, and its emulated kernels
  std::map<const void*, const Kernel*> kernels;
  // A native model launches later than its routines run, so their bounds are found by the launch.
  std::map<std::pair<const void*, Arguments>, Bounds> noted;
  // The first are the default streams. None is ever deleted.
  std::deque<Stream> streams{{0, true}, {1, true}};
  // A kernel's fault, until a wait reports it.
  std::string faults[MOST_DEVICES];
  bool has_context[MOST_DEVICES] = {};
  std::map<std::string, double> seconds;
  double clock = 0;
  pid_t process = 0;
}& state = *new State;
using Lock = std::lock_guard<std::recursive_mutex>;

int fail(const std::string& why) {
  snprintf(failure, sizeof failure, "%s", why.c_str());
  return FAILED;
}

int this_device() { return context ? context - 1 : 0; }

bool is_forked() {
  if (!state.process) state.process = getpid();
  return state.process != getpid();
}

Allocation find(const void* pointer) {
  auto after = state.allocations.upper_bound((const char*)pointer);
  if (after == state.allocations.begin()) return {};
  const auto& [start, found] = *--after;
  const int64_t offset = (const char*)pointer - start;
  const auto [begin, size] = found.memory;
  return offset <= size ? Allocation{{begin + offset, size - offset}, found.device} : Allocation{};
}

bool is_on_device(const void* pointer) { return size_t((const char*)pointer - state.first) < ADDRESSES; }

// Streams.

Stream& stream_of(Stream* handle) { return uintptr_t(handle) > 2 ? *handle : state.streams[this_device()]; }
bool is_default(const Stream& stream) { return &stream == &state.streams[stream.device]; }

void run_until(Stream& stream, int64_t place) {
  while (stream.done < place) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front(), ++stream.done;
    running_device = stream.device;
    work();
  }
}

void follow(Stream& stream, Stream& other, int64_t place) {
  if (other.done < place) stream.queue.push_back([&other, place] { run_until(other, place); });
}

int spoil(Stream& stream, const std::string& why) { return stream.is_spoilt = true, fail(why); }

// The default stream and those that block take turns.
int enqueue(Stream& stream, Work work) {
  if (stream.is_destroyed) return fail("the stream has been destroyed");
  if (stream.capture) return stream.capture->nodes.push_back(work), stream.capture->kernels.push_back(0), SUCCESS;
  for (Stream& other : state.streams) {
    if (other.device != stream.device || !other.is_blocking || !stream.is_blocking) continue;
    if (is_default(stream) == is_default(other)) continue;
    if (other.capture) return spoil(other, "the default stream is used while one that blocks is captured");
    follow(stream, other, other.end());
  }
  return stream.queue.push_back(work), SUCCESS;
}

int wait(Stream& stream) {
  if (stream.capture) return spoil(stream, "a wait for a stream that is being captured");
  if (enqueue(stream, [] {})) return FAILED;
  run_until(stream, stream.end());
  std::string fault;
  fault.swap(state.faults[stream.device]);
  return fault.empty() ? SUCCESS : fail(fault);
}

// What cudaThreadExchangeStreamCaptureMode's documentation says of "potentially unsafe" calls.
int refuse_during_capture(const char* name) {
  for (Stream& stream : state.streams) {
    if (!stream.capture || capture_mode == RELAXED || stream.capture_mode == RELAXED) continue;
    if (stream.capturer == &context || (capture_mode == GLOBAL && stream.capture_mode == GLOBAL)) {
      return spoil(stream, std::string(name) + " is not allowed during a capture");
    }
  }
  return SUCCESS;
}

// Kernels.

Arguments copied(const Kernel& kernel, void** arguments) {
  Arguments copies;
  for (int i = 0; i < kernel.count; ++i) copies.emplace_back((const char*)arguments[i], kernel.sizes[i]);
  return copies;
}

double seconds_of(const Kernel& kernel) {
  for (const auto& [part, seconds] : state.seconds) {
    if (strstr(kernel.name, part.c_str())) return seconds;
  }
  return 1e-6;
}

void run(const Launch& launch) {
  std::string& fault = state.faults[running_device];
  if (!fault.empty()) return;
  running_bounds = &launch.bounds;
  std::vector<void*> arguments;
  for (const std::string& argument : launch.arguments) arguments.push_back((void*)argument.data());
  gridDim = launch.grid, blockDim = launch.block;
  if (emulator_device.most_blocks && gridDim.x > emulator_device.most_blocks) gridDim.x = emulator_device.most_blocks;
  state.clock += seconds_of(*launch.kernel);
  if (!run_kernel(*launch.kernel, arguments.data())) fault = std::string("in ") + launch.kernel->name + ", " + failure;
}

int describe(Work& work, const KernelNode& node) {
  const Kernel* kernel = state.kernels[node.handle];
  const Dim3 grid = node.grid, block = node.block;
  if (emulator_device.refuses_launches) return OLD_GPU;
  if (!kernel) return fail("the model was not compiled under the emulator");
  if (!grid.x || grid.x >> 31 || !block.x || block.x > 1024 || int(block.x) > kernel->most_threads) return fail("invalid launch");
  if (grid.y * grid.z * block.y * block.z != 1 || node.shared) return fail("only plain launches in one dimension are emulated");
  const Arguments arguments = copied(*kernel, node.arguments);
  const auto noted = state.noted.find({node.handle, arguments});
  const Bounds& bounds = noted == state.noted.end() ? routine_bounds : noted->second;
  const auto launch = std::make_shared<Launch>(Launch{kernel, grid, block, arguments, bounds});
  return work = [launch] { run(*launch); }, SUCCESS;
}

}  // namespace

#define ENTER                               \
  if (is_forked()) return NOT_STARTED;      \
  Lock lock(state.mutex)
// As in CUDA, the first use of a GPU makes its context.
#define ENTER_DEVICE \
  ENTER;             \
  context = this_device() + 1, state.has_context[this_device()] = true
#define NOT_WHILE_CAPTURING \
  ENTER_DEVICE;             \
  if (refuse_during_capture(__func__)) return FAILED
#define SUCCEEDS(name) int name() { return SUCCESS; }
#define ABSENT(name) int name() { return fail(#name " is not emulated"); }

extern "C" {

Span emulator_memory(const void* pointer, size_t alignment) {
  auto [memory, device] = find(pointer);
  if (memory.begin && device != running_device) emulator_fail("an argument is on another GPU");
  if (pointer && !memory.begin) emulator_fail("an argument is not live device memory");
  if (uintptr_t(pointer) % alignment) emulator_fail("an argument is misaligned");
  const auto bound = running_bounds->find(pointer);
  if (bound != running_bounds->end() && bound->second < memory.size) memory.size = bound->second;
  return memory;
}

// Each routine begins with this, for its packed arguments.
void emulator_bound(const TVMFFIAny* arguments, int count) {
  routine_bounds.clear();
  for (const TVMFFIAny* argument = arguments; argument < arguments + count; ++argument) {
    const bool is_object = argument->type_index == kTVMFFITensor;
    if (!is_object && argument->type_index != kTVMFFIDLTensorPtr) continue;
    const DLTensor* tensor = is_object ? TVMFFITensorGetDLTensorPtr(argument->v_obj) : (const DLTensor*)argument->v_ptr;
    int64_t size = (tensor->dtype.bits + 7) / 8;
    for (int axis = 0; axis < tensor->ndim; ++axis) size *= tensor->shape[axis];
    int64_t& bound = routine_bounds[(const char*)tensor->data + tensor->byte_offset];
    if (size > bound) bound = size;
  }
}

// Each launch of a native model begins with this.
void emulator_note(const void* handle, void** arguments) {
  Lock lock(state.mutex);
  const Kernel* kernel = state.kernels[handle];
  if (!kernel) return;
  Bounds& bounds = state.noted[{handle, copied(*kernel, arguments)}];
  for (const auto& [tensor, size] : routine_bounds) bounds[tensor] = std::max(bounds[tensor], size);
}

// Kernels whose names have this part take so long, by events. With no part, all take a microsecond again.
void emulator_set_time(const char* part, double seconds) {
  Lock lock(state.mutex);
  if (part) state.seconds[part] = seconds;
  else state.seconds.clear();
}

int emulator_has_context(int device) { return state.has_context[device]; }

const char* emulator_add(const char* object, size_t size, const char* library) {
  Lock lock(state.mutex);
  void* kernels = dlopen(library, RTLD_NOW);
  if (kernels) state.modules.emplace_back(std::string(object, size), kernels);
  return kernels ? nullptr : dlerror();
}

// What a model's library calls when it is loaded.

struct Wrapper { int magic, version; const char* fatbin; };
void* __cudaRegisterFatBinary(const Wrapper* wrapper) {
  Lock lock(state.mutex);
  const size_t size = 16 + *(const uint64_t*)(wrapper->fatbin + 8);
  for (auto module = state.modules.rbegin(); module != state.modules.rend(); ++module) {
    if (memmem(module->first.data(), module->first.size(), wrapper->fatbin, size)) return module->second;
  }
  return nullptr;
}

void __cudaRegisterFunction(void* module, const void* handle, const char*, const char* name) {
  Lock lock(state.mutex);
  state.kernels[handle] = module ? (const Kernel*)dlsym(module, (std::string("emulated_") + name).c_str()) : nullptr;
}

SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaInitModule)

// The device.

int cuInit(unsigned) { return is_forked() ? NOT_STARTED : emulator_device.count ? SUCCESS : NO_DEVICE; }
int cuDeviceGetCount(int* count) { return *count = emulator_device.count, SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cudaGetDeviceCount(int* count) { return *count = emulator_device.count, cuInit(0); }
int cudaGetDevice(int* device) { return *device = this_device(), SUCCESS; }
int cudaSetDevice(int device) {
  ENTER;
  // Not the count, since models are freed after the emulator has been unplugged.
  if (device < 0 || device >= MOST_DEVICES) return fail("there is no such device");
  return context = device + 1, state.has_context[device] = true, SUCCESS;
}
int cuDevicePrimaryCtxRetain(intptr_t* found, int device) { return *found = device + 1, SUCCESS; }
int cuCtxGetCurrent(intptr_t* found) { return *found = context, SUCCESS; }
int cuCtxSetCurrent(intptr_t chosen) { return context = chosen, SUCCESS; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  enum { MOST_THREADS = 1, MAJOR = 75, MINOR = 76 };
  if (device >= emulator_device.count) return fail("there is no such device");
  *value = attribute == MOST_THREADS ? 1024 : attribute == MAJOR ? 9 - device : 0;
  return attribute == MOST_THREADS || attribute == MAJOR || attribute == MINOR ? SUCCESS : fail("that attribute is not emulated");
}
const char* cudaGetErrorString(int error) {
  return error == OUT_OF_MEMORY ? "out of memory" : error == NOT_STARTED ? "initialization error" : failure;
}
const char* cudaGetErrorName(int) { return "cudaErrorEmulated"; }
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)

// Memory.

int cudaMemGetInfo(size_t* free, size_t* total) { return ++emulator_device.memory_queries, *free = *total = LARGEST, SUCCESS; }

int cudaMalloc(void** pointer, size_t size) {
  NOT_WHILE_CAPTURING;
  ++emulator_device.allocations;
  if (size > LARGEST) return OUT_OF_MEMORY;
  *pointer = size ? state.next : nullptr;
  if (!size) return SUCCESS;
  // Every float starts as NaN.
  state.allocations[state.next] = {{(char*)memset(malloc(size), 0xff, size), int64_t(size)}, this_device()};
  state.next += size / 256 * 256 + 512;
  return SUCCESS;
}

// It waits for every stream of the memory's GPU.
int cudaFree(void* pointer) {
  NOT_WHILE_CAPTURING;
  const auto found = state.allocations.find((char*)pointer);
  if (found == state.allocations.end()) return pointer ? fail("cudaFree of what is not allocated") : SUCCESS;
  ++emulator_device.frees;
  for (Stream& stream : state.streams) {
    if (stream.device == found->second.device) run_until(stream, stream.end());
  }
  free(found->second.memory.begin);
  state.allocations.erase(found);
  return SUCCESS;
}

int cuPointerGetAttribute(int* value, int attribute, const void* pointer) {
  ENTER;
  enum { DEVICE_NUMBER = 9 };
  const auto [memory, device] = find(pointer);
  if (attribute != DEVICE_NUMBER) return fail("that attribute is not emulated");
  return memory.begin ? (*value = device, SUCCESS) : FAILED;
}

// Main memory is taken not to be pinned: it is read at once, and a copy to it waits.
int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream* handle) {
  ENTER_DEVICE;
  if (kind == ANY_DIRECTION) {
    if (!is_on_device(to) && !is_on_device(from)) return memmove(to, from, size), SUCCESS;
    kind = !is_on_device(to) ? TO_HOST : is_on_device(from) ? WITHIN_DEVICE : TO_DEVICE;
  }
  Stream& stream = stream_of(handle);
  const int64_t bytes = size;
  const auto [target, target_device] = kind == TO_HOST ? Allocation{{(char*)to, bytes}, stream.device} : find(to);
  const auto [source, source_device] = kind == TO_DEVICE ? Allocation{{(char*)from, bytes}, stream.device} : find(from);
  if (target.size < bytes || source.size < bytes) return fail("a copy goes beyond live device memory");
  if (size && (target_device != stream.device || source_device != stream.device)) return fail("a copy is on another GPU's stream");
  emulator_device.uploads += kind == TO_DEVICE, emulator_device.downloads += kind == TO_HOST;
  char *const into = target.begin, *const out_of = source.begin;
  if (kind == TO_DEVICE) return enqueue(stream, [into, staged = std::string(out_of, size)] { staged.copy(into, staged.size()); });
  if (kind == WITHIN_DEVICE) return enqueue(stream, [=] { memmove(into, out_of, size); });
  return wait(stream) ? FAILED : (memmove(into, out_of, size), SUCCESS);
}

int cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  NOT_WHILE_CAPTURING;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

int cuMemAlloc_v2(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size, TO_DEVICE); }

// Launches, streams and events.

int cudaLaunchKernel(const void* handle, Dim3 grid, Dim3 block, void** arguments, size_t shared, Stream* stream) {
  ENTER_DEVICE;
  Work work;
  if (int error = describe(work, {handle, grid, block, unsigned(shared), arguments})) return error;
  if (stream_of(stream).device != this_device()) return fail("the stream is another GPU's");
  emulator_device.launches += !stream_of(stream).capture;
  return enqueue(stream_of(stream), work);
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned does_not_block) {
  ENTER_DEVICE;
  return *stream = &state.streams.emplace_back(Stream{this_device(), !does_not_block}), SUCCESS;
}

int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamDestroy(Stream* stream) { return stream->is_destroyed = true, SUCCESS; }

int cudaStreamSynchronize(Stream* stream) {
  NOT_WHILE_CAPTURING;
  ++emulator_device.waits;
  return wait(stream_of(stream));
}

int cuStreamSynchronize(Stream* stream) { return cudaStreamSynchronize(stream); }

int cudaEventCreate(Event** event) { return *event = new Event{}, SUCCESS; }
int cudaEventDestroy(Event* event) { return delete event, SUCCESS; }

int cudaEventRecord(Event* event, Stream* handle) {
  ENTER_DEVICE;
  Stream& stream = stream_of(handle);
  const auto time = std::make_shared<double>();
  if (enqueue(stream, [time] { *time = state.clock; })) return FAILED;
  return *event = {&stream, stream.end(), time}, SUCCESS;
}

int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER_DEVICE;
  if (event->stream) follow(stream_of(stream), *event->stream, event->place);
  return SUCCESS;
}

int cudaEventSynchronize(Event* event) {
  NOT_WHILE_CAPTURING;
  ++emulator_device.waits;
  if (event->stream) run_until(*event->stream, event->place);
  return SUCCESS;
}

int cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  ENTER;
  for (const Event* event : {start, end}) {
    if (!event->stream || event->stream->done < event->place) return fail("the event has not happened yet");
  }
  return *milliseconds = 1e3 * (*end->time - *start->time), SUCCESS;
}

// Graphs.

int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }

int cudaStreamBeginCapture(Stream* handle, int mode) {
  ENTER_DEVICE;
  Stream& stream = stream_of(handle);
  if (is_default(stream) || stream.capture) return fail("that stream cannot be captured");
  stream.capture = new Graph{stream.device}, stream.capture_mode = mode, stream.capturer = &context, stream.is_spoilt = false;
  return SUCCESS;
}

int cudaStreamIsCapturing(Stream* stream, int* status) {
  ENTER;
  return *status = stream_of(stream).capture != nullptr, SUCCESS;
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  ENTER;
  *graph = stream->capture, stream->capture = nullptr;
  return stream->is_spoilt ? fail("the capture has been spoilt") : SUCCESS;
}

int cudaGraphCreate(Graph** graph, unsigned) { return *graph = new Graph{this_device()}, SUCCESS; }

// A node is its place in the graph, from 1.
int cudaGraphAddKernelNode(size_t* node, Graph* graph, const size_t* after, size_t count, const KernelNode* described) {
  ENTER_DEVICE;
  const size_t size = graph->nodes.size();
  if (count != (size > 0) || (count && *after != size)) return fail("a node does not follow the last one");
  Work work;
  if (int error = describe(work, *described)) return error;
  graph->nodes.push_back(work), graph->kernels.push_back(described->handle);
  return graph->device = this_device(), *node = size + 1, SUCCESS;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph) {
  NOT_WHILE_CAPTURING;
  return ++emulator_device.graphs, *executable = new Graph(*graph), SUCCESS;
}

int cudaGraphExecKernelNodeSetParams(Graph* executable, size_t node, const KernelNode* described) {
  ENTER_DEVICE;
  if (!node || node > executable->nodes.size()) return fail("there is no such node");
  if (executable->kernels[node - 1] != described->handle) return fail("changing a node's kernel is not emulated");
  return ++emulator_device.alterations, describe(executable->nodes[node - 1], *described);
}

int cudaGraphDestroy(Graph* graph) {
  ENTER;
  return delete graph, SUCCESS;
}

int cudaGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }

int cudaGraphLaunch(Graph* graph, Stream* stream) {
  ENTER_DEVICE;
  if (graph->device != stream_of(stream).device) return fail("the graph is another GPU's");
  ++emulator_device.replays;
  return enqueue(stream_of(stream), [nodes = graph->nodes] { for (const Work& node : nodes) node(); });
}

// Linked to, but never called.
ABSENT(__cudaGetKernel) ABSENT(__cudaLaunchKernel) ABSENT(__cudaPopCallConfiguration)
ABSENT(cudaFreeHost) ABSENT(cudaGetDeviceProperties) ABSENT(cudaMallocHost) ABSENT(cudaMemcpyPeerAsync)
}
