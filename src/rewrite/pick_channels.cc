#include "rewrite/pick_channels.h"

#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

struct ChannelRun {
  std::size_t part;
  Index first;
  Index count;
};

std::vector<ChannelRun> channel_runs(const std::vector<Constant>& parts, Index axis, const Shape& order) {
  std::vector<ChannelRun> runs;
  for (Index channel : order) {
    std::size_t part = 0;
    while (channel >= parts.at(part).shape()[axis]) channel -= parts[part++].shape()[axis];
    if (runs.empty() || runs.back().part != part || runs.back().first + runs.back().count != channel)
      runs.push_back({part, channel, 0});
    ++runs.back().count;
  }
  return runs;
}

Tensor copy_channel_runs(const std::vector<Constant>& parts, Index axis, const std::vector<ChannelRun>& runs,
                         const TensorType& type) {
  std::vector<Tensor> sources;
  sources.reserve(parts.size());
  for (const Constant& part : parts) sources.push_back(part.load());
  Tensor result(type.dtype, type.shape);
  const AxisSplit split(type.shape, axis);
  Index done = 0;
  for (Index outer = 0; outer < split.outer; ++outer) {
    for (const ChannelRun& run : runs) {
      const Tensor& source = sources[run.part];
      const Index start = (outer * source.shape()[axis] + run.first) * split.inner;
      copy_elements(dtype_bits(type.dtype), {source.bytes(), start}, {result.bytes(), done},
                    run.count * split.inner);
      done += run.count * split.inner;
    }
  }
  return result;
}

}  // namespace

Constant pick_channels(const std::vector<Constant>& parts, Index axis, const Shape& order) {
  TensorType type = parts.at(0).type();
  type.shape.at(axis) = rank_of(order);
  std::vector<ChannelRun> runs = channel_runs(parts, axis, order);
  if (parts.size() == 1 && runs.size() == 1 && type == parts[0].type()) return parts[0];
  return {type,
          [parts, axis, runs = std::move(runs), type] { return copy_channel_runs(parts, axis, runs, type); }};
}

}  // namespace bitwright
