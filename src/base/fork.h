// The child of a fork has only the thread that called it. Any lock that another thread held stays held there,
// and any work that it was doing stays half done. These keep the child clear of both.
#pragma once

#include <mutex>

namespace bitwright {

/// Greater in the child of a fork than in its parent.
int fork_count();

/// A fork on another thread waits until none of these is alive, and new ones wait for the fork. So the thread
/// that holds one must not wait for the user's code, which may be what is forking. They may nest.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();
};

/// For a lock of the whole process, which must live for ever, and under which no other of them is taken.
/// Every fork then holds it, and the child calls `in_child` before it lets go.
void lock_during_forks(std::mutex& mutex, void (*in_child)() = nullptr);

}  // namespace bitwright
