// The pool behind the public functions that work on arrays rather than on a model.
#pragma once

#include "base/thread_pool.h"

namespace bitwright {

/// The pool that `set_threads` chose. Call it once for each job and keep the reference: it stays valid, and
/// its number of threads fixed, whatever other threads choose meanwhile. Any thread may use it at any time,
/// also in the child of a fork.
ThreadPool& shared_pool();

}  // namespace bitwright
