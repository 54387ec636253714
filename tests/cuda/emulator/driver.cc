// The part of CUDA's driver through which plain TVM loads and launches its own kernels.
#define ABSENT(name) int name() { return 1; }

extern "C" {
ABSENT(cuDeviceGetName) ABSENT(cuFuncSetAttribute) ABSENT(cuGetErrorName) ABSENT(cuGetErrorString)
ABSENT(cuLaunchKernelEx) ABSENT(cuModuleGetFunction) ABSENT(cuModuleLoadData) ABSENT(cuModuleUnload)
ABSENT(cuTensorMapEncodeTiled)
}
