// How a kernel sees a tensor: flat memory, which overlaps no tensor that the kernel writes.
#pragma once

template <class T> using In = const T* __restrict__;
template <class T> using Out = T* __restrict__;
