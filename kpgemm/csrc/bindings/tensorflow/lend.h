// What TensorFlow and XLA lend to a call: scratch, and a pool that can only schedule closures.
#ifndef KPGEMM_BINDINGS_TENSORFLOW_LEND_H
#define KPGEMM_BINDINGS_TENSORFLOW_LEND_H

#include <sched.h>
#include <semaphore.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/scratch.h"
#include "ops/op.h"

namespace kpgemm {

// The caller and its helpers claim tasks one at a time, so the caller waits only for tasks that are
// running: a busy pool cannot stall it. A helper that starts late finds nothing left to claim.
class SharedTasks {
 public:
  SharedTasks(size_t count, kp_task task, void *arg)
      : count_(count), task_(task), arg_(arg), unfinished_(count) {
    sem_init(&finished_, 0, 0);
  }
  ~SharedTasks() { sem_destroy(&finished_); }

  void Work() {
    for (size_t index = next_++; index < count_; index = next_++) {
      task_(arg_, index);
      if (--unfinished_ == 0) sem_post(&finished_);
    }
  }

  void Wait() {
    // The last task usually ends sooner than a sleeping thread can be woken.
    for (int turn = 0; turn < kYieldsBeforeSleep && unfinished_ != 0; turn++) sched_yield();
    while (unfinished_ != 0) sem_wait(&finished_);
  }

 private:
  static constexpr int kYieldsBeforeSleep = 200;

  const size_t count_;
  const kp_task task_;
  void *const arg_;
  std::atomic<size_t> next_{0}, unfinished_;
  // std::condition_variable can need a newer libstdc++ than the one that the host has loaded.
  sem_t finished_{};
};

template <typename Pool>
class LentPool {
 public:
  // `threads` counts the calling thread. `pool` may be null if there is no other.
  LentPool(Pool *pool, int64_t threads)
      : pool_(pool), executor_{Run, this, static_cast<size_t>(std::max<int64_t>(threads, 1))} {}
  LentPool(const LentPool &) = delete;

  // Runs a planned call whose outputs have their memory. `run` is kp_op_run.
  bool RunOp(decltype(&kp_op_run) run, const kp_op *op, kp_call call, kp_error *error) const {
    kp_scratch scratch;
    call.scratch = kp_take_scratch(&scratch, call.scratch_bytes);
    call.executor = executor_.threads > 1 ? &executor_ : nullptr;
    const bool ran = run(op, &call, error);
    kp_free_scratch(&scratch);
    return ran;
  }

 private:
  static void Run(void *host, size_t count, kp_task task, void *arg) {
    const auto &self = *static_cast<LentPool *>(host);
    auto tasks = std::make_shared<SharedTasks>(count, task, arg);
    for (size_t busy = 1; busy < std::min(count, self.executor_.threads); busy++) {
      self.pool_->Schedule([tasks] { tasks->Work(); });
    }
    tasks->Work();
    tasks->Wait();
  }

  Pool *pool_;
  kp_executor executor_;
};

}  // namespace kpgemm

#endif
