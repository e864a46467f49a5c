#include "kernels/gemm/engine_reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace bitwright::reference {
namespace {

// It stands for value * 2^(exponent - 150).
struct Fixed {
  Index value = 0;
  Index exponent = 0;
};

// A float's signed 24-bit significand and exponent field. Field 0 is zero, and 255 is a number like any
// other.
Fixed fixed_of(float number) {
  const auto bits = std::bit_cast<std::uint32_t>(number);
  const Index exponent = (bits >> 23) & 255;
  const Index significand = exponent == 0 ? 0 : (bits & 0x7FFFFF) + 0x800000;
  return {std::signbit(number) ? -significand : significand, exponent};
}

// value / 2^shift, with ties upwards.
Index round_up_by(Index value, Index shift) {
  if (shift > 40) return 0;
  return shift == 0 ? value : (value + (Index{1} << (shift - 1))) >> shift;
}

Index round_away_by(Index value, Index shift) {
  return value < 0 ? -round_up_by(-value, shift) : round_up_by(value, shift);
}

float truncated(float number, int fraction_bits) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(number) >> (23 - fraction_bits)
                                                                          << (23 - fraction_bits));
}

class Engine {
 public:
  explicit Engine(const Arithmetic& arithmetic)
      : arithmetic_(arithmetic), is_f32_(arithmetic.has_f32_accumulator()) {}

  // `x` and `w` hold 32 values each.
  float add_tile(float dst, const float* x, const float* w) const {
    for (int phase = 0; phase < arithmetic_.phases(); ++phase) {
      for (const int k : {0, 16})
        dst = accumulate(dst, sum_products(x + k, w + k, phase), sum_products(x + k + 8, w + k + 8, phase));
    }
    return dst;
  }

  float add_bias(float sum, float bias) const {
    return accumulate(0, sum_group(std::array{unpack(sum), unpack(bias)}), {});
  }

  float add_in_l1(float total, float block) const {
    if (!is_f32_ && std::isnan(total)) return INFINITY;
    const float sum = total + block;
    if (std::isnan(sum)) return std::bit_cast<float>(0x7FC00000);
    if (std::fpclassify(sum) == FP_SUBNORMAL) return std::copysign(0.0F, sum);
    if (is_f32_ || std::isinf(sum) || sum == 0) return sum;
    const double unit = std::ldexp(1.0, std::ilogb(sum) - 7);
    return static_cast<float>(std::nearbyint(sum / unit) * unit);
  }

 private:
  // An operand has 11 bits.
  Fixed unpack(float number) const {
    const Fixed wide = fixed_of(truncated(number, is_f32_ ? 10 : 7));
    return {wide.value / (1 << 13), wide.exponent};
  }

  static Fixed sum_group(std::span<const Fixed> terms) {
    const Index greatest = std::ranges::max(terms, {}, &Fixed::exponent).exponent;
    if (greatest <= 0) return {};
    Index sum = 0;
    for (const Fixed& term : terms) sum += round_away_by(term.value, greatest - term.exponent);
    return {sum * (1 << 13), greatest};
  }

  // Each phase multiplies 5 bits of the weight by 7 of the activation.
  Fixed sum_products(const float* x, const float* w, int phase) const {
    const bool low_weight = phase % 2 == 1;
    const bool low_activation = phase >= 2;
    std::array<Fixed, 8> products;
    for (std::size_t k = 0; k < products.size(); ++k) {
      const Fixed activation = unpack(x[k]);
      const Fixed weight = unpack(w[k]);
      if (activation.value == 0 || weight.value == 0) continue;
      // Division and remainder keep the sign.
      const Index a = low_weight ? weight.value / 2 % 32 : weight.value / 64;
      const Index b = low_activation ? activation.value % 16 * 8 : activation.value / 16;
      const Index offset = (low_weight ? 5 : 0) + (low_activation ? 7 : 0);
      products[k] = {a * b, activation.exponent + weight.exponent - 127 - offset};
    }
    return sum_group(products);
  }

