// The one tile loop for 4-bit weights (nibbles.h). A kernel supplies a struct of this form:
//
//   struct Dot {
//     using Ints = Lanes<std::int32_t, 8>;
//     using Floats = Lanes<float, 8>;
//     static constexpr int kRows = 3, kVectors = 2;   // the tile; each place has an integer and a float sum
//     static constexpr int kFewRows = 2;              // up to this many leave registers to unpack weights in
//     static constexpr bool kHasShortSums = true;     // a lane of `sums` is two int16
//     static constexpr int kLeftOffset = 0;           // taken from each left code by a signed product
//     static Ints add(Ints sums, Ints left, Ints right);   // four uint8 by four int8, lane by lane
//     static Ints widen(Ints sums);                        // to one int32
//     static Floats multiply_add(Floats a, Floats b, Floats c);
//   };
//
// A few rows, as in decoding, unpack the weights in registers as they stream past. More rows share a chunk
// that was unpacked into the first-level cache. Both run the same loop, so a row's bits do not depend on the
// others.
//
// Include this after nibbles.h and after the file's target pragma, as tile.h.
#pragma once

#include "kernels/gemm/nibbles.h"
#include "kernels/gemm/tile.h"

namespace bitwright {

template <class Dot>
class NibbleTiles {
 public:
  static constexpr GemmKernel kernel(std::string_view name, Isa isa) {
    GemmKernel result{name, isa, Lane::u8i8x4, kLanes, Dot::kRows, kLanes * kVectors, nullptr};
    result.nibbles = &kNibbles;
    return result;
  }

 private:
  using Ints = typename Dot::Ints;
  using Floats = typename Dot::Floats;
  using Bytes = Lanes<std::uint8_t, sizeof(Ints)>;
  using Words = Lanes<std::uint16_t, sizeof(Ints) / 2>;
  static constexpr int kVectors = Dot::kVectors;
  static constexpr Index kVectorBytes = sizeof(Ints);
  static constexpr Index kLanes = kVectorBytes / kLaneBytes;
  static constexpr Index kLineBytes = kVectors * kVectorBytes;
  static constexpr Index kCacheLineBytes = 64;
  static constexpr Index kBufferBytes = 16384;  // half of the smallest first-level cache in use
  static constexpr Index kHeadLines = Dot::kHasShortSums ? 2 : 1;  // of an unpacked group
  // Groups of 32 values have an unrolled loop of their own.
  static constexpr Index kUsualLines = 4;
  static constexpr Index kAnyLines = 0;

  template <class Vector>
  [[gnu::always_inline]] static Vector load(const void* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  template <class Vector>
  [[gnu::always_inline]] static void store(void* target, Vector vector) {
    __builtin_memcpy(target, &vector, sizeof vector);
  }

  // Reads a panel as it is stored.
  class Packed {
   public:
    [[gnu::always_inline]] explicit Packed(const NibbleProduct& job)
        : next_(job.panel), zero_points_(job.zero_points), groups_per_block_(job.groups_per_block) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) zeros_[v] = Bytes{} + std::uint8_t{kMiddleNibble};
    }

    // Returns the group's scales.
    [[gnu::always_inline]] const std::byte* start_group() {
      if (--groups_left_ > 0) return scales_;
      groups_left_ = groups_per_block_;
      scales_ = next_;
      next_line();
      if (zero_points_ == nullptr) return scales_;
      prefetch_at(reinterpret_cast<std::uintptr_t>(zero_points_) + kLookAhead / 8);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v, zero_points_ += kLanes) {
        const auto words = __builtin_convertvector(load<Lanes<std::uint8_t, kLanes>>(zero_points_),
                                                   Lanes<std::uint16_t, kLanes>);
        zeros_[v] = reinterpret_cast<Bytes>(__builtin_convertvector(words, Ints) * 0x01010101);
      }
      return scales_;
    }

    // Where the group's sums start.
    [[gnu::always_inline]] Ints lift(int v) const {
      if constexpr (!Dot::kHasShortSums) return Ints{};
      return reinterpret_cast<Ints>(((reinterpret_cast<Words>(zeros_[v]) >> 8) - kMiddleNibble) *
                                    kShortSumLift);
    }

    [[gnu::always_inline]] Ints weights(int half, int v) const {
      const Ints codes = load<Ints>(next_ + v * kVectorBytes) >> (4 * half) & 0x0f0f0f0f;
      return reinterpret_cast<Ints>(reinterpret_cast<Bytes>(codes) - zeros_[v]);
    }

