// A program that maps an arena's file at the arena's address, and runs its job in place.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "job.h"

using namespace compressed_optim;

const uint64_t compressed_optim::prefetch_bytes = 2048;

int main(int, char** arguments) {
  void* const arena = reinterpret_cast<void*>(ARENA);
  const int file = open(arguments[1], O_RDWR);
  const off_t bytes = lseek(file, 0, SEEK_END);
  if (mmap(arena, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != arena) {
    perror("cannot map the arena at its address");
    return 1;
  }
  RUN(*static_cast<const Job*>(arena));
}
