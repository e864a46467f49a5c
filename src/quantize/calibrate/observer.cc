#include "quantize/calibrate/observer.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace bitwright {
namespace {

constexpr int kFloatFractionBits = 23;

// Its own inverse.
std::int32_t flip_negative(std::int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

// The count, sum and sum of squares of some values.
struct BinMoments {
  double count = 0;
  double sum = 0;
  double squares = 0;

  BinMoments operator+(const BinMoments& b) const {
    return {count + b.count, sum + b.sum, squares + b.squares};
  }
  BinMoments operator-(const BinMoments& b) const {
    return {count - b.count, sum - b.sum, squares - b.squares};
  }
  double squared_distance_to(double x) const { return squares - 2 * x * sum + x * x * count; }
};

}  // namespace

// The bins that hold something, in ascending order, with running totals.
class Observer::Distribution {
 public:
  explicit Distribution(const Observer& observer) : extremes_(observer.extremes()) {
    constexpr int kShift = kFloatFractionBits - kFractionBits;
    for (const auto& [sign_and_exponent, counts] : observer.octaves_) {
      for (std::uint32_t i = 0; i < counts.size(); ++i) {
        if (counts[i] == 0) continue;
        const std::uint32_t bits = sign_and_exponent << kFloatFractionBits | i << kShift;
        const float inner = within_extremes(std::bit_cast<float>(bits));
        const float outer = within_extremes(std::bit_cast<float>(bits | ((1U << kShift) - 1)));
        bins_.push_back({std::min(inner, outer), std::max(inner, outer), static_cast<double>(counts[i])});
      }
    }
    std::ranges::sort(bins_, {}, &Bin::centre);
    totals_.emplace_back();
    for (const Bin& bin : bins_) {
      const double x = bin.centre();
      totals_.push_back(totals_.back() + BinMoments{bin.count, bin.count * x, bin.count * x * x});
    }
  }

  /// The outer edges of the bins that hold the two percentiles.
  Range central(double percentile) const {
    const double total = totals_.back().count;
    const double outside = std::floor(total * (100 - percentile) / 100);
    const auto bin_of = [&](double position) {
      return bins_[std::ranges::upper_bound(totals_, position, {}, &BinMoments::count) - totals_.begin() - 1];
    };
    return {bin_of(outside).low, bin_of(total - 1 - outside).high};
  }

  /// Draws each end in by turns, over a geometric grid that reaches 1/1024 of the extreme.
  Range least_error(const Format& format) const {
    constexpr int kStepsPerOctave = 16;
    Range best = extremes_;
    double least = squared_error(format, best);
    const auto consider = [&](Range range) {
      const double error = squared_error(format, range);
      if (error >= least) return;
      least = error;
      best = range;
    };
    for (int turn = 0; turn < 5; ++turn) {
      for (int step = 0; step <= 10 * kStepsPerOctave; ++step) {
        const float share = std::exp2(static_cast<float>(-step) / kStepsPerOctave);
        const Range shrunk{extremes_.low * share, extremes_.high * share};
        if (turn == 0) {
          consider(shrunk);
        } else {
          consider(turn % 2 == 0 ? Range{shrunk.low, best.high} : Range{best.low, shrunk.high});
        }
      }
    }
    return best;
  }

 private:
  struct Bin {
    float low;
    float high;
    double count;

    double centre() const { return (static_cast<double>(low) + high) / 2; }
  };

  float within_extremes(float x) const { return std::clamp(x, extremes_.low, extremes_.high); }

  BinMoments below(double x) const {
    return totals_[std::ranges::lower_bound(bins_, x, {}, &Bin::centre) - bins_.begin()];
  }

  // Values beyond an end are clipped to it, those near zero become zero, and the rest are taken to lie evenly
  // between two codes.
  double squared_error(const Format& format, Range range) const {
    const Scaling scaling = choose_scaling(format, range);
    const CodeRange codes = code_range(format);
    const double step = scaling.scale;
    const double low = decode(codes.lowest, scaling);
    const double high = decode(codes.highest, scaling);
    const BinMoments under = below(low - step / 2);
    const BinMoments over = totals_.back() - below(high + step / 2);
    const BinMoments zeroed = below(step / 2) - below(-step / 2);
    const double rounded = totals_.back().count - under.count - over.count - zeroed.count;
    return under.squared_distance_to(low) + over.squared_distance_to(high) + zeroed.squares +
           rounded * step * step / 12;
  }

  Range extremes_;
  std::vector<Bin> bins_;
  std::vector<BinMoments> totals_;  // entry i covers the bins before bin i
};

void Observer::add(std::span<const float> values) {
  // Separate lanes of a fixed length let the compiler use vectors.
  constexpr std::size_t kLanes = 16;
  std::array<std::int32_t, kLanes> least;
  std::array<std::int32_t, kLanes> greatest;
  least.fill(least_key_);
  greatest.fill(greatest_key_);
  const auto widen = [&](std::size_t lane, float value) {
    const std::int32_t key = flip_negative(std::bit_cast<std::int32_t>(value));
    least[lane] = key < least[lane] ? key : least[lane];
    greatest[lane] = key > greatest[lane] ? key : greatest[lane];
  };
  std::size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) widen(lane, values[i + lane]);
  }
  for (; i < values.size(); ++i) widen(0, values[i]);
  least_key_ = std::ranges::min(least);
  greatest_key_ = std::ranges::max(greatest);
  if (keeps_counts_) count(values);
}

void Observer::count(std::span<const float> values) {
  std::array<std::uint64_t*, 512> found{};  // spares all but the first value of each octave the search
  for (const float value : values) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    std::uint64_t*& counts = found[bits >> kFloatFractionBits];
    if (counts == nullptr) counts = octaves_[bits >> kFloatFractionBits].data();
    ++counts[(bits >> (kFloatFractionBits - kFractionBits)) % (1U << kFractionBits)];
  }
}

void Observer::merge(const Observer& other) {
  least_key_ = std::min(least_key_, other.least_key_);
  greatest_key_ = std::max(greatest_key_, other.greatest_key_);
  for (const auto& [key, counts] : other.octaves_) {
    Octave& own = octaves_[key];
    std::ranges::transform(own, counts, own.begin(), std::plus());
  }
}

void Observer::write(ByteWriter& writer) const {
  writer.put(keeps_counts_);
  writer.put(least_key_);
  writer.put(greatest_key_);
  writer.put(octaves_.size());
  for (const auto& [key, counts] : octaves_) {
    writer.put(key);
    writer.put(counts);
  }
}

Observer Observer::read(ByteReader& reader) {
  Observer observer(reader.get<bool>());
  observer.least_key_ = reader.get<std::int32_t>();
  observer.greatest_key_ = reader.get<std::int32_t>();
  for (auto left = reader.get<std::size_t>(); left > 0; --left) {
    const auto key = reader.get<std::uint32_t>();
    observer.octaves_[key] = reader.get<Octave>();
  }
  return observer;
}

Range Observer::extremes() const {
  if (is_empty()) return {};
  return {std::bit_cast<float>(flip_negative(least_key_)),
          std::bit_cast<float>(flip_negative(greatest_key_))};
}

Range Observer::range(const ObserverKind& kind, const Format& format) const {
  if (!kind.needs_counts() || octaves_.empty()) return extremes();
  const Distribution distribution(*this);
  if (kind.method == ObserverKind::Method::mse) return distribution.least_error(format);
  // In a tensor that is nearly all zeros, the few other values are the signal.
  const Range central = distribution.central(kind.percentile);
  return std::isnormal(central.low) || std::isnormal(central.high) ? central : extremes();
}

}  // namespace bitwright
