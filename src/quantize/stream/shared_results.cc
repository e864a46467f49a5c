#include "quantize/stream/shared_results.h"

#include <unordered_set>

#include "base/error.h"
#include "quantize/stream/messages.h"

namespace bitwright {

const std::vector<Constant>& SharedResults::at(const std::string& key) const {
  const auto found = results_.find(key);
  if (found == results_.end()) fail("nothing was gathered for {}", key);
  return found->second;
}

void SharedResults::put(const std::string& key, std::span<const Tensor> tensors) {
  std::vector<Constant> kept;
  for (const Tensor& tensor : tensors) kept.push_back(workspace_.spill.keep(tensor));
  results_[key] = std::move(kept);
}

std::vector<std::size_t> SharedResults::missing(std::span<const std::string> keys) {
  std::vector<bool> is_missing;
  std::unordered_set<std::string_view> seen;
  for (const std::string& key : keys)
    is_missing.push_back(seen.insert(key).second && !results_.contains(key));
  is_missing = on_any_rank(workspace_.ranks, is_missing);
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (is_missing[i]) places.push_back(i);
  }
  return places;
}

void SharedResults::share(const std::string& key, bool is_owner) {
  if (workspace_.ranks.size() == 1) return;
  for (const Bytes& message : workspace_.ranks.all_gather(is_owner ? message_of(at(key)) : Bytes())) {
    if (!is_owner && !message.empty()) results_[key] = read_message(message, workspace_.spill);
  }
}

void SharedResults::compute(std::string_view stage, std::span<const std::string> keys,
                            FunctionRef<std::vector<Tensor>(std::size_t)> make) {
  const std::vector<std::size_t> places = missing(keys);
  const Ranks& ranks = workspace_.ranks;
  for (Index i = 0; i < std::ssize(places); ++i) {
    if (ranks.owns(i)) put(keys[places[i]], make(places[i]));
    workspace_.report(stage, i + 1, std::ssize(places));
  }
  for (Index i = 0; i < std::ssize(places); ++i) share(keys[places[i]], ranks.owns(i));
}

std::vector<bool> on_any_rank(Ranks& ranks, const std::vector<bool>& flags) {
  std::vector<bool> any = flags;
  if (flags.empty()) return any;
  for (const Bytes& other : ranks.all_gather(Bytes(flags.begin(), flags.end()))) {
    for (std::size_t i = 0; i < any.size(); ++i) any[i] = any[i] || other.at(i) != 0;
  }
  return any;
}

}  // namespace bitwright
