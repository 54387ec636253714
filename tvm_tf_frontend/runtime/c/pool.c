/* The threads that all callers share.
 *
 * A caller offers its job to idle workers and starts on it at once. When it has finished, it takes back the offers
 * that nobody has taken up. So it never waits for a worker that is asleep, busy with another caller, or without a core.
 */
#include "runtime.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>

enum { MOST_WORKERS = 1023 };
/* In nanoseconds: how long a thread spins before it sleeps or yields, and a wait that shows a worker lost its core. */
enum { SPIN = 300000, STALL = 500000, LONGEST_ALONE = 2000000000 };
/* A mailbox holds one of these, or the address of a job that is on offer, or that plus TAKEN. */
enum { IDLE, TAKEN, QUIT };

typedef struct {
  void (*work)(void* data, int lane);
  void* data;
  atomic_int lanes_taken;
} Job;

typedef struct {
  _Alignas(ALIGNMENT) atomic_uintptr_t mailbox;
  atomic_bool is_asleep;
  sem_t bell;
  pthread_t thread;
} Worker;

static Worker* workers[MOST_WORKERS];
static atomic_int worker_count;
static int users;
/* Callers work alone until then, and after the next stall for this long. */
static _Atomic int64_t alone_until, alone_for;

static void pause_briefly(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}

static uintptr_t wait_for_mail(Worker* worker) {
  for (int64_t end = now() + SPIN;;) {
    for (int spin = 0; spin < 64; spin++, pause_briefly()) {
      uintptr_t mail = worker->mailbox;
      if (mail != IDLE) return mail;
    }
    if (now() < end) continue;
    worker->is_asleep = true;
    if (worker->mailbox == IDLE) sem_wait(&worker->bell);
    worker->is_asleep = false;
    end = now() + SPIN;
  }
}

static void* serve(void* itself) {
  Worker* worker = itself;
  for (uintptr_t mail; (mail = wait_for_mail(worker)) != QUIT;) {
    if (!atomic_compare_exchange_strong(&worker->mailbox, &mail, mail + TAKEN)) continue;
    Job* job = (Job*)mail;
    job->work(job->data, ++job->lanes_taken);
    worker->mailbox = IDLE;
  }
  return NULL;
}

static bool post(Worker* worker, uintptr_t mail) {
  uintptr_t idle = IDLE;
  if (!atomic_compare_exchange_strong(&worker->mailbox, &idle, mail)) return false;
  if (worker->is_asleep && atomic_exchange(&worker->is_asleep, false)) sem_post(&worker->bell);
  return true;
}

/* With fewer workers than were asked for, the callers do more of the work. Signals are left to the program's threads. */
static void hire(int count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  lock();
  for (Worker* worker; worker_count < count && (worker = aligned_alloc(ALIGNMENT, sizeof(Worker)));) {
    *worker = (Worker){0};
    sem_init(&worker->bell, 0, 0);
    if (pthread_create(&worker->thread, NULL, serve, worker)) {
      free(worker);
      break;
    }
    pthread_setname_np(worker->thread, "ttf-worker");
    workers[worker_count] = worker;
    worker_count++;
  }
  unlock();
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int64_t time_on_core(const Worker* worker) {
  clockid_t clock;
  struct timespec time;
  if (pthread_getcpuclockid(worker->thread, &clock) || clock_gettime(clock, &time)) return 0;
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Gives how long the caller has waited while the worker had no core. */
static int64_t take_back(Worker* worker, const Job* job) {
  uintptr_t offered = (uintptr_t)job, taken = offered + TAKEN;
  if (atomic_compare_exchange_strong(&worker->mailbox, &offered, IDLE)) return 0;
  for (int spin = 0; spin < 4096 && worker->mailbox == taken; spin++) pause_briefly();
  if (worker->mailbox != taken) return 0;
  int64_t off_core = now() - time_on_core(worker);
  while (worker->mailbox == taken) sched_yield();
  return now() - time_on_core(worker) - off_core;
}

/* A worker that loses its core in mid-task stalls its caller for a whole time slice. Then working alone is quicker. */
static void note_stall(int64_t worked, int64_t stalled) {
  if (stalled < STALL || stalled < worked) return;
  int64_t end = now();
  bool is_lasting = end < alone_until + 4 * alone_for;
  int64_t span = is_lasting ? 2 * alone_for : stalled;
  alone_for = span < LONGEST_ALONE ? span : LONGEST_ALONE;
  alone_until = end + (is_lasting ? alone_for : 0);
}

static void share(const ttf_pool* pool, int threads, void (*work)(void* data, int lane), void* data) {
  (void)pool;
  int64_t start = now();
  int wanted = start < alone_until ? 0 : threads - 1 < MOST_WORKERS ? threads - 1 : MOST_WORKERS, count = 0;
  if (worker_count < wanted) hire(wanted);
  Job job = {work, data, 0};
  Worker* helpers[wanted + 1];
  for (int k = 0, hired = worker_count; k < hired && count < wanted; k++) {
    if (post(workers[k], (uintptr_t)&job)) helpers[count++] = workers[k];
  }
  work(data, 0);
  int64_t worked = now() - start, stalled = 0;
  while (count--) stalled += take_back(helpers[count], &job);
  note_stall(worked, stalled);
}

const ttf_pool* pool_open(void) {
  static const ttf_pool pool = {share};
  lock();
  users++;
  unlock();
  return &pool;
}

/* The last model ends the workers, so that the library can be unloaded. */
void pool_close(void) {
  lock();
  for (users--; !users && worker_count;) {
    Worker* worker = workers[--worker_count];
    post(worker, QUIT);
    pthread_join(worker->thread, NULL);
    free(worker);
  }
  unlock();
}

void pool_forget_workers(void) { worker_count = 0; }

int usable_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed), quota, period;
  FILE* limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && quota / period < cores) cores = quota / period;
  if (limit) fclose(limit);
  return cores > 0 ? cores : 1;
}
