// A small pool for jobs of a few microseconds and up.
//
// A job's tasks are dealt to the threads in contiguous shares, so that consecutive layers find their rows in
// the same core's cache. A thread that finishes early takes tasks from the far end of the others' shares, so
// a worker that the system has descheduled delays nothing it has not begun. Tasks must therefore never wait
// for each other. Idle workers spin, yielding their cores to whoever else wants them, and then sleep.
#pragma once

#include <memory>

#include "base/function_ref.h"
#include "base/shape.h"

namespace bitwright {

class ThreadPool {
 public:
  /// `threads` counts the caller; 0 means `available_cores()`. Workers start at the first job, and again in
  /// the child of a fork. Threads beyond the number of `cpus` would only take turns, and are not started;
  /// 0 means those that the caller may run on.
  explicit ThreadPool(int threads, int cpus = 0);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  /// Calls `body(task, thread)` for each task in [0, tasks) and waits. Calls that overlap in time get
  /// different `thread` numbers, below `threads()`. The first exception is rethrown. While the pool serves
  /// one job, another job runs on its own caller alone, as thread 0. Every task runs in the caller's
  /// floating-point mode.
  void run(Index tasks, FunctionRef<void(Index task, int thread)> body);

  /// Cuts [0, count) into ranges of at least `grain` and calls `body(begin, end)` for each.
  void run_ranges(Index count, Index grain, FunctionRef<void(Index begin, Index end)> body);

 private:
  class Crew;
  struct Gate;

  Crew& crew();

  int threads_;
  int cpus_;
  std::unique_ptr<Gate> gate_;
};

}  // namespace bitwright
