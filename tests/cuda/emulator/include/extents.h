#pragma once
#include <stdint.h>

// The size of a grid or a block, small enough to be one argument of a kernel.
struct Extents { uint32_t x; uint16_t y, z; };
