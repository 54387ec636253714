/* What the whole library shares: one lock, the clock, errors, and surviving a fork. */
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned forks = 1;
static _Thread_local char error[LONGEST_MESSAGE];

void lock(void) { pthread_mutex_lock(&mutex); }
void unlock(void) { pthread_mutex_unlock(&mutex); }
void announce_change(void) { pthread_cond_broadcast(&changed); }
unsigned fork_count(void) { return forks; }

static int64_t read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }

void wait_for_change(int64_t nanoseconds) {
  int64_t end = read_clock(CLOCK_REALTIME) + nanoseconds;
  pthread_cond_timedwait(&changed, &mutex, &(struct timespec){end / 1000000000, end % 1000000000});
}

static void after_fork_in_child(void) {
  forks++;
  changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
  pool_forget_workers();
  unlock();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, after_fork_in_child); }

int fail(Call* call, ttf_status status, const char* format, ...) {
  int earlier = TTF_OK;
  if (call && !atomic_compare_exchange_strong(&call->status, &earlier, status)) return earlier;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(call ? call->message : error, LONGEST_MESSAGE, format, arguments);
  va_end(arguments);
  return status;
}

int out_of_memory(Call* call) {
  return fail(call, TTF_OUT_OF_MEMORY, "There is not enough memory to run the model on these inputs.");
}

const char* last_error(void) { return error; }

int ttf_raise(Call* call, const char* message) { return fail(call, TTF_RUN_ERROR, "%s", message); }

/* How a kernel that TVM has lowered reports a failed assertion. */
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  char message[LONGEST_MESSAGE] = "";
  for (int k = 0; k < count; k++) {
    if (parts[k]) strncat(message, parts[k], sizeof message - strlen(message) - 1);
  }
  fail(this_lane->call, TTF_RUN_ERROR, "The model failed on these inputs: %s: %s", kind, message);
}
