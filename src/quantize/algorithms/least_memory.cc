#include "quantize/algorithms/least_memory.h"

#include <algorithm>

#include "base/memory_limit.h"
#include "quantize/stream/pass.h"

namespace bitwright {
namespace {

constexpr std::size_t kUnloadedCodeBytes = 16 << 20;  // and what the heap keeps between small blocks
constexpr std::size_t kThreadScratchBytes = 4 << 20;
constexpr std::size_t kBytesForEachOutput = 48;      // its scale, zero point and bias, and their copies
constexpr std::size_t kBytesForEachNode = 8 << 10;   // in all the copies of the graph
constexpr std::size_t kSpreadBetweenRuns = 2 << 20;  // of the process's own memory

std::size_t bytes_of_batch(const TensorMap& arrays) {
  std::size_t bytes = 0;
  for (const auto& [name, array] : arrays) bytes += array.byte_size();
  return bytes;
}

// Only the shapes of `largest` stay valid.
void find_largest_batch(const Samples& samples, Stacks stacks, TensorMap& largest) {
  if (!samples) return;
  samples(stacks, [&](const Batch& batch) {
    if (bytes_of_batch(batch.arrays) <= bytes_of_batch(largest)) return;
    for (const auto& [name, array] : batch.arrays)
      largest[name] = Tensor(array.dtype(), array.shape(), nullptr);
  });
}

}  // namespace

void require_memory(const Graph& graph, std::span<const Annotation> layers, const Tuner& tuner,
                    const Samples& calibration, const Samples& evaluation, int threads) {
  if (memory_limit() == 0) return;
  TensorMap batch;
  find_largest_batch(calibration, Calibrator::stacks(layers), batch);
  find_largest_batch(evaluation, Stacks::split, batch);

  std::size_t lasting = kUnloadedCodeBytes + kThreadScratchBytes * threads + kMemoryHeadroom;
  for_each_node(graph, [&](const Node&) { lasting += kBytesForEachNode; });
  std::size_t largest = 0;
  std::string reason = "running the model";
  for (const Annotation& annotation : layers) {
    for (const Weight& weight : annotation.layer.weights)
      lasting += kBytesForEachOutput * weight.layout.rows();
    const std::size_t bytes = sizeof(float) * annotation.layer.weight_count();
    if (bytes <= largest) continue;
    largest = bytes;
    reason = text("quantizing layer \"{}\"", annotation.layer.name);
  }
  // A pass may find a weight's codes beside its floats. Encoding holds it, its transpose and its codes.
  const Tuner::Needs algorithms = tuner.needs(layers);
  const std::size_t passing = least_pass_bytes(graph, batch) + std::max(largest / 2, algorithms.watching);
  const std::size_t needed =
      fixed_memory(/*exactly=*/true) + lasting + std::max(passing, algorithms.rounding);
  if (needed > memory_limit()) refuse_memory_limit(memory_limit(), needed + kSpreadBetweenRuns, reason);
}

void require_memory_to_search(const Graph& graph, Workspace& workspace) {
  if (memory_limit() == 0) return;
  require_memory(graph, annotate(graph, Plan(), false).layers, Tuner(graph, nullptr, workspace), nullptr,
                 nullptr, workspace.pool.threads());
}

}  // namespace bitwright
