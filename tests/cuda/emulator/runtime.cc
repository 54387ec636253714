// Stands in for CUDA's runtime and driver, as far as TVM and compiled models use it.
//
// A device pointer is an address at which nothing is mapped, so host code that follows one crashes. Copies and
// kernels look up the memory behind it. Addresses are never reused, so a use after free is caught too.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include <emulator.h>
#include <tvm/ffi/c_api.h>

char failure[512];
bool run_kernel(const Kernel& kernel, void** arguments);

// What tests may set and read. It must agree with `Device` in __init__.py.
struct Device { int64_t count, most_blocks, launches, replays, uploads, downloads; } emulator_device;

namespace {

enum { SUCCESS, FAILED, OUT_OF_MEMORY, NO_DEVICE = 100 };
enum { TO_DEVICE = 1, TO_HOST, WITHIN_DEVICE, ANY_DIRECTION };
constexpr size_t ADDRESSES = size_t(1) << 42, LARGEST = size_t(1) << 33;

// The size of each of a routine's tensors, by its address. Many lie in one allocation, the arena.
using Bounds = std::map<const void*, int64_t>;
struct Launch { const Kernel* kernel; Dim3 grid, block; std::vector<uint64_t> arguments; Bounds bounds; };
using Graph = std::vector<Launch>;
struct Stream { Graph* capture = nullptr; };
struct KernelNode { const void* handle; Dim3 grid, block; unsigned shared; void **arguments, **extra; };

thread_local Bounds routine_bounds;
const Bounds* running_bounds;

// Never destroyed: models are unloaded while the process exits.
struct State {
  std::recursive_mutex mutex;
  char* const first = (char*)mmap(0, ADDRESSES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* next = first;
  std::map<const char*, Span> allocations;
  std::vector<std::pair<std::string, void*>> modules;  // an object file from nvcc, and its emulated kernels
  std::map<const void*, const Kernel*> kernels;
  int captures = 0;
}& state = *new State;
using Lock = std::lock_guard<std::recursive_mutex>;

int fail(const std::string& why) {
  snprintf(failure, sizeof failure, "%s", why.c_str());
  return FAILED;
}

Span find(const void* pointer) {
  auto after = state.allocations.upper_bound((const char*)pointer);
  if (after == state.allocations.begin()) return {};
  const auto& [start, memory] = *--after;
  const int64_t offset = (const char*)pointer - start;
  return offset <= memory.size ? Span{memory.begin + offset, memory.size - offset} : Span{};
}

bool is_on_device(const void* pointer) { return size_t((const char*)pointer - state.first) < ADDRESSES; }

int describe(Launch& launch, const KernelNode& node) {
  const Kernel* kernel = state.kernels[node.handle];
  const Dim3 grid = node.grid, block = node.block;
  if (!kernel) return fail("the model was not compiled under the emulator");
  if (!grid.x || grid.x >> 31 || !block.x || block.x > 1024 || int(block.x) > kernel->most_threads) return fail("invalid launch");
  if (grid.y * grid.z * block.y * block.z != 1 || node.shared) return fail("only plain launches in one dimension are emulated");
  launch = {kernel, grid, block, std::vector<uint64_t>(kernel->count), routine_bounds};
  for (int i = 0; i < kernel->count; ++i) memcpy(&launch.arguments[i], node.arguments[i], kernel->sizes[i]);
  return SUCCESS;
}

int run(const Launch& launch) {
  running_bounds = &launch.bounds;
  std::vector<void*> arguments;
  for (const uint64_t& argument : launch.arguments) arguments.push_back((void*)&argument);
  gridDim = launch.grid, blockDim = launch.block;
  if (emulator_device.most_blocks && gridDim.x > emulator_device.most_blocks) gridDim.x = emulator_device.most_blocks;
  return run_kernel(*launch.kernel, arguments.data()) ? SUCCESS : fail(std::string("in ") + launch.kernel->name + ", " + failure);
}

}  // namespace

#define NOT_WHILE_CAPTURING \
  Lock lock(state.mutex);   \
  if (state.captures) return fail(std::string(__func__) + " is not allowed during a capture")
#define SUCCEEDS(name) int name() { return SUCCESS; }
#define ABSENT(name) int name() { return fail(#name " is not emulated"); }

extern "C" {

Span emulator_memory(const void* pointer, size_t alignment) {
  Span memory = find(pointer);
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

int cuInit(unsigned) { return emulator_device.count ? SUCCESS : NO_DEVICE; }
int cuDeviceGetCount(int* count) { return *count = emulator_device.count, SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cudaGetDeviceCount(int* count) { return (*count = emulator_device.count) ? SUCCESS : NO_DEVICE; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice(int device) { return device ? fail("there is one device") : SUCCESS; }
int cudaDeviceGetAttribute(int* value, int attribute, int) {
  enum { MAJOR = 75, MINOR = 76 };
  *value = attribute == MAJOR ? 9 : 0;
  return attribute == MAJOR || attribute == MINOR ? SUCCESS : fail("that attribute is not emulated");
}
const char* cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : failure; }
const char* cudaGetErrorName(int) { return "cudaErrorEmulated"; }
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)

// Memory.

int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = LARGEST, SUCCESS; }

int cudaMalloc(void** pointer, size_t size) {
  NOT_WHILE_CAPTURING;
  if (size > LARGEST) return OUT_OF_MEMORY;
  *pointer = size ? state.next : nullptr;
  if (!size) return SUCCESS;
  // Every float starts as NaN.
  state.allocations[state.next] = {(char*)memset(malloc(size), 0xff, size), int64_t(size)};
  state.next += size / 256 * 256 + 512;
  return SUCCESS;
}

int cudaFree(void* pointer) {
  NOT_WHILE_CAPTURING;
  const auto found = state.allocations.find((char*)pointer);
  if (found == state.allocations.end()) return pointer ? fail("cudaFree of what is not allocated") : SUCCESS;
  free(found->second.begin);
  state.allocations.erase(found);
  return SUCCESS;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream*) {
  NOT_WHILE_CAPTURING;
  const int64_t bytes = size;
  const Span target = kind == TO_HOST ? Span{(char*)to, bytes} : find(to);
  const Span source = kind == TO_DEVICE ? Span{(char*)from, bytes} : find(from);
  if (target.size < bytes || source.size < bytes) return fail("a copy goes beyond live device memory");
  emulator_device.uploads += kind == TO_DEVICE, emulator_device.downloads += kind == TO_HOST;
  memmove(target.begin, source.begin, size);
  return SUCCESS;
}

int cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  if (kind != ANY_DIRECTION) return fail("only cudaMemcpyDefault is emulated");
  if (!is_on_device(to) && !is_on_device(from)) return memmove(to, from, size), SUCCESS;
  return cudaMemcpyAsync(to, from, size, !is_on_device(to) ? TO_HOST : is_on_device(from) ? WITHIN_DEVICE : TO_DEVICE, nullptr);
}

SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxSetCurrent)
int cuMemAlloc_v2(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return cudaMemcpyAsync(to, from, size, TO_DEVICE, nullptr); }