    [[gnu::always_inline]] void next_line() {
#pragma GCC unroll 4
      for (Index i = 0; i < kLineBytes; i += kCacheLineBytes) prefetch_at(address() + kLookAhead + i);
      next_ += kLineBytes;
    }

    std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(next_); }

   private:
    const std::byte* next_;
    const std::byte* scales_ = nullptr;
    const std::uint8_t* zero_points_;
    Index groups_per_block_;
    Index groups_left_ = 0;
    Bytes zeros_[kVectors];
  };

  // Reads what `unpack` wrote: for each group its scales, any lifts, and then its steps. Meanwhile it fetches
  // the packed weights that come next.
  class Unpacked {
   public:
    Unpacked(const std::byte* lines, std::uintptr_t upcoming, Index upcoming_step)
        : next_(lines), upcoming_(upcoming), upcoming_step_(upcoming_step) {}

    [[gnu::always_inline]] const std::byte* start_group() {
      prefetch_at(upcoming_);
      upcoming_ += upcoming_step_;
      next_ += kHeadLines * kLineBytes;
      return next_ - kHeadLines * kLineBytes;
    }
    [[gnu::always_inline]] Ints lift(int v) const {
      return Dot::kHasShortSums ? load<Ints>(next_ - kLineBytes + v * kVectorBytes) : Ints{};
    }
    [[gnu::always_inline]] Ints weights(int half, int v) const {
      return load<Ints>(next_ + half * kLineBytes + v * kVectorBytes);
    }
    [[gnu::always_inline]] void next_line() { next_ += 2 * kLineBytes; }

   private:
    const std::byte* next_;
    std::uintptr_t upcoming_;
    Index upcoming_step_;
  };

  // Some rows by some groups.
  struct Part {
    Index first_row;
    Index rows;
    Index first_group;
    Index groups;
  };

  template <bool kStarts, int kRows, class Weights>
  [[gnu::always_inline]] static void add_line(Ints (&sums)[kRows][kVectors], const std::byte*& left,
                                              Index left_stride, Weights& source) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half, left += kLaneBytes) {
      Ints weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v] = source.weights(half, v);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Ints values = load<std::int32_t>(left + row * left_stride) - Ints{};
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = Dot::add(kStarts && half == 0 ? source.lift(v) : sums[row][v], values, weights[v]);
        }
      }
    }
    source.next_line();
  }

  template <int kRows, class Weights>
  [[gnu::always_inline]] static void add_group(Floats (&totals)[kRows][kVectors], const std::byte*& left,
                                               Index left_stride, Index lines, Weights& source) {
    const std::byte* const scales = source.start_group();
    Ints sums[kRows][kVectors];
    add_line<true>(sums, left, left_stride, source);
#pragma GCC unroll 3
    for (Index line = 1; line < lines; ++line) add_line<false>(sums, left, left_stride, source);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto scale = load<Floats>(scales + v * kVectorBytes);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const auto sum = __builtin_convertvector(Dot::widen(sums[row][v]), Floats);
        totals[row][v] = Dot::multiply_add(sum, scale, totals[row][v]);
      }
    }
  }

  [[gnu::always_inline]] static Floats first_total(const NibbleProduct& job, float shift, int v) {
    const Floats total = load<Floats>(job.offsets + v * kLanes) * shift;
    return Dot::kHasShortSums ? total - load<Floats>(job.lifts + v * kLanes) : total;
  }

  // Between the chunks of a long depth, the totals wait in the place of the results.
  template <int kRows, Index kLines, class Weights>
  [[gnu::noinline]] static void tile(const NibbleProduct& job, const Part& part, const Weights& weights) {
    if constexpr (kRows > 1) {
      if (part.rows < kRows) return tile<kRows - 1, kLines>(job, part, weights);
    }
    const Index lines = kLines != kAnyLines ? kLines : job.lines_per_group;
    const RowTerms* const terms = job.row_terms + part.first_row;
    const Index stride = job.results_stride;
    float* const results = job.results + part.first_row * stride;
    Floats totals[kRows][kVectors];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const auto shift = static_cast<float>(Dot::kLeftOffset - terms[row].scaling.zero_point);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        totals[row][v] = part.first_group == 0 ? first_total(job, shift, v)
                                               : load<Floats>(results + row * stride + v * kLanes);
      }
    }
    const Index left_stride = job.left_stride;
    const std::byte* left =
        job.left + part.first_row * left_stride + part.first_group * lines * kNibblesPerLane;
    Weights source = weights;
    for (Index groups = part.groups; groups > 0; --groups)
      add_group(totals, left, left_stride, lines, source);
    const bool is_last = part.first_group + part.groups == job.groups;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const float scale = is_last ? terms[row].scaling.scale : 1;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(results + row * stride + v * kLanes, totals[row][v] * scale);
    }
  }

  static void unpack(Packed& packed, Index groups, Index lines, std::byte* target) {
    Packed source = packed;  // a copy, which the stores cannot change
    for (; groups > 0; --groups) {
      __builtin_memcpy(target, source.start_group(), kLineBytes);
      target += kLineBytes;
      if constexpr (Dot::kHasShortSums) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v, target += kVectorBytes) store(target, source.lift(v));
      }
      for (Index line = 0; line < lines; ++line, source.next_line()) {
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kVectors; ++i, target += kVectorBytes)
          store(target, source.weights(i / kVectors, i % kVectors));
      }
    }
    packed = source;
  }

  template <Index kLines>
  static void multiply_many_rows(const NibbleProduct& job) {
    const Index lines = job.lines_per_group;
    const Index chunks = ceil_div(job.groups, kBufferBytes / ((2 * lines + kHeadLines) * kLineBytes));
    const Index chunk = ceil_div(job.groups, chunks);
    const Index tiles = ceil_div(job.rows, Dot::kRows);
    // The next chunk is spread over all the tiles, at most a cache line for each group.
    const Index share = ceil_div((lines + 1) * kLineBytes, tiles);
    const Index step = share < kCacheLineBytes ? share : kCacheLineBytes;
    alignas(kCacheLineBytes) std::byte buffer[kBufferBytes];
    Packed packed(job);
    for (Part part{}; part.first_group < job.groups; part.first_group += chunk) {
      part.groups = chunk < job.groups - part.first_group ? chunk : job.groups - part.first_group;
      unpack(packed, part.groups, lines, buffer);
      std::uintptr_t upcoming = packed.address() + kLookAhead;
      for (part.first_row = 0; part.first_row < job.rows; part.first_row += Dot::kRows) {
        part.rows = job.rows - part.first_row;
        tile<Dot::kRows, kLines>(job, part, Unpacked(buffer, upcoming, step));
        upcoming += part.groups * step;
      }
    }
  }

  template <Index kLines>
  static void multiply_in_groups_of(const NibbleProduct& job) {
    if (job.rows > Dot::kFewRows) return multiply_many_rows<kLines>(job);
    tile<Dot::kFewRows, kLines>(job, {0, job.rows, 0, job.groups}, Packed(job));
  }

  static void multiply(const NibbleProduct& job) {
    if (job.lines_per_group == kUsualLines) return multiply_in_groups_of<kUsualLines>(job);
    multiply_in_groups_of<kAnyLines>(job);
  }

  static constexpr NibbleKernel kNibbles{multiply, Dot::kHasShortSums};
};

