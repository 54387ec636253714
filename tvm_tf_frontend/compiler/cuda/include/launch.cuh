// The host's side: from packed arguments to launches. Nothing here reads a tensor's data.
#pragma once
#include <stdio.h>
#include <tvm/ffi/c_api.h>

#ifdef TTF_FOR_VM
#include <tvm/ffi/extra/c_env_api.h>

static int ttf_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments, const unsigned*, int) {
  int device = 0;
  cudaGetDevice(&device);
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0, stream);
}

static int ttf_end_routine(const char* name, int error) {
  if (error == cudaSuccess) return 0;
  cudaGetLastError();  // or a later, innocent call would report it again
  const bool too_old = error == cudaErrorNoKernelImageForDevice;
  char message[400];
  snprintf(message, sizeof message, "CUDA could not launch %s: %s.", name,
           too_old ? "this GPU is older than the one that the model is compiled for, so compile it again here"
                   : cudaGetErrorString(cudaError_t(error)));
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}
#else
// In runtime/c/cuda.c, which launches later. So it copies the arguments, and keeps `sizes` and `name`.
extern "C" int ttf_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments, const unsigned* sizes,
                          int count);
extern "C" int ttf_time_launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments, double* seconds);
extern "C" int ttf_end_routine(const char* name, int error);
#endif

namespace ttf {

// Enough to fill any GPU many times over, and within the limits of all.
constexpr int64_t MOST_BLOCKS = 65535;

template <class T> struct Exactly { using Type = T; };

class Call {
 public:
  explicit Call(const TVMFFIAny* arguments) : arguments_(arguments) {}

  template <class T> T* tensor(int position) {
    const DLTensor* tensor = described(position);
    if (tensor->device.device_type != kDLCUDA) error_ = cudaErrorInvalidDevicePointer;
    return reinterpret_cast<T*>(static_cast<char*>(tensor->data) + tensor->byte_offset);
  }

  int64_t dim(int position, int axis) const { return described(position)->shape[axis]; }

  template <class T> T number(int position) const {
    const TVMFFIAny& argument = arguments_[position];
    return argument.type_index == kTVMFFIFloat ? T(argument.v_float64) : T(argument.v_int64);
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads,
              typename Exactly<Parameters>::Type... values) {
    if (blocks <= 0 || error_ != cudaSuccess) return;
    static constexpr unsigned SIZES[] = {sizeof(Parameters)...};
    void* addresses[] = {&values...};
    const auto entry = reinterpret_cast<const void*>(kernel);
    error_ = cudaError_t(ttf_launch(entry, least(blocks, MOST_BLOCKS), threads, addresses, SIZES, sizeof...(values)));
  }

  // A launch's mean time in seconds, or 0 if it is not timed. It runs several times, after all earlier work.
  template <class... Parameters>
  double time(void (*kernel)(Parameters...), int64_t blocks, int threads,
              typename Exactly<Parameters>::Type... values) {
    double seconds = 0;
#ifndef TTF_FOR_VM
    if (blocks <= 0 || error_ != cudaSuccess) return 0;
    void* addresses[] = {&values...};
    const auto entry = reinterpret_cast<const void*>(kernel);
    error_ = cudaError_t(ttf_time_launch(entry, least(blocks, MOST_BLOCKS), threads, addresses, &seconds));
#endif
    return seconds;
  }

  // What the function returns to its caller.
  int finish(const char* name) const { return ttf_end_routine(name, error_); }

 private:
  const DLTensor* described(int position) const {
    const TVMFFIAny& argument = arguments_[position];
    if (argument.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(argument.v_ptr);
    return TVMFFITensorGetDLTensorPtr(argument.v_obj);
  }

  const TVMFFIAny* arguments_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace ttf
