// The part of CUDA's driver through which plain TVM loads and launches its own kernels.
//
// It hands them to the mock runtime, as a model's library does. That runs launches in one dimension, so a
// kernel is told its real grid and block in two further arguments: see include/stock.h.
#include <dlfcn.h>

#include <string>
#include <vector>

#include <emulator.h>
#include <extents.h>

namespace {

enum { SUCCESS, INVALID_VALUE, NO_BINARY = 209, NOT_FOUND = 500, NOT_LAUNCHED = 701 };

struct Fatbin { int magic, version; const void* image; };
struct LaunchConfig { Dim3 grid, block; unsigned shared; void* stream; };
struct Function { const Kernel* kernel; };

bool is_within(Dim3 size, Dim3 most) {
  return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

}  // namespace

#define ABSENT(name) int name() { return INVALID_VALUE; }

extern "C" {

void* __cudaRegisterFatBinary(const Fatbin*);
void __cudaRegisterFunction(void* module, const void* handle, const char*, const char* name);
int cudaLaunchKernel(const void* handle, Dim3 grid, Dim3 block, void** arguments, size_t shared, void* stream);
const char* cudaGetErrorString(int);

int cuModuleLoadData(void** module, const void* image) {
  const Fatbin fatbin = {0, 0, image};
  return (*module = __cudaRegisterFatBinary(&fatbin)) ? SUCCESS : NO_BINARY;
}

int cuModuleUnload(void*) { return SUCCESS; }

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  const auto* kernel = (const Kernel*)dlsym(module, (std::string("emulated_") + name).c_str());
  if (!kernel) return NOT_FOUND;
  __cudaRegisterFunction(module, *function = new Function{kernel}, name, name);
  return SUCCESS;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** given, void**) {
  const Dim3 grid = config->grid, block = config->block;
  const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z, threads = block.x * block.y * block.z;
  if (!is_within(grid, {0x7fffffff, 65535, 65535}) || !is_within(block, {1024, 1024, 64})) return NOT_LAUNCHED;
  if (blocks >> 31 || config->shared) return NOT_LAUNCHED;
  Extents real[] = {{grid.x, uint16_t(grid.y), uint16_t(grid.z)}, {block.x, uint16_t(block.y), uint16_t(block.z)}};
  std::vector<void*> arguments = {&real[0], &real[1]};
  arguments.insert(arguments.end(), given, given + function->kernel->count - 2);
  const unsigned whole_warps = (threads + 31) / 32 * 32;
  return cudaLaunchKernel(function, {unsigned(blocks), 1, 1}, {whole_warps, 1, 1}, arguments.data(), 0, config->stream);
}

// TVM reports an error by its name alone, so that says what went wrong.
int cuGetErrorName(int error, const char** name) {
  *name = error == NO_BINARY      ? "the module was not compiled under the emulator"
          : error == NOT_FOUND    ? "the module has no such kernel"
          : error == NOT_LAUNCHED ? "the launch is empty, oversized, or asks for dynamic shared memory"
                                  : cudaGetErrorString(error);
  return SUCCESS;
}

int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

ABSENT(cuDeviceGetName) ABSENT(cuFuncSetAttribute) ABSENT(cuTensorMapEncodeTiled)
}
