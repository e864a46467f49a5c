// The only part that knows MPI.
#pragma once

#include <memory>

#include "bitwright/detail/cluster.h"

namespace bitwright::cli {

/// Ranks that wait here sleep, where MPI's own calls would spin.
class MpiCluster : public detail::Cluster {
 public:
  /// Starts MPI. Null if this executable was built without it.
  static std::unique_ptr<MpiCluster> start();

  /// How many ranks, with this one, may run on the very same cores.
  virtual int neighbours() const = 0;

  /// Ends a job that has failed, unless `finish` came first. Rank 0 is told `cause`, and tells the others its
  /// exit status, which this returns. They wait for that, as a launcher kills all ranks once one has exited.
  virtual int give_up(int status, const std::string& cause) = 0;
};

}  // namespace bitwright::cli