/// The product in plain C++, at any width: the portable kernel, and in tests a stand-in for others.
template <int kLanes, int kTileRows, int kTileVectors, bool kShort>
struct PlainNibbleDot {
  using Ints = Lanes<std::int32_t, kLanes>;
  using Floats = Lanes<float, kLanes>;
  static constexpr int kRows = kTileRows;
  static constexpr int kVectors = kTileVectors;
  static constexpr int kFewRows = 1;
  static constexpr bool kHasShortSums = kShort;
  static constexpr int kLeftOffset = 0;

  static Ints add(Ints sums, Ints left, Ints right) {
    const auto codes = reinterpret_cast<Words>(left);
    const auto weights = reinterpret_cast<Words>(right);
    const Words pairs = (codes & 0xff) * high_byte(weights << 8) + (codes >> 8) * high_byte(weights);
    if constexpr (kShort) return reinterpret_cast<Ints>(reinterpret_cast<Words>(sums) + pairs);
    return sums + add_halves(reinterpret_cast<Ints>(pairs));
  }
  static Ints widen(Ints sums) { return kShort ? add_halves(sums) : sums; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

 private:
  using Words = Lanes<std::uint16_t, 2 * kLanes>;

  // With its sign.
  static Words high_byte(Words words) {
    return reinterpret_cast<Words>(reinterpret_cast<Lanes<std::int16_t, 2 * kLanes>>(words) >> 8);
  }
  static Ints add_halves(Ints sums) { return (sums << 16 >> 16) + (sums >> 16); }
};

}  // namespace bitwright