// Launches, streams and graphs.

int cudaLaunchKernel(const void* handle, Dim3 grid, Dim3 block, void** arguments, size_t shared, Stream* stream) {
  Lock lock(state.mutex);
  Launch launch;
  if (describe(launch, {handle, grid, block, unsigned(shared), arguments})) return FAILED;
  if (stream && stream->capture) return stream->capture->push_back(launch), SUCCESS;
  if (state.captures) return fail("a launch went to another stream than the one being captured");
  ++emulator_device.launches;
  return run(launch);
}

int cudaStreamCreate(Stream** stream) { return *stream = new Stream, SUCCESS; }
int cudaStreamDestroy(Stream* stream) { return delete stream, SUCCESS; }
int cudaStreamSynchronize(Stream*) {
  NOT_WHILE_CAPTURING;
  return SUCCESS;
}

int cudaStreamBeginCapture(Stream* stream, int) {
  NOT_WHILE_CAPTURING;
  if (!stream) return fail("the default stream cannot be captured");
  return stream->capture = new Graph, ++state.captures, SUCCESS;
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  Lock lock(state.mutex);
  return *graph = stream->capture, stream->capture = nullptr, --state.captures, SUCCESS;
}

int cudaGraphCreate(Graph** graph, unsigned) { return *graph = new Graph, SUCCESS; }

// A node is its place in the graph, from 1.
int cudaGraphAddKernelNode(size_t* node, Graph* graph, const size_t* after, size_t count, const KernelNode* described) {
  Lock lock(state.mutex);
  if (count != !graph->empty() || (count && *after != graph->size())) return fail("a node does not follow the last one");
  Launch launch;
  if (describe(launch, *described)) return FAILED;
  return graph->push_back(launch), *node = graph->size(), SUCCESS;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph) { return *executable = new Graph(*graph), SUCCESS; }
int cudaGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cudaGraphLaunch(Graph* graph, Stream*) {
  NOT_WHILE_CAPTURING;
  ++emulator_device.replays;
  for (const Launch& launch : *graph) {
    if (run(launch)) return FAILED;
  }
  return SUCCESS;
}

// Linked to, but never called.
ABSENT(__cudaGetKernel) ABSENT(__cudaLaunchKernel) ABSENT(__cudaPopCallConfiguration)
ABSENT(cudaEventCreate) ABSENT(cudaEventDestroy) ABSENT(cudaEventElapsedTime) ABSENT(cudaEventRecord)
ABSENT(cudaEventSynchronize) ABSENT(cudaFreeHost) ABSENT(cudaGetDeviceProperties) ABSENT(cudaMallocHost)
ABSENT(cudaMemcpyPeerAsync) ABSENT(cudaStreamCreateWithFlags) ABSENT(cudaStreamWaitEvent)
}