  float accumulate(float dst, Fixed first, Fixed second) const {
    const Fixed old = fixed_of(dst);
    const Index exponent = std::max({first.exponent, second.exponent, old.exponent});
    const Index coarser = is_f32_ ? 0 : 13;
    Index sum = round_away_by(round_away_by(old.value, exponent - old.exponent), coarser);
    for (const Fixed& group : {first, second})
      sum += round_up_by(round_up_by(group.value, exponent - group.exponent), coarser);
    sum *= Index{1} << coarser;
    if (sum == -1 && arithmetic_.device == Arithmetic::Device::wormhole)
      sum = -(1 << 27);  // its hardware bug

    const auto width = static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(std::abs(sum))));
    const Index dropped = std::max<Index>(width - (is_f32_ ? 24 : 8), 0);
    const double value = std::ldexp(static_cast<double>(round_away_by(sum, dropped)),
                                    static_cast<int>(dropped + exponent - 150));
    if (std::abs(value) < 0x1p-126) return 0;
    return static_cast<float>(std::abs(value) < 0x1p128 ? value : std::copysign(INFINITY, value));
  }

  const Arithmetic& arithmetic_;
  bool is_f32_;
};

// One row of results. Block floats are packed a row at a time, so its columns advance together.
class Row {
 public:
  Row(const MatrixEngine& engine, std::span<const float> x, std::span<const float> w, Index columns)
      : settings_(engine),
        engine_(engine.arithmetic),
        x_(x),
        w_(w),
        columns_(columns),
        dst_(round_up(columns, 16)) {}

  std::vector<float> sum(std::span<const float> bias) && {
    const Arithmetic& arithmetic = settings_.arithmetic;
    const Index size =
        arithmetic.k_block > 0 ? arithmetic.k_block : round_up(std::ssize(x_) + 1, kEngineTile);
    const Index blocks = ceil_div(std::ssize(x_), size);
    const Index in_l1 = arithmetic.blocks_added_in_l1(blocks, !bias.empty());
    std::vector<float> l1 = dst_;
    for (Index block = 0; block < in_l1; ++block) {
      std::ranges::fill(dst_, 0.0F);
      add_block(block * size, size);
      for (Index j = 0; j < columns_; ++j) l1[j] = block == 0 ? dst_[j] : engine_.add_in_l1(l1[j], dst_[j]);
    }
    dst_ = l1;
    for (Index block = in_l1; block < blocks; ++block) {
      if (arithmetic.reloads_tf32) std::ranges::for_each(dst_, [](float& sum) { sum = truncated(sum, 10); });
      add_block(block * size, size);
      if (block + 1 < blocks || !bias.empty()) spill();
    }
    for (Index j = 0; j < std::ssize(bias); ++j) dst_[j] = engine_.add_bias(dst_[j], bias[j]);
    pack_results(settings_.output, dst_.data(), columns_, Isa::portable);
    dst_.resize(columns_);
    return std::move(dst_);
  }

 private:
  void add_block(Index first, Index size) {
    const Index depth = std::ssize(x_);
    for (Index k = first; k < std::min(first + size, depth); k += kEngineTile) {
      for (Index j = 0; j < columns_; ++j) {
        std::array<float, kEngineTile> x{};
        std::array<float, kEngineTile> w{};
        for (Index i = 0; i < std::min(kEngineTile, depth - k); ++i) {
          x[i] = x_[k + i];
          w[i] = w_[(k + i) * columns_ + j];
        }
        dst_[j] = engine_.add_tile(dst_[j], x.data(), w.data());
      }
    }
  }

  // A float32 accumulator spills as it is, and a bf16 one in the output's format.
  void spill() {
    if (settings_.arithmetic.has_f32_accumulator()) return;
    Format format = settings_.output;
    format.packer = Packer::none;
    pack_results(format, dst_.data(), columns_, Isa::portable);
  }

  const MatrixEngine& settings_;
  Engine engine_;
  std::span<const float> x_;
  std::span<const float> w_;
  Index columns_;
  std::vector<float> dst_;
};

}  // namespace

std::vector<float> engine_product(const MatrixEngine& engine, std::span<const float> x,
                                  std::span<const float> w, std::span<const float> bias, Index rows,
                                  Index columns) {
  const Index depth = rows > 0 ? std::ssize(x) / rows : 0;
  std::vector<float> y;
  for (Index row = 0; row < rows; ++row) {
    const std::vector<float> results = Row(engine, x.subspan(row * depth, depth), w, columns).sum(bias);
    y.insert(y.end(), results.begin(), results.end());
  }
  return y;
}

}  // namespace bitwright::reference
