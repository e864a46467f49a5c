#include "quantize/search/job.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "quantize/export/convert.h"
#include "quantize/export/export.h"
#include "quantize/stream/messages.h"
#include "rewrite/import/import.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

bool is_not_finite(const std::pair<const std::string, Tensor>& output) {
  return output.second.dtype() == DType::f32 &&
         std::ranges::any_of(output.second.values<float>(), [](float x) { return !std::isfinite(x); });
}

}  // namespace

Batch SelectionSamples::typical() const {
  constexpr Index kMostLookedAt = 33;
  std::vector<std::pair<std::size_t, Index>> sizes;
  for (Index i = 0; i < std::min(size(), kMostLookedAt); ++i) {
    std::size_t bytes = 0;
    const Batch sample = batch(i);
    for (const auto& [name, array] : sample.arrays) bytes += array.byte_size();
    sizes.emplace_back(bytes, i);
  }
  std::ranges::sort(sizes);
  return batch(sizes[sizes.size() / 2].second);
}

void SelectionSamples::prepare(Index count, const Rounds& rounds) {
  if (references_.size() >= count) return;
  const Engine engine(graph_, pool_);
  const auto run = [&](Index i) {
    const Batch sample = batch(i);
    const std::optional<std::string> suspicion = check_sample(sample);
    TensorMap outputs;
    with_context(sample.origin, [&] { engine.run(sample.arrays, outputs); });
    if (suspicion && std::ranges::any_of(outputs, is_not_finite)) throw Error(*suspicion);
    std::erase_if(outputs,
                  [&](const auto& named) { return kept_ && std::ranges::count(*kept_, named.first) == 0; });
    return outputs;
  };
  Ranks& ranks = rounds.trials().ranks();
  while (references_.size() < count) {
    rounds.tick();
    const Index turn = std::min<Index>(ranks.size(), count - references_.size());
    const TensorMap own = ranks.rank() < turn ? run(references_.size() + ranks.rank()) : TensorMap();
    for (int owner = 0; owner < turn; ++owner) references_.add({tensors_from(ranks, owner, own)});
  }
}

std::unique_ptr<const Engine> SearchJob::quantized_engine(Graph graph, Annotations annotations) const {
  Model model{.graph = std::move(graph), .opsets = source.opsets, .ir_version = source.ir_version};
  const Scalings scalings = tuner.apply(model.graph, annotations);
  convert(model.graph, annotations, scalings, [&](std::string_view, Index, Index) { rounds.tick(); });
  prepare_for_export(model, {});
  import_model(model);
  simplify(model.graph);
  return std::make_unique<const Engine>(std::move(model.graph), pool);
}

std::vector<std::string> SearchJob::watched_outputs() const {
  std::set<std::string> names;
  for (const Criterion& criterion : criteria)
    names.insert(criterion.watched.begin(), criterion.watched.end());
  return {names.begin(), names.end()};
}

double stored_bytes(const Annotation& annotation) {
  return static_cast<double>(annotation.layer.weight_count()) * bits_per_value(annotation.weights) / 8;
}

double slowdown(const Annotation& annotation) { return annotation.arithmetic.is_tenstorrent() ? 20 : 1; }

}  // namespace bitwright
