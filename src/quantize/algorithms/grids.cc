#include "quantize/algorithms/grids.h"

#include <algorithm>
#include <cmath>

#include "kernels/vector/vector.h"

namespace bitwright {
namespace {

Spacing spacing_of(const Element& element) {
  if (!element.is_float()) return {};
  const Minifloat& type = element.minifloat;
  return {std::ldexp(1.0F, -type.mantissa_bits), std::ldexp(1.0F, 1 - type.bias - type.mantissa_bits)};
}

Grid block_float_grid(const Format& format, int exponent_field) {
  const int bits = format.element.bits - 1;
  if (exponent_field < 2 * bits) return {};  // a device's unpacker would wrap the exponents of such values
  const float step = std::ldexp(1.0F, exponent_field - 127 - (bits - 1));
  const auto top = static_cast<float>((1 << bits) - 1);
  return {1 / step, step, -top, top};
}

Grid grid_of(const Format& format, const GroupScale& block, const GroupScale& outer) {
  if (format.scale_type == ScaleType::shared_exponent) return block_float_grid(format, block.byte);
  if (format.element.is_float()) {
    const float top = largest_finite(format.element.minifloat);
    return {block.multiplier, block.scale * outer.scale, -top, top};
  }
  const CodeRange codes = code_range(format);
  const float unit = integer_unit(format);
  return {std::min(block.multiplier / unit, std::numeric_limits<float>::max()),
          unit * block.scale * outer.scale, static_cast<float>(codes.lowest - block.zero_point),
          static_cast<float>(codes.highest - block.zero_point)};
}

// The ranges that are tried: the values' own, times powers of `ratio`.
struct RangeLadder {
  float ratio;
  int steps_up;
  int least_steps_down;
  int most_steps_down;
};

// A float's grid repeats after an octave, and any place in it may suit the largest values best.
RangeLadder ladder_of(const Format& format) {
  if (format.scale_type == ScaleType::e4m3) return {std::exp2(1.0F / 10), 8, 5, 30};
  if (format.scale_type != ScaleType::f32) return {2, 1, 1, 6};
  if (format.element.is_float()) return {std::exp2(1.0F / 12), 11, 5, 72};
  return {std::exp2(1.0F / 24), 5, 10, 144};
}

}  // namespace

struct Grids::Choice {
  Range range;
  GroupScale outer;
  GroupScale block;
  Grid grid;
};

// The values that share a scale.
class Grids::Group {
 public:
  struct Run {
    const float* values;
    const float* importance;
  };

  /// `outer` is the scale above the blocks, if there are blocks.
  Group(const Format& format, Spacing spacing, const GroupScale& outer)
      : format_(format), spacing_(spacing), ladder_(ladder_of(format)), outer_(outer) {}

  Choice choose(std::span<const Run> runs, Index length) {
    Range range;
    for (const Run& run : runs) range = merge_ranges(range, vector_kernels().range(run.values, length));
    best_ = choice_for(range);
    if (range.low == 0 && range.high == 0) best_.grid.lowest = best_.grid.highest = 0;
    if (runs[0].importance == nullptr || !format_.is_scaled() || peak_of(range) == 0) return best_;
    runs_ = runs;
    length_ = length;
    least_ = error(best_.grid);
    search(true, true);
    if (format_.scale_rule == ScaleRule::affine) {
      search(true, false);
      search(false, true);
    }
    return best_;
  }

 private:
  Choice choice_for(Range range) const {
    const GroupScale outer = format_.has_blocks() ? outer_ : choose_outer_scale(format_, range, {});
    const GroupScale block = choose_block_scale(format_, range, outer);
    return {range, outer, block, grid_of(format_, block, outer)};
  }

  double error(const Grid& grid) const {
    double sum = 0;
    for (const Run& run : runs_) sum += rounding_error(run.values, run.importance, grid, spacing_, length_);
    return sum;
  }

  double consider(Range range) {
    const Choice choice = choice_for(range);
    const double found = error(choice.grid);
    if (found < least_) {
      least_ = found;
      best_ = choice;
    }
    return found;
  }

  // Moves one end of the best range so far, or both.
  void search(bool moves_low, bool moves_high) {
    const Range start = best_.range;
    const auto consider_share = [&](float share) {
      return consider({start.low * (moves_low ? share : 1), start.high * (moves_high ? share : 1)});
    };
    float share = 1;
    for (int step = 1; step <= ladder_.most_steps_down; ++step) {
      const double found = consider_share(share /= ladder_.ratio);
      if (step >= ladder_.least_steps_down && found >= 2 * least_) break;  // clipping has taken over
    }
    share = 1;
    for (int step = 1; step <= ladder_.steps_up; ++step) consider_share(share *= ladder_.ratio);
  }

