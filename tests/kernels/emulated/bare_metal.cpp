// What boot.S calls, and the two functions of the C library that the kernels need.
#include <stddef.h>

#include "job.h"

using namespace compressed_optim;

const uint64_t compressed_optim::prefetch_bytes = 2048;

extern "C" void run_job() { RUN(*reinterpret_cast<const Job*>(ARENA)); }

// In assembly, because the compiler would turn a loop back into a call.
extern "C" void* memcpy(void* to, const void* from, size_t count) {
  void* next = to;
  asm volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(count) : : "memory");
  return to;
}

extern "C" void* memset(void* to, int value, size_t count) {
  void* next = to;
  asm volatile("rep stosb" : "+D"(next), "+c"(count) : "a"(value) : "memory");
  return to;
}
