// Arithmetic whose result C++ leaves undefined, or defines otherwise than the CPU backend does.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <tensors.cuh>

#define DEVICE __device__ __forceinline__
#define ANYWHERE __host__ __device__ __forceinline__

namespace ttf {

// The type in which T's arithmetic wraps around. Floats stay as they are.
template <class T> struct WrappingOf { using Type = uint32_t; };
template <> struct WrappingOf<int64_t> { using Type = uint64_t; };
template <> struct WrappingOf<uint64_t> { using Type = uint64_t; };
template <> struct WrappingOf<float> { using Type = float; };
template <> struct WrappingOf<double> { using Type = double; };
template <class T> using Wrapping = typename WrappingOf<T>::Type;

template <class T> ANYWHERE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> ANYWHERE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> ANYWHERE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> ANYWHERE T shl(T a, T b) { return T(Wrapping<T>(a) << (b & (8 * sizeof(Wrapping<T>) - 1))); }
template <class T> ANYWHERE T shr(T a, T b) { return T(a >> (b & (8 * sizeof(Wrapping<T>) - 1))); }

// Any value will do for a zero divisor: a check has raised an error, or the result is not selected.
template <class T> ANYWHERE bool is_minus_one(T x) { return T(-1) < T(0) && x == T(-1); }
template <class T> ANYWHERE T quotient(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? sub(T(0), a) : a / b; }
template <class T> ANYWHERE T rest(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> ANYWHERE bool rounds_up(T a, T b) { return rest(a, b) != 0 && (a > 0) != (b > 0); }
template <class T> ANYWHERE T floordiv(T a, T b) { return quotient(a, b) - rounds_up(a, b); }
template <class T> ANYWHERE T floormod(T a, T b) { return rest(a, b) + (rounds_up(a, b) ? b : 0); }
ANYWHERE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// These give their second operand if either is NaN.
template <class T> ANYWHERE T least(T a, T b) { return a < b ? a : b; }
template <class T> ANYWHERE T greatest(T a, T b) { return a > b ? a : b; }
template <class T> ANYWHERE bool is_nan(T x) { return x != x; }

// The only place where a product and a sum are rounded once: the source is compiled with -fmad=false.
template <class T> DEVICE T multiply_add(T a, T b, T c) { return add(mul(a, b), c); }
template <> DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
template <> DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Out of range a GPU saturates, and gives 0 for NaN. TensorFlow on x86 gives the lowest integer.
template <class T, class Float> DEVICE T truncate(Float x) {
  constexpr uint64_t sign = uint64_t(1) << (8 * sizeof(T) - 1);
  return x >= -Float(sign) && x < Float(sign) ? T(x) : T(sign);
}
template <class Float> DEVICE uint64_t truncate_unsigned(Float x) {
  constexpr uint64_t sign = uint64_t(1) << 63;
  return x >= Float(sign) ? truncate<int64_t>(x - Float(sign)) ^ sign : truncate<int64_t>(x);
}

template <class To, class From> DEVICE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

template <class T> DEVICE T popcount(T x) { return __popcll(uint64_t(x) << (64 - 8 * sizeof(T))); }

// The steps of reductions. Max and Min keep NaN.
struct Sum { template <class T> DEVICE T operator()(T a, T b) const { return add(a, b); } };
struct Prod { template <class T> DEVICE T operator()(T a, T b) const { return mul(a, b); } };
struct Max { template <class T> DEVICE T operator()(T a, T b) const { return is_nan(a) ? a : greatest(a, b); } };
struct Min { template <class T> DEVICE T operator()(T a, T b) const { return is_nan(a) ? a : least(a, b); } };
using All = Min;
using Any = Max;

// Every kernel strides over its work, so it is right for a grid of any size.
DEVICE int64_t first_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE int64_t grid_threads() { return int64_t(gridDim.x) * blockDim.x; }

}  // namespace ttf