  const Format& format_;
  Spacing spacing_;
  RangeLadder ladder_;
  GroupScale outer_;
  std::span<const Run> runs_;
  Index length_ = 0;
  Choice best_;
  double least_ = 0;
};

Grids::Grids(const Format& format, const Tensor& matrix, const Tensor* importance, ThreadPool& pool)
    : encoded_(allocate_encoded(format, matrix.shape()[0], matrix.shape()[1])),
      spacing_(spacing_of(format.element)),
      group_rows_(format.has_blocks() || format.per == Grouping::row ? format.block_rows() : encoded_.rows),
      group_columns_(format.has_blocks() ? format.block : encoded_.columns),
      groups_across_(ceil_div(encoded_.columns, group_columns_)),
      memory_(DType::u8, {ceil_div(encoded_.rows, group_rows_), groups_across_, sizeof(Grid)}),
      grids_(reinterpret_cast<Grid*>(memory_.bytes())) {
  GroupScale whole;
  if (format.has_blocks() && format.per == Grouping::tensor) {
    const Range range = vector_kernels().range(matrix.values<float>().data(), matrix.size());
    whole = store_outer_scale(encoded_, 0, range, {});
  }
  pool.run(memory_.shape()[0], [&](Index band, int) { choose_band(band, matrix, importance, whole); });
}

void Grids::choose_band(Index band, const Tensor& matrix, const Tensor* importance, const GroupScale& whole) {
  const Format& format = encoded_.format;
  const Index columns = encoded_.columns;
  std::vector<Group::Run> rows;
  for (Index row = band * group_rows_; row < std::min((band + 1) * group_rows_, encoded_.rows); ++row) {
    rows.push_back({&matrix.values<float>()[row * columns], nullptr});
    if (importance != nullptr)
      rows.back().importance =
          &importance->values<float>()[row * importance->shape()[0] / encoded_.rows * columns];
  }
  const bool has_own_outer = format.has_blocks() && format.per == Grouping::row;
  Group group(format, spacing_,
              has_own_outer
                  ? store_outer_scale(encoded_, band, vector_kernels().range(rows[0].values, columns), {})
                  : whole);
  for (Index across = 0; across < groups_across_; ++across) {
    const Index length = std::min(group_columns_, columns - across * group_columns_);
    store(band, across, group.choose(rows, length));
    for (Group::Run& run : rows)
      run = {run.values + length, importance != nullptr ? run.importance + length : nullptr};
  }
}

void Grids::store(Index band, Index across, const Choice& choice) {
  const Format& format = encoded_.format;
  grids_[band * groups_across_ + across] = choice.grid;
  if (!format.has_blocks()) {
    store_outer_scale(encoded_, band, choice.range, {});
    return;
  }
  const Index end = encoded_.block_scale_row((band + 1) * group_rows_);
  for (Index row = encoded_.block_scale_row(band * group_rows_); row < end; ++row) {
    const Index place = row * groups_across_ + across;
    if (format.has_byte_scales()) {
      encoded_.block_scales.values<std::uint8_t>()[place] = choice.block.byte;
    } else {
      encoded_.block_scales.values<float>()[place] = choice.block.scale;
    }
    if (format.scale_rule == ScaleRule::affine)
      encoded_.zero_points.values<std::int32_t>()[place] = choice.block.zero_point;
  }
}

// What `encode_element` needs, to turn an element of this group into its code.
GroupScale Grids::coding_of(Index row, Index column) const {
  const Format& format = encoded_.format;
  const Index place = row / group_rows_ * groups_across_ + column / group_columns_;
  GroupScale coding{.zero_point = middle_code(format.element)};
  if (format.scale_rule == ScaleRule::affine)
    coding.zero_point = encoded_.zero_points.values<std::int32_t>()[place];
  if (format.scale_type == ScaleType::shared_exponent)
    coding.byte = encoded_.block_scales.values<std::uint8_t>()[place];
  return coding;
}

Encoded Grids::encode(const Tensor& matrix, ThreadPool& pool) && {
  Format format = encoded_.format;
  format.rounding = CodeRounding::nearest;  // elements are exact already
  const Index columns = encoded_.columns;
  const int bits = format.element.stored_bits();
  pool.run(encoded_.rows, [&](Index row, int) {
    std::byte* const codes = encoded_.codes.bytes() + row * encoded_.row_bytes();
    std::fill_n(codes, encoded_.row_bytes(), std::byte{0});
    std::vector<float> buffer(group_columns_);
    float* const elements = buffer.data();
    for (Index first = 0; first < columns; first += group_columns_) {
      const Index count = std::min(group_columns_, columns - first);
      const Grid& grid = at(row, first);
      const GroupScale coding = coding_of(row, first);
      const float unit = format.scale_type == ScaleType::shared_exponent ? grid.step
                         : format.element.is_integer()                   ? integer_unit(format)
                                                                         : 1;
      nearest_elements(&matrix.values<float>()[row * columns + first], grid, spacing_, elements, count);
      for (Index i = 0; i < count; ++i)
        write_code(codes, first + i, bits, encode_element(format, elements[i] * unit, coding, 0));
    }
  });
  return std::move(encoded_);
}

}  // namespace bitwright
