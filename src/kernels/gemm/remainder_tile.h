// The kernels of remainders.h, for one width of vector. An instruction set supplies a struct of this form:
//
//   struct Bytes {
//     using Vector = Lanes<std::uint32_t, 8>;
//     static Vector multiply_bytes(Vector unsigned_bytes, Vector signed_bytes);   // pairs, into 16 bits
//     static Vector multiply_words(Vector a, Vector b);                           // pairs, into 32 bits
//     static Vector interleave_low(Vector a, Vector b);     // bytes, within each 16; also interleave_high
//     static std::uint64_t sign_bits(Vector bytes);
//   };
//
// Include this where tile.h may be included, and remainders.h before the target pragma.
#pragma once

#include "kernels/gemm/remainders.h"
#include "kernels/gemm/tile.h"

namespace bitwright {

/// The empty asm pins each addition in its place. Left alone, GCC gathers the products of several steps
/// first, and runs out of registers.
template <class Vector>
[[gnu::always_inline]] inline Vector add_in_order(Vector sums, Vector products) {
  sums += products;
  asm volatile("" : "+v"(sums));
  return sums;
}

template <class Bytes>
class Remainders {
 public:
  using Vector = typename Bytes::Vector;

  static constexpr RemainderKernel kernel(const RemainderKernel* narrower = nullptr) {
    return {kBytes, trim, transpose_rows, multiply, narrower};
  }

  /// The product of trimmed weights, for `Tiles`: five instructions for two steps.
  template <int kTileRows, int kTileVectors>
  struct Dot {
    using Vector = typename Bytes::Vector;
    static constexpr int kRows = kTileRows;
    static constexpr int kVectors = kTileVectors;

    static Vector add(Vector sums, Vector left, Vector right) {
      return add_in_order(sums, widen(Bytes::multiply_bytes(left, right), kBothWords));
    }
    static Vector add_two(Vector sums, Vector left, Vector right, Vector next_left, Vector next_right) {
      const Vector quads =
          add_words(Bytes::multiply_bytes(left, right), Bytes::multiply_bytes(next_left, next_right));
      return add_in_order(sums, widen(quads, kBothWords));
    }
  };

 private:
  static constexpr Index kBytes = sizeof(Vector);
  static constexpr Index kPart = 16;  // bytes that are interleaved among themselves
  static constexpr std::uint32_t kEvenWords = 0x1, kOddWords = 0x10000, kBothWords = 0x10001;
  using Signed = Lanes<std::int8_t, kBytes>;
  using Words = Lanes<std::int16_t, kBytes / 2>;
  using Longs = Lanes<std::uint64_t, kBytes / 8>;

  static Vector add_words(Vector a, Vector b) {
    return reinterpret_cast<Vector>(reinterpret_cast<Words>(a) + reinterpret_cast<Words>(b));
  }
  static Vector widen(Vector words, std::uint32_t which) {
    return Bytes::multiply_words(words, which - Vector{});
  }

  /// Bytes past `count` are zero.
  static Vector load(const void* source, Index count = kBytes) {
    Vector vector{};
    if (count >= kBytes) {
      __builtin_memcpy(&vector, source, kBytes);
      return vector;
    }
    Vector part{};  // another variable, so that the usual case stays in a register
    __builtin_memcpy(&part, source, count);
    return part;
  }

  static void store(Vector vector, void* target, Index count = kBytes) {
    if (count >= kBytes) {
      __builtin_memcpy(target, &vector, kBytes);
      return;
    }
    const Vector part = vector;
    __builtin_memcpy(target, &part, count);
  }

  static Words greater(Words a, Words b) { return a > b ? a : b; }
  // A quad's weights lie in words 0 and 2, or 1 and 3, of its eight bytes. This swaps each pair.
  static Words partners(Words words) {
    const auto longs = reinterpret_cast<Longs>(words);
    return reinterpret_cast<Words>(longs >> 32 | longs << 32);
  }

  // Takes each quad's excess, as far as it can, from its largest magnitude, so that one remainder is nearly
  // always enough. `low` and `high` hold a word's two. Returns whether some quad is still unsafe.
  static bool take_excess(Words& low, Words& high) {
    const auto places = reinterpret_cast<Words>(std::uint64_t{0x0002000200000000} - Longs{});
    const Words low_key = low * 4 + places;  // no two of a quad are equal
    const Words high_key = high * 4 + places + 1;
    const Words largest_key = greater(greater(low_key, high_key), partners(greater(low_key, high_key)));
    const Words excess = greater(low + high + partners(low + high) - kLargestSafeWeights, Words{});
    const Words left_over = (largest_key >> 2) - excess;
    low = low_key == largest_key ? greater(left_over, Words{}) : low;
    high = high_key == largest_key ? greater(left_over, Words{}) : high;
    return (Bytes::sign_bits(reinterpret_cast<Vector>(left_over)) & 0xaaaaaaaaaaaaaaaa) != 0;
  }

  // The magnitude that each weight of one sign loses, as an unsigned byte.
  static Signed find_excess(Words weights, std::int16_t sign) {
    using Unsigned = Lanes<std::uint16_t, kBytes / 2>;
    const auto low_bytes = reinterpret_cast<Words>(reinterpret_cast<Unsigned>(weights) << 8) >> 8;
    const Words old_low = greater(low_bytes * sign, Words{});
    const Words old_high = greater((weights >> 8) * sign, Words{});
    Words low = old_low;
    Words high = old_high;
    while (take_excess(low, high)) {
    }
    return reinterpret_cast<Signed>(reinterpret_cast<Unsigned>(old_low - low) |
                                    reinterpret_cast<Unsigned>(old_high - high) << 8);
  }

