// Stands in for the compiler's header of this name: pointers that check each access against their allocation.
#pragma once

template <class T> struct Checked {
  T* data;
  uint64_t count, device_address;

  T& operator[](int64_t index) const {
    if (uint64_t(index) >= count) emulator_fail("element %ld of %lu is out of bounds", index, count);
    return data[index];
  }
};

template <class T> struct emulated::Parameter<Checked<T>> {
  static Checked<T> from(void* argument) {
    const Span memory = emulator_memory(*static_cast<void**>(argument), sizeof(T));
    return {reinterpret_cast<T*>(memory.begin), memory.size / sizeof(T), *static_cast<uint64_t*>(argument)};
  }
  static constexpr size_t SIZE = sizeof(void*);
};

template <class T> using In = Checked<const T>;
template <class T> using Out = Checked<T>;
