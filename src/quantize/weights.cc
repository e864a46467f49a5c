#include "quantize/weights.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

constexpr float kMaskWeight = 1e30F;
// Any scale encodes a row of zeros. This one keeps the kernels' products of scales normal, and so fast.
constexpr float kScaleOfZeros = 0x1p-40F;

std::string_view characters(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size()};
}

// One for each row, even where they share it. Empty if the values cannot be quantized.
std::vector<Scaling> row_scalings(const Format& format, std::span<const float> values, Index rows,
                                  std::span<const double> least_scales) {
  const Index groups = format.per == Grouping::row ? rows : 1;
  const Index length = std::ssize(values) / groups;
  std::vector<Scaling> scalings;
  for (Index group = 0; group < groups; ++group) {
    const Range range = range_of(values.subspan(group * length, length));
    if (!(range.low > -kMaskWeight && range.high < kMaskWeight)) return {};
    Scaling scaling = choose_scaling(format, range);
    if (range.low == 0 && range.high == 0) scaling.scale = std::max(scaling.scale, kScaleOfZeros);
    if (!least_scales.empty()) {
      const double least = groups == rows ? least_scales[group] : std::ranges::max(least_scales);
      scaling.scale = std::max(scaling.scale, static_cast<float>(least));
    }
    scalings.push_back(scaling);
  }
  scalings.resize(rows, Scaling(scalings[0]));
  return scalings;
}

QuantizedWeight make_quantized(const Constant& rows, const Format& format,
                               const std::vector<Scaling>& scalings) {
  const Shape count = {std::ssize(scalings)};
  Tensor scales(DType::f32, count);
  Tensor zero_points(format.element, count);
  std::ranges::transform(scalings, scales.values<float>().begin(), &Scaling::scale);
  dispatch(IntegerTypes{}, format.element, [&]<class Code>(Code) {
    std::ranges::transform(scalings, zero_points.values<Code>().begin(), &Scaling::zero_point);
  });
  const Constant codes({format.element, rows.shape()}, [=] { return encode(format, rows.load(), scalings); });
  QuantizedWeight result{codes, scales, zero_points};
  if (std::ranges::count(scalings, scalings[0].zero_point, &Scaling::zero_point) == count[0]) {
    result.common_zero_point =
        Tensor::copy_of(format.element, {}, {zero_points.bytes(), byte_size(format.element, 1)});
  }
  return result;
}

}  // namespace

const QuantizedWeight* WeightStore::quantize(const Weight& weight, const Format& format,
                                             std::span<const double> least_scales) {
  const Constant rows = rows_first(weight);
  const Tensor values = rows.load();
  std::vector<Scaling> scalings =
      row_scalings(format, values.values<float>(), weight.layout.rows(), least_scales);
  if (scalings.empty()) return nullptr;

  const std::int32_t lowest_code = code_range(format).lowest;
  const std::size_t hash = std::hash<std::string_view>()(characters(values));
  const auto [begin, end] = entries_.equal_range(hash);
  for (auto each = begin; each != end; ++each) {
    const Entry& entry = each->second;
    if (entry.element == format.element && entry.lowest_code == lowest_code && entry.scalings == scalings &&
        entry.rows.shape() == rows.shape() && characters(entry.rows.load()) == characters(values)) {
      return &entry.quantized;
    }
  }
  QuantizedWeight quantized = make_quantized(rows, format, scalings);
  return &entries_
              .emplace(hash,
                       Entry{rows, format.element, lowest_code, std::move(scalings), std::move(quantized)})
              ->second.quantized;
}

const PackedMatrix* WeightStore::pack(const Constant& matrix, const Format& format, bool takes_anything) {
  const Tensor values = matrix.load();
  const Range range = range_of(values.values<float>());
  const float peak = std::max(-range.low, range.high);
  const bool overflows = !format.is_scaled() && peak > largest_element(format);
  if (!takes_anything && (!(peak < kMaskWeight) || overflows)) return nullptr;

  const std::size_t hash = std::hash<std::string_view>()(characters(values));
  const auto [begin, end] = packed_entries_.equal_range(hash);
  for (auto each = begin; each != end; ++each) {
    const PackedEntry& entry = each->second;
    if (entry.packed.format == format && entry.matrix.shape() == matrix.shape() &&
        characters(entry.matrix.load()) == characters(values)) {
      return &entry.packed;
    }
  }
  return &packed_entries_.emplace(hash, PackedEntry{matrix, PackedMatrix::of(format, matrix)})->second.packed;
}

Constant rows_first(const Weight& weight) {
  const auto [groups, outer, channels, inner] = weight.layout;
  if (outer == 1) return weight.constant;
  const Shape shape = {weight.layout.rows(), weight.layout.row_length()};
  return {{DType::f32, shape},
          [source = weight.constant, view = Shape{groups, outer, channels, inner}, shape] {
            return compute("Transpose", {source.load().reshaped(view)}, {{"perm", Shape{0, 2, 1, 3}}})
                .reshaped(shape);
          }};
}

Constant transposed(const Constant& matrix) {
  return {{matrix.dtype(), {matrix.shape()[1], matrix.shape()[0]}},
          [matrix] { return compute("Transpose", {matrix.load()}, {{"perm", Shape{1, 0}}}); }};
}

}  // namespace bitwright
