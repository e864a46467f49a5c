// Not for users: how `quantize` runs on several ranks.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace bitwright {
struct QuantizeOptions;
struct Report;
}  // namespace bitwright

namespace bitwright::detail {

/// Carries messages between processes that run one job together. The executable implements it with MPI.
/// Calls may come from different threads, but never two at once.
class Cluster {
 public:
  struct Message {
    int from = 0;
    std::string bytes;
  };

  virtual ~Cluster() = default;

  /// This process's number, from 0.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// One rank's messages to another arrive in order. Two ranks may send to each other at once.
  virtual void send(int to, const std::string& bytes) = 0;
  /// The next message from any rank. It does not wait for one. Once `quantize` has thrown on another rank,
  /// this must throw too, or the ranks that are left would wait for ever.
  virtual std::optional<Message> receive() = 0;

  /// Called on every rank when the shared work is done. No call follows, and rank 0 goes on alone to write.
  virtual void finish() {}
};

/// `quantize`, as one of the ranks that make this same call. Only rank 0 writes and reports. With a null
/// `cluster`, there is one rank.
Report quantize_as_rank(Cluster* cluster, const std::filesystem::path& model,
                        const std::filesystem::path& output, const QuantizeOptions& options);

}  // namespace bitwright::detail
