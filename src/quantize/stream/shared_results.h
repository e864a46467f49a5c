// Results that one rank computes and all ranks keep, by name.
#pragma once

#include <unordered_map>

#include "quantize/stream/workspace.h"

namespace bitwright {

/// Every rank must make the same calls to `missing`, `share` and `compute`.
class SharedResults {
 public:
  explicit SharedResults(Workspace& workspace) : workspace_(workspace) {}

  /// Throws if there is none.
  const std::vector<Constant>& at(const std::string& key) const;
  void put(const std::string& key, std::span<const Tensor> tensors);

  /// The places of the keys that some rank lacks, each key once.
  std::vector<std::size_t> missing(std::span<const std::string> keys);
  /// Gives every rank the result of the one for which `is_owner` holds.
  void share(const std::string& key, bool is_owner);
  /// Divides the missing ones among the ranks, and shares them. `make` takes a key's place.
  void compute(std::string_view stage, std::span<const std::string> keys,
               FunctionRef<std::vector<Tensor>(std::size_t)> make);

 private:
  Workspace& workspace_;
  std::unordered_map<std::string, std::vector<Constant>> results_;
};

/// Whether each flag is set on any rank.
std::vector<bool> on_any_rank(Ranks& ranks, const std::vector<bool>& flags);

}  // namespace bitwright
