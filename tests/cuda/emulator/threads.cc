// Runs a grid on the calling thread, one block at a time.
//
// A kernel's threads are fibers only if its first one waits for others. Every other launch runs its blocks and
// threads backwards, so that a kernel which depends on their order is likely to give a wrong answer.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <emulator.h>

Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char failure[512];

namespace {

constexpr size_t STACK = 1 << 20;
enum State { READY, AT_WARP, AT_BLOCK, DONE };
struct Fiber { jmp_buf place; State state; int site; bool exists; };

Fiber fibers[1024];
jmp_buf scheduler, abort_launch;
void (*body)(void*);
void* closure;
bool in_fiber, backwards;

void leave(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

void live() {
  for (;;) {
    body(closure);
    leave(DONE);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx = {thread, 0, 0};
  in_fiber = true;
  if (_setjmp(scheduler)) {
    in_fiber = false;
    return;
  }
  if (fiber.exists) _longjmp(fiber.place, 1);
  static char* stacks = (char*)mmap(0, 1024 * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all the stacks would compete for one set of the cache.
  context.uc_stack = {stacks + thread * STACK, 0, STACK - thread % 128 * 1088};
  makecontext(&context, live, 0);
  fiber.exists = true;
  setcontext(&context);
}

unsigned nth(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

// The state that some threads all have.
State agreed(unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; ++i) {
    if (fibers[i].state != fibers[first].state || (fibers[i].state != DONE && fibers[i].site != fibers[first].site)) {
      emulator_fail("threads %u and %u do not meet at the same barrier", first, i);
    }
  }
  return fibers[first].state;
}

void release(unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; ++i) fibers[i].state = READY;
}

// Each warp runs as far ahead as it can.
void run_fibers() {
  if (blockDim.x % 32) emulator_fail("a block with barriers has part of a warp");
  for (;; release(0, blockDim.x)) {
    for (unsigned i = 0; i < blockDim.x / 32; ++i) {
      for (unsigned first = 32 * nth(i, blockDim.x / 32);; release(first, 32)) {
        for (unsigned lane = 0; lane < 32; ++lane) {
          if (fibers[first + nth(lane, 32)].state == READY) resume(first + nth(lane, 32));
        }
        if (agreed(first, 32) != AT_WARP) break;
      }
    }
    if (agreed(0, blockDim.x) == DONE) return;
  }
}

void run_block() {
  const unsigned first = nth(0, blockDim.x);
  resume(first);
  const State state = fibers[first].state;
  if (state != DONE) {
    release(0, blockDim.x);
    fibers[first].state = state;
    return run_fibers();
  }
  for (unsigned i = 1; i < blockDim.x; ++i) {
    threadIdx = {nth(i, blockDim.x), 0, 0};
    body(closure);
  }
}

}  // namespace

void emulator_fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure, sizeof failure, format, arguments);
  va_end(arguments);
  for (Fiber& fiber : fibers) fiber.exists = false;
  in_fiber = false;
  _longjmp(abort_launch, 1);
}

void emulator_wait(Scope scope, int site) {
  if (!in_fiber) emulator_fail("thread %u waits for one that has left", threadIdx.x);
  fibers[threadIdx.x].site = site;
  leave(scope == WARP_SCOPE ? AT_WARP : AT_BLOCK);
}

void emulator_run(void (*thread)(void*), void* given, Span shared) {
  body = thread, closure = given, backwards = !backwards;
  memset(shared.begin, 0xff, shared.size);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx = {nth(i, gridDim.x), 0, 0};
    run_block();
  }
}

bool run_kernel(const Kernel& kernel, void** arguments) {
  if (_setjmp(abort_launch)) return false;
  kernel.run(arguments);
  return true;
}
