// An emulated GPU, as the stand-in for the driver sees it.
#pragma once

#include <stddef.h>

namespace emulator {

// Lets the next launch reach these bytes.
void allow(const void* start, size_t size);

// Runs `thread` for every thread of a grid. Returns what went wrong, or null.
const char* launch(void (*thread)(), unsigned blocks, unsigned threads);

// Bytes of global memory that have been read or written, by the size of the access.
extern unsigned long long bytes_moved[17];

}  // namespace emulator
