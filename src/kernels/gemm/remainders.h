// Exact byte products on x86 CPUs without VNNI.
//
// There, bytes are multiplied into 16-bit sums, and widening those costs as much again. So the kernel adds
// two steps before it widens, and a 16-bit sum takes a quad: the weights at offsets {0, 1, 4, 5} or
// {2, 3, 6, 7} of eight. That is exact for any rows if the quad's positive weights add up to at most 128, and
// its negative ones likewise. Packing trims the excess off the quads that pass this, about one in eight of a
// trained model's, and keeps it as a sparse matrix of remainders.
//
// A remainder belongs to one column, so its product has the rows along the vector, a byte each.
#pragma once

#include <array>
#include <vector>

#include "kernels/gemm/kernel.h"

namespace bitwright {

inline constexpr int kLargestSafeWeights = 128;  // 255 * 128 fits in 16 bits

/// Remainders of one column that are safe to add in 16 bits. Unused places have zero weights.
struct RemainderBundle {
  static constexpr int kSize = 8;

  std::array<std::uint16_t, kSize> depths;  ///< counted from the start of the sum
  std::array<std::int8_t, kSize> weights;
  std::uint16_t column;  ///< within its panel
};

/// The remainders' share of one panel's sums, for one group of rows.
struct RemainderProduct {
  const std::byte* left;  ///< as `transpose_rows` left it
  std::span<const RemainderBundle> bundles;
  std::byte* sums;                      ///< int32, [column][row of the group]; added to
  std::span<const std::byte> upcoming;  ///< fetched into the cache meanwhile
};

/// What one weight loses.
struct Excess {
  std::uint16_t depth;
  std::uint16_t magnitude;
};

struct RemainderKernel {
  Index group;  ///< of rows: the bytes in a vector
  /// Trims the weights of one sign, 1 or -1, and returns how many that was. `excess` has room for the depth
  /// and a group more.
  Index (*trim)(std::int8_t* weights, Index depth, int sign, Excess* excess);
  /// From up to a group of rows to [depth, rounded up to a group][row], with the rows in the kernel's order.
  void (*transpose_rows)(const std::byte* left, Index stride, Index rows, Index depth, std::byte* transposed);
  void (*multiply)(const RemainderProduct&);
  const RemainderKernel* narrower = nullptr;

  /// The cheapest for a block of this many rows.
  const RemainderKernel& for_rows(Index rows) const {
    return narrower != nullptr && rows <= narrower->group ? *narrower : *this;
  }
};

/// Trims columns one after another.
class Trimmer {
 public:
  explicit Trimmer(const RemainderKernel& kernel) : kernel_(kernel) {}

  /// `weights`, at most 65,536, are those of one sum. What they lose is appended to `bundles`.
  void trim(std::span<std::int8_t> weights, Index column, std::vector<RemainderBundle>& bundles);

 private:
  const RemainderKernel& kernel_;
  std::vector<Excess> positive_;
  std::vector<Excess> negative_;
};

}  // namespace bitwright
