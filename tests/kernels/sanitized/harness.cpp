// Runs jobs from standard input. Each table and tensor gets an allocation that ends where it does.
//
// A job is a count of buffers, the last of which is the Job. A buffer is its size, its place in a
// cache line, its bytes, and a count of links. A link puts an earlier buffer's address into a word.
// The answer is every buffer's bytes.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#include "job.h"

using namespace compressed_optim;

const uint64_t compressed_optim::prefetch_bytes = 2048;

struct Buffer {
  char* allocation;
  char* start;
  size_t size;
};

static size_t number() {
  size_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

static Buffer receive(const Buffer* earlier) {
  const size_t size = number(), shift = number();
  void* memory;
  if (posix_memalign(&memory, 64, shift + size)) abort();
  ASAN_POISON_MEMORY_REGION(memory, shift);
  char* const start = static_cast<char*>(memory) + shift;
  if (fread(start, 1, size, stdin) != size) abort();
  for (size_t links = number(); links; --links) {
    const size_t word = number();
    reinterpret_cast<char**>(start)[word] = earlier[number()].start;
  }
  return {static_cast<char*>(memory), start, size};
}

int main() {
  for (;;) {
    const size_t count = number();
    Buffer* const buffers = new Buffer[count];
    for (size_t i = 0; i < count; ++i) buffers[i] = receive(buffers);
    RUN(*reinterpret_cast<const Job*>(buffers[count - 1].start));
    for (size_t i = 0; i < count; ++i) {
      fwrite(buffers[i].start, 1, buffers[i].size, stdout);
      free(buffers[i].allocation);
    }
    fflush(stdout);
    delete[] buffers;
  }
}
