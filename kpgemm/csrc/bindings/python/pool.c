#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "base/trace.h"

enum { MAX_WORKERS = 255 };

/* Long enough to bridge the Python between two layers, since waking a thread takes 50 µs. */
static const double SPIN_SECONDS = 300e-6;

typedef struct {
  kp_task task;
  void *arg;
  size_t count;
  atomic_size_t next;
} job;

/* One caller at a time leads the workers. It opens seats; a worker takes one before it reads the
 * job, so the leader waits only for workers that really joined. */
typedef struct {
  pthread_mutex_t leader, sleep;
  pthread_cond_t wake;
  job *current;
  atomic_size_t seats, left, sleepers;
  size_t worker_count;
  pthread_t workers[MAX_WORKERS];
  cpu_set_t cpus;
} pool_state;

static pool_state pool;
static atomic_int limit;
static atomic_size_t quota = MAX_WORKERS + 1;

/* A forked child has none of the workers, and may have inherited a held lock. */
static void reset_pool(void) {
  pool = (pool_state){.leader = PTHREAD_MUTEX_INITIALIZER,
                      .sleep = PTHREAD_MUTEX_INITIALIZER,
                      .wake = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void set_up(void) {
  reset_pool();
  pthread_atfork(NULL, NULL, reset_pool);
  const char *text = getenv("OMP_NUM_THREADS");
  long asked = text ? strtol(text, NULL, 10) : 0;
  limit = asked > 0 && asked <= MAX_WORKERS ? (int)asked : MAX_WORKERS + 1;
}

static void relax(unsigned turn) {
  if (turn % 256 == 255) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

static void drain(job *work) {
  for (size_t index = work->next++; index < work->count; index = work->next++) {
    work->task(work->arg, index);
  }
}

static bool take_seat(void) {
  size_t seats = pool.seats;
  return seats && atomic_compare_exchange_strong(&pool.seats, &seats, seats - 1);
}

static void wait_for_seat(void) {
  double deadline = kp_seconds() + SPIN_SECONDS;
  for (unsigned turn = 0; !take_seat(); turn++) {
    relax(turn);
    if (turn % 64 == 0 && kp_seconds() > deadline) {
      pthread_mutex_lock(&pool.sleep);
      pool.sleepers++;
      if (!pool.seats) pthread_cond_wait(&pool.wake, &pool.sleep);
      pool.sleepers--;
      pthread_mutex_unlock(&pool.sleep);
      deadline = kp_seconds() + SPIN_SECONDS;
    }
  }
}

static void *serve(void *unused) {
  for (;;) {
    wait_for_seat();
    drain(pool.current);
    pool.left++;
  }
  return unused;
}

static void start_workers(size_t wanted) {
  sigset_t all, before; /* signals belong to the program's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool.worker_count < wanted &&
         pthread_create(&pool.workers[pool.worker_count], NULL, serve, NULL) == 0) {
    pthread_setname_np(pool.workers[pool.worker_count++], "kpgemm");
    CPU_ZERO(&pool.cpus);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Keeps the workers on the leader's CPUs, but off the one that it is using: the scheduler likes to
 * wake a thread where its waker runs, and takes milliseconds to part them. */
static void place_workers(void) {
  cpu_set_t cpus;
  int own = sched_getcpu();
  if (own < 0 || sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
  if (CPU_COUNT(&cpus) > 1) CPU_CLR(own, &cpus);
  if (CPU_EQUAL(&cpus, &pool.cpus)) return;
  pool.cpus = cpus;
  for (size_t i = 0; i < pool.worker_count; i++) {
    pthread_setaffinity_np(pool.workers[i], sizeof cpus, &cpus);
  }
}

static void run(void *host, size_t count, kp_task task, void *arg) {
  job work = {task, arg, count, 0};
  size_t helpers = kp_min((uintptr_t)host, kp_max(count, 1)) - 1;
  /* A second caller works alone: the CPUs are busy already. */
  if (pthread_mutex_trylock(&pool.leader) != 0) {
    drain(&work);
    return;
  }
  if (pool.worker_count < helpers) start_workers(helpers);
  place_workers();
  pool.current = &work;
  pool.left = 0;
  pool.seats = helpers;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.sleep);
    for (size_t i = 0; i < helpers; i++) pthread_cond_signal(&pool.wake);
    pthread_mutex_unlock(&pool.sleep);
  }
  drain(&work);
  size_t joined = helpers - atomic_exchange(&pool.seats, 0);
  for (unsigned turn = 0; pool.left != joined; turn++) relax(turn);
  pool.current = NULL;
  pthread_mutex_unlock(&pool.leader);
}

static size_t within_usable_cpus(size_t threads) {
  cpu_set_t cpus;
  if (threads == 1 || sched_getaffinity(0, sizeof cpus, &cpus) != 0) return 1;
  return kp_min(kp_min(threads, quota), (size_t)CPU_COUNT(&cpus));
}

kp_executor kp_pool_executor(size_t threads) {
  threads = within_usable_cpus(threads ? threads : (size_t)limit);
  return (kp_executor){run, (void *)(uintptr_t)threads, threads};  // NOLINT(*-int-to-ptr)
}

int kp_pool_get_threads(void) { return (int)within_usable_cpus((size_t)limit); }

void kp_pool_set_threads(int threads) { limit = threads > 0 ? threads : 1; }

void kp_pool_set_quota(size_t cpus) { quota = kp_min(kp_max(cpus, 1), MAX_WORKERS + 1); }
