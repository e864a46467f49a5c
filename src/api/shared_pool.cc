#include "api/shared_pool.h"

#include <atomic>
#include <memory>

#include "bitwright/threads.h"

namespace bitwright {
namespace {

// One pool for each number of threads that was ever chosen. None is destroyed, as a caller may be using it,
// even during exit. There is no lock, since a fork could leave one held for ever.
struct KeptPool {
  explicit KeptPool(int threads) : pool(threads) {}

  ThreadPool pool;
  KeptPool* older = nullptr;
};

std::atomic<KeptPool*> newest_pool = nullptr;
std::atomic<ThreadPool*> chosen_pool = nullptr;

ThreadPool& kept_pool(int threads) {
  auto fresh = std::make_unique<KeptPool>(threads);  // cheap: workers start at the first job
  fresh->older = newest_pool;
  do {
    for (KeptPool* kept = fresh->older; kept != nullptr; kept = kept->older) {
      if (kept->pool.threads() == fresh->pool.threads()) return kept->pool;
    }
  } while (!newest_pool.compare_exchange_weak(fresh->older, fresh.get()));
  return fresh.release()->pool;
}

}  // namespace

ThreadPool& shared_pool() {
  if (ThreadPool* none = nullptr; chosen_pool == nullptr) {
    chosen_pool.compare_exchange_strong(none, &kept_pool(0));
  }
  return *chosen_pool;
}

void set_threads(int threads) { chosen_pool = &kept_pool(threads); }

int get_threads() { return shared_pool().threads(); }

}  // namespace bitwright
