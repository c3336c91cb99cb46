// Runs a thread block's threads as fibers.
//
// A warp runs as far as it can before the next one starts, and every other block takes its warps
// and lanes in the opposite order. So wherever a barrier is missing, some thread gets ahead.
#include "machine.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

#include <map>

#include "language.h"

Index threadIdx, blockIdx;

namespace emulator {
unsigned long long bytes_moved[17];

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
enum State { kReady, kAtWarp, kAtBarrier, kDone };

struct Fiber {
  jmp_buf place;  // unlike swapcontext, jumping to it makes no system call
  State state;
  int line;
  unsigned long long value;
  alignas(16) char stack[1 << 16];
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler, failure;
unsigned long long met[kWarp];
void (*body)();
std::map<uintptr_t, uintptr_t> allowed;  // each start's end
char problem[200];

[[noreturn]] void fail(const char* what, long long detail) {
  snprintf(problem, sizeof problem, "%s %lld (block %u, thread %u)", what, detail, blockIdx.x,
           threadIdx.x);
  _longjmp(failure, 1);
}

void pause(State state, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.line = line;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

void live() {
  for (;;) pause(kDone, 0), body();
}

__attribute__((noinline)) void create(unsigned thread) {
  ucontext_t context = {};
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack;
  context.uc_stack.ss_size = sizeof fibers[thread].stack;
  makecontext(&context, live, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

// What some threads are waiting at, which must be the same for all.
State agreed(unsigned first, unsigned count, const char* otherwise) {
  for (threadIdx.x = first; threadIdx.x < first + count; ++threadIdx.x) {
    const Fiber &one = fibers[first], &other = fibers[threadIdx.x];
    if (other.state != one.state || other.line != one.line) {
      fail(otherwise, one.line ? one.line : other.line);
    }
  }
  return fibers[first].state;
}

void run_warp(unsigned first, bool backwards) {
  for (;;) {
    for (unsigned n = 0; n < kWarp; ++n) resume(first + (backwards ? kWarp - 1 - n : n));
    if (agreed(first, kWarp, "only part of a warp reached line") != kAtWarp) return;
    for (unsigned lane = 0; lane < kWarp; ++lane) met[lane] = fibers[first + lane].value;
  }
}

void run_block(unsigned threads, bool backwards) {
  do {
    for (unsigned n = 0; n < threads; n += kWarp) {
      run_warp(backwards ? threads - kWarp - n : n, backwards);
    }
  } while (agreed(0, threads, "only part of a block reached the barrier at line") != kDone);
}

}  // namespace

const unsigned long long* meet_warp(unsigned mask, unsigned long long value, int line) {
  if (mask != 0xffffffffu) fail("a mask of less than the warp is not emulated, at line", line);
  fibers[threadIdx.x].value = value;
  pause(kAtWarp, line);
  return met;
}

void meet_block(int line) { pause(kAtBarrier, line); }

void check_access(const void* address, size_t size, size_t alignment) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(address);
  if (at % alignment) fail("misaligned access of size", size);
  auto range = allowed.upper_bound(at);
  if (range == allowed.begin() || at + size > (--range)->second) {
    fail("out of bounds access of size", size);
  }
  if (size <= 16) bytes_moved[size] += size;
}

void allow(const void* start, size_t size) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(start);
  if (size && allowed[at] < at + size) allowed[at] = at + size;
}

const char* launch(void (*thread)(), unsigned blocks, unsigned threads) {
  const char* volatile result = problem;
  if (!_setjmp(failure)) {
    if (threads % kWarp || threads > kMaxThreads) fail("a block cannot have a size of", threads);
    body = thread;
    for (unsigned n = 0; n < threads; ++n) create(n);
    for (blockIdx.x = blocks; blockIdx.x--;) run_block(threads, blockIdx.x % 2);
    result = nullptr;
  }
  allowed.clear();
  return result;
}

}  // namespace emulator
