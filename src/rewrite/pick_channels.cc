#include "rewrite/pick_channels.h"

#include <algorithm>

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

// Rows [first, first + count) of the result. Of each part, it loads only the range that they come from.
Tensor pick_rows(const std::vector<Constant>& parts, const Shape& order, Index first, Index count) {
  std::vector<ChannelRun> runs = channel_runs(parts, 0, sub_shape(order, first, first + count));
  std::vector<Constant> ranges = parts;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    Index begin = parts[part].shape()[0];
    Index end = 0;
    for (const ChannelRun& run : runs) {
      if (run.part != part) continue;
      begin = std::min(begin, run.first);
      end = std::max(end, run.first + run.count);
    }
    if (begin < end && runs.size() == 1) return parts[part].load_rows(begin, count);
    ranges[part] = begin < end ? parts[part].load_rows(begin, end - begin) : Tensor(parts[part].dtype(), {0});
    for (ChannelRun& run : runs) run.first -= run.part == part ? begin : 0;
  }
  TensorType type = parts[0].type();
  type.shape[0] = count;
  return copy_channel_runs(ranges, 0, runs, type);
}

}  // namespace

Constant pick_channels(const std::vector<Constant>& parts, Index axis, const Shape& order) {
  TensorType type = parts.at(0).type();
  type.shape.at(axis) = rank_of(order);
  std::vector<ChannelRun> runs = channel_runs(parts, axis, order);
  if (parts.size() == 1 && runs.size() == 1 && type == parts[0].type()) return parts[0];
  Constant::Recipe recipe{
      [parts, axis, runs = std::move(runs), type] { return copy_channel_runs(parts, axis, runs, type); }};
  if (axis == 0 && std::ranges::all_of(parts, &Constant::has_rows))
    recipe.rows = [parts, order](Index first, Index count) { return pick_rows(parts, order, first, count); };
  return Constant::from_recipe(type, std::move(recipe));
}

}  // namespace bitwright
