#include "quantize/layers/weights.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "formats/steps.h"
#include "kernels/vector/vector.h"
#include "ops/constant_parts.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

constexpr float kMaskWeight = 1e30F;
// Any scale encodes a row of zeros. This one keeps the kernels' products of scales normal, and so fast.
constexpr float kScaleOfZeros = 0x1p-40F;

// What one reading of a weight shows. It is read a band at a time.
struct WeightSurvey {
  WeightSurvey(const Constant& weight, Index rows) {
    const Index length = weight.size() / rows;
    const auto read = [&](Index /*first*/, const Tensor& band) {
      const float* const values = band.values<float>().data();
      for (Index start = 0; start < band.size(); start += length)
        whole = merge_ranges(whole, ranges.emplace_back(vector_kernels().range(values + start, length)));
      hash = hash_rows(hash, band);
    };
    has_whole_rows(weight, rows) ? weight.for_each_band(read) : read(0, weight.load());
  }

  /// Whether each entry of the first axis holds one row or several.
  static bool has_whole_rows(const Constant& weight, Index rows) {
    return !weight.shape().empty() && rows % weight.shape()[0] == 0;
  }

  bool can_be_packed(const Format& format) const {
    const float peak = peak_of(whole);
    return peak < kMaskWeight && (format.is_scaled() || peak <= largest_element(format));
  }

  std::vector<Range> ranges;  // by row
  Range whole;
  std::size_t hash = 0;
};

// One for each row, even where they share it.
std::vector<Scaling> row_scalings(const Format& format, const Weight& weight, const WeightSurvey& survey,
                                  std::span<const double> least_scales) {
  const bool by_row = format.per == Grouping::row;
  const Encoded chosen = weight.chosen ? weight.chosen->packed.load() : Encoded();
  std::vector<Scaling> scalings;
  for (Index group = 0; group < (by_row ? std::ssize(survey.ranges) : 1); ++group) {
    const Range range = by_row ? survey.ranges[group] : survey.whole;
    Scaling scaling = choose_scaling(format, range);
    if (weight.chosen) scaling.scale = chosen.outer_scale(group);
    if (weight.chosen && format.scale_rule == ScaleRule::affine) {
      // The codes may have been chosen as signed ones, and be stored as unsigned.
      scaling.zero_point = chosen.zero_points.values<std::int32_t>()[group] + middle_code(format.element) -
                           middle_code(chosen.format.element);
    }
    if (range.low == 0 && range.high == 0) scaling.scale = std::max(scaling.scale, kScaleOfZeros);
    if (!least_scales.empty()) {
      const double least = by_row ? least_scales[group] : std::ranges::max(least_scales);
      scaling.scale = std::max(scaling.scale, static_cast<float>(least));
    }
    scalings.push_back(scaling);
  }
  scalings.resize(survey.ranges.size(), Scaling(scalings[0]));
  return scalings;
}

Constant lazy_codes(const Constant& rows, const Format& format, const std::vector<Scaling>& scalings) {
  const TensorType type{format.element, rows.shape()};
  if (!rows.has_rows() || !WeightSurvey::has_whole_rows(rows, std::ssize(scalings)))
    return {type, [=] { return encode(format, rows.load(), scalings); }};
  return Constant::by_rows(type, [=, each = std::ssize(scalings) / type.shape[0]](Index first, Index count) {
    return encode(format, rows.load_rows(first, count),
                  std::span(scalings).subspan(first * each, count * each));
  });
}

bool have_same_parts(const PackedMatrix& a, const PackedMatrix& b) {
  const auto are_same = [](const std::optional<Constant>& x, const std::optional<Constant>& y) {
    return !x || !y || same_elements(*x, *y);
  };
  return a.format == b.format && a.columns == b.columns && std::ranges::equal(a.parts, b.parts, are_same);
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
  QuantizedWeight result{lazy_codes(rows, format, scalings), scales, zero_points};
  if (std::ranges::count(scalings, scalings[0].zero_point, &Scaling::zero_point) == count[0]) {
    result.common_zero_point =
        Tensor::copy_of(format.element, {}, {zero_points.bytes(), byte_size(format.element, 1)});
  }
  return result;
}

}  // namespace

const QuantizedWeight* WeightStore::quantize(const Weight& weight, const Format& format,
                                             std::span<const double> least_scales) {
  const Constant rows = weight.chosen ? weight.chosen->rows : rows_first(weight);
  const WeightSurvey survey(rows, weight.layout.rows());
  if (!survey.can_be_packed(format)) return nullptr;
  std::vector<Scaling> scalings = row_scalings(format, weight, survey, least_scales);

  const std::int32_t lowest_code = code_range(format).lowest;
  const std::size_t hash = survey.hash;
  const auto [begin, end] = entries_.equal_range(hash);
  for (auto each = begin; each != end; ++each) {
    const Entry& entry = each->second;
    if (entry.element == format.element && entry.lowest_code == lowest_code && entry.scalings == scalings &&
        same_elements(entry.rows, rows)) {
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
  const WeightSurvey survey(matrix, matrix.shape()[0]);
  if (!takes_anything && !survey.can_be_packed(format)) return nullptr;

  const std::size_t hash = survey.hash;
  const auto [begin, end] = packed_entries_.equal_range(hash);
  for (auto each = begin; each != end; ++each) {
    const PackedEntry& entry = each->second;
    if (entry.packed.format == format && same_elements(entry.matrix, matrix)) return &entry.packed;
  }
  return &packed_entries_.emplace(hash, PackedEntry{matrix, PackedMatrix::of(format, matrix)})->second.packed;
}

const PackedMatrix* WeightStore::adopt(const PackedMatrix& packed) {
  const std::size_t hash = hash_elements(packed.parts[kPackedCodes].value());
  const auto [begin, end] = adopted_.equal_range(hash);
  for (auto each = begin; each != end; ++each) {
    if (have_same_parts(each->second, packed)) return &each->second;
  }
  return &adopted_.emplace(hash, packed)->second;
}

bool can_be_packed(const Constant& weight, const Format& format) {
  return WeightSurvey(weight, weight.shape().empty() ? 1 : weight.shape()[0]).can_be_packed(format);
}

Constant rows_first(const Weight& weight) {
  const auto [groups, outer, channels, inner] = weight.layout;
  if (outer == 1) return weight.constant;
  if (groups == 1 && inner == 1) return transposed_matrix(weight.constant.reshaped({outer, channels}));
  const Shape shape = {weight.layout.rows(), weight.layout.row_length()};
  return {{DType::f32, shape},
          [source = weight.constant, view = Shape{groups, outer, channels, inner}, shape] {
            return compute("Transpose", {source.load().reshaped(view)}, {{"perm", Shape{0, 2, 1, 3}}})
                .reshaped(shape);
          }};
}

Constant rows_by_tap(const Layer& layer) {
  const Weight& weight = layer.weights[0];
  if (layer.kernel == Layer::Kernel::conv) return weights_to_matrix(find_format("f32"), weight.constant);
  return rows_first(weight).reshaped({weight.layout.rows(), weight.layout.row_length()});
}

}  // namespace bitwright