  // Lists the bytes that are not zero. A few are written whether or not there are so many, which spares a
  // branch that could not be predicted.
  static Excess* list_excess(Signed magnitudes, Index first, Excess* next) {
    constexpr std::uint64_t kLast = std::uint64_t{1} << (kBytes - 1);
    std::uint64_t places = Bytes::sign_bits(reinterpret_cast<Vector>(magnitudes != 0));
    Excess* const end = next + __builtin_popcountll(places);
    do {
#pragma GCC unroll 3
      for (int i = 0; i < 3; ++i, places &= places - 1) {
        const int place = __builtin_ctzll(places | kLast);
        *next++ = {static_cast<std::uint16_t>(first + place), static_cast<std::uint8_t>(magnitudes[place])};
      }
    } while (places != 0);
    return end;
  }

  static Index trim(std::int8_t* weights, Index depth, int sign, Excess* excess) {
    using Codes = Lanes<std::uint8_t, kBytes>;
    Excess* next = excess;
    for (Index first = 0; first < depth; first += kBytes) {
      auto codes = reinterpret_cast<Codes>(load(weights + first, depth - first));
      const Signed lost = find_excess(reinterpret_cast<Words>(codes), static_cast<std::int16_t>(sign));
      codes = sign > 0 ? codes - reinterpret_cast<Codes>(lost) : codes + reinterpret_cast<Codes>(lost);
      store(reinterpret_cast<Vector>(codes), weights + first, depth - first);
      next = list_excess(lost, first, next);
    }
    return next - excess;
  }

  // The row whose codes lie at a byte of a part, such that `multiply` leaves the rows in their own order.
  static constexpr Index row_at(Index part, Index byte) {
    return (byte / 8 * 2 + byte % 2) * (kBytes / kLaneBytes) + part * 4 + byte % 8 / 2;
  }

  // Each part of the vectors holds a matrix of 16 by 16 bytes. Four perfect shuffles transpose it.
  [[gnu::always_inline]] static void transpose_parts(Vector (&vectors)[kPart]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      Vector mixed[kPart];
#pragma GCC unroll 8
      for (Index i = 0; i < kPart / 2; ++i) {
        mixed[2 * i] = Bytes::interleave_low(vectors[i], vectors[i + kPart / 2]);
        mixed[2 * i + 1] = Bytes::interleave_high(vectors[i], vectors[i + kPart / 2]);
      }
#pragma GCC unroll 16
      for (Index i = 0; i < kPart; ++i) vectors[i] = mixed[i];
    }
  }

  static void transpose_rows(const std::byte* left, Index stride, Index rows, Index depth,
                             std::byte* transposed) {
    // A part that holds no row is left unset: its sums are never read.
    for (Index part = 0; part < kBytes / kPart && row_at(part, 0) < rows; ++part) {
      for (Index first = 0; first < depth; first += kBytes) {
        Vector vectors[kPart];
#pragma GCC unroll 16
        for (Index i = 0; i < kPart; ++i) {
          const Index row = row_at(part, i) < rows ? row_at(part, i) : 0;
          vectors[i] = load(left + row * stride + first, depth - first);
        }
        transpose_parts(vectors);
        std::byte* const target = transposed + first * kBytes + part * kPart;
#pragma GCC unroll 64
        for (Index k = 0; k < kBytes; ++k) {
          __builtin_memcpy(target + k * kBytes,
                           reinterpret_cast<const std::byte*>(&vectors[k % kPart]) + k / kPart * kPart,
                           kPart);
        }
      }
    }
  }

  static void add_to(std::byte* place, Vector values) { store(load(place) + values, place); }

  static void multiply(const RemainderProduct& job) {
    constexpr Index kBundlesAhead = 64;
    constexpr Index kLine = 64;
    const std::byte* const left = job.left;
    std::byte* const all_sums = job.sums;
    const std::byte* upcoming = job.upcoming.data();
    const std::byte* const upcoming_end = upcoming + job.upcoming.size() / (2 * kLine) * (2 * kLine);
    for (const RemainderBundle& bundle : job.bundles) {
      prefetch_at(reinterpret_cast<std::uintptr_t>(&bundle) + kBundlesAhead * sizeof bundle);
      if (upcoming != upcoming_end) {
        prefetch_at(reinterpret_cast<std::uintptr_t>(upcoming));
        prefetch_at(reinterpret_cast<std::uintptr_t>(upcoming + kLine));
        upcoming += 2 * kLine;
      }
      Vector low{};
      Vector high{};
#pragma GCC unroll 4
      for (int i = 0; i < RemainderBundle::kSize; i += 2) {
        const Vector a = load(left + bundle.depths[i] * kBytes);
        const Vector b = load(left + bundle.depths[i + 1] * kBytes);
        std::int16_t pair = 0;
        __builtin_memcpy(&pair, &bundle.weights[i], sizeof pair);
        const auto weights = reinterpret_cast<Vector>(pair - Words{});
        low = add_words(low, Bytes::multiply_bytes(Bytes::interleave_low(a, b), weights));
        high = add_words(high, Bytes::multiply_bytes(Bytes::interleave_high(a, b), weights));
      }
      std::byte* const sums = all_sums + bundle.column * kBytes * kLaneBytes;
      add_to(sums, widen(low, kEvenWords));
      add_to(sums + kBytes, widen(low, kOddWords));
      add_to(sums + 2 * kBytes, widen(high, kEvenWords));
      add_to(sums + 3 * kBytes, widen(high, kOddWords));
    }
  }
};

}  // namespace bitwright
