#include "base/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/float_mode.h"
#include "support.h"

namespace bitwright {
namespace {

bool runs_each_task_once(ThreadPool& pool, Index tasks) {
  std::vector<std::atomic<int>> visits(tasks);
  std::vector<std::atomic<int>> in_use(pool.threads());
  std::atomic<bool> shared_a_number = false;
  pool.run(tasks, [&](Index task, int thread) {
    if (in_use.at(thread)++ != 0) shared_a_number = true;
    ++visits[task];
    --in_use[thread];
  });
  return !shared_a_number && std::ranges::all_of(visits, [](const auto& count) { return count == 1; });
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 3, 7}) {
    ThreadPool pool(threads, threads);
    for (int job = 0; job < 2000; ++job) ASSERT_TRUE(runs_each_task_once(pool, job % 23));
  }
}

TEST(ThreadPool, RangesCoverEverythingOnce) {
  ThreadPool pool(3, 3);
  for (const Index count : {0, 1, 5, 1000, 1001}) {
    std::vector<int> visits(count);
    pool.run_ranges(count, 7, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) ++visits[i];
    });
    EXPECT_EQ(visits, std::vector<int>(count, 1));
  }
}

TEST(ThreadPool, CarriesAnExceptionBackAndGoesOn) {
  ThreadPool pool(2, 2);
  const auto failing_job = [&] {
    pool.run(8, [](Index task, int) {
      if (task == 7) fail("task {}", task);
    });
  };
  EXPECT_TRUE(testing::fails_with(failing_job, {"task 7"}));
  EXPECT_TRUE(runs_each_task_once(pool, 8));
}

TEST(ThreadPool, ServesTwoCallersAtOnce) {
  ThreadPool pool(2, 2);
  const auto call = [&] {
    for (int job = 0; job < 2000; ++job) EXPECT_TRUE(runs_each_task_once(pool, 9));
  };
  const std::jthread other(call);
  call();
}

// Holds each of two tasks until the other has begun, so that the worker is sure to run one.
void run_on_both_threads(ThreadPool& pool, FunctionRef<void(int thread)> body) {
  std::atomic<int> begun = 0;
  pool.run(2, [&](Index, int thread) {
    for (++begun; begun < 2;) std::this_thread::yield();
    body(thread);
  });
}

TEST(ThreadPool, SleepersAreWoken) {
  ThreadPool pool(2, 2);
  const auto nap = [] { std::this_thread::sleep_for(std::chrono::milliseconds(3)); };
  int naps = 0;
  for (int job = 0; job < 5; ++job) {
    nap();  // the worker falls asleep
    run_on_both_threads(pool, [&](int thread) {
      if (thread == 0) return;
      nap();  // and so does the caller
      ++naps;
    });
  }
  EXPECT_EQ(naps, 5);
}

TEST(ThreadPool, StartsNoMoreThreadsThanCpus) {
  ThreadPool pool(64, 2);
  EXPECT_EQ(pool.threads(), 64);
  pool.run(1000, [](Index, int thread) { EXPECT_LT(thread, 2); });
}

TEST(ThreadPool, TasksRunInTheCallersFloatMode) {
  ThreadPool pool(2, 2);
  for (const Denormals denormals : {Denormals::flushed, Denormals::kept, Denormals::flushed}) {
    const FloatScope scope(denormals);
    run_on_both_threads(pool, [&](int) {
      const volatile float tiny = 0x1p-140F;
      EXPECT_EQ(tiny * 0x1p100F, denormals == Denormals::kept ? 0x1p-40F : 0);
    });
  }
}

TEST(FloatScope, RoundsToNearestAndPutsTheModeBack) {
  const volatile float small = 0x1p-30F;
  volatile float inside = 0;
  std::fesetround(FE_UPWARD);
  const auto failing_scope = [&] {
    const FloatScope scope;
    inside = 1 + small;
    fail("rounding {}", std::fegetround() == FE_TONEAREST ? "to nearest" : "otherwise");
  };
  EXPECT_TRUE(testing::fails_with(failing_scope, {"to nearest"}));
  const volatile float outside = 1 + small;
  const int rounding = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(inside, 1);
  EXPECT_EQ(outside, 1 + 0x1p-23F);
  EXPECT_EQ(rounding, FE_UPWARD);
}

TEST(ThreadPool, WorksAfterAFork) {
  ThreadPool pool(2, 2);
  ASSERT_TRUE(runs_each_task_once(pool, 8));
  const pid_t child = fork();
  if (child == 0) _exit(runs_each_task_once(pool, 8) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace bitwright
