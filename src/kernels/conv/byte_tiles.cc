#include "kernels/conv/byte_tiles.h"

#include <algorithm>
#include <new>

#include "kernels/prefetch.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/conv/byte_tiles.cc"
#include <hwy/foreach_target.h>

#include "kernels/conv/requantize-inl.h"
#include "kernels/gemm/byte_dot-inl.h"

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr Index kWidth = kPanelVectors * kLanes;
constexpr Index kVectorBytes = kLanes * kLaneBytes;

// A narrow panel takes more rows, or its additions would wait on one another.
constexpr int most_rows(int vectors) { return 2 * vectors <= kPanelVectors ? 8 : 6; }

HWY_INLINE Ints load_lanes(const std::byte* source) {
  return hn::BitCast(kInts, hn::LoadU(kCodes, reinterpret_cast<const std::uint8_t*>(source)));
}

// Brings the upcoming weights into the second-level cache, a little at each step.
struct Lookahead {
  HWY_INLINE void advance() {
    prefetch_at(address);
    address += step;
  }

  std::uintptr_t address;  // not a pointer, as it may run past the end
  Index step;
};

// `codes(row, v)` gives the left operand of one vector of sums.
template <int kRows, int kVectors, class Codes>
HWY_INLINE void add_step(Sum (&sums)[kRows][kVectors], const std::byte* panel, const Codes& codes) {
  Ints weights[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) weights[v] = load_lanes(panel + v * kVectorBytes);
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) add_dot(sums[row][v], codes(row, v), weights[v]);
  }
}

// These loops must look as if they might not run. If not, GCC keeps two copies of each sum.
template <int kRows, int kVectors>
HWY_INLINE void add_products(const PieceRows& left, Index first, const std::byte* panel, Lookahead& lookahead,
                             Sum (&sums)[kRows][kVectors]) {
  const std::byte* const* starts = left.starts + first;
  const Index bytes = left.steps * kLaneBytes;
  for (Index pieces = left.pieces; pieces > 0; --pieces, starts += left.stride) {
    const std::byte* rows[kRows];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) rows[row] = starts[row];
    for (Index k = 0; k < bytes; k += kLaneBytes, panel += kVectors * kVectorBytes) {
      lookahead.advance();
      asm("" : "+r"(panel), "+r"(lookahead.address));  // or GCC would work out where each loop leaves them
      add_step(sums, panel, [&](int row, int /*v*/) HWY_ATTR { return broadcast_lane(rows[row] + k); });
    }
  }
}

template <int kRows, int kVectors>
HWY_INLINE void add_products(const QuadRows& left, Index first, const std::byte* panel, Lookahead& /*unused*/,
                             Sum (&sums)[kRows][kVectors]) {
  const Index stride = left.stride;
  for (Index step = 0; step < left.steps; ++step, panel += kVectors * kVectorBytes) {
    const std::byte* quads = left.data + left.offsets[step] + first * stride;
    add_step(sums, panel, [&](int row, int v) HWY_ATTR {
      if (row > 0 && v == 0) quads += stride;
      asm("" : "+r"(quads));  // or each load would get an address register of its own
      return load_lanes(quads + v * kVectorBytes);
    });
  }
}

template <int kRows, int kVectors>
HWY_INLINE void store_sums(const Sum (&sums)[kRows][kVectors], std::int32_t* target) {
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(as_ints(sums[row][v]), target + row * kWidth + v * kLanes);
  }
}

// The rows [first, end) of the panel, in tiles of kRows.
template <int kRows, int kVectors, class Left>
[[gnu::flatten, gnu::noinline]] void run_tiles(const Left& left, const BytePanel& panel, Index first,
                                               Index end, Lookahead& shared_lookahead) {
  const auto* const recipe = reinterpret_cast<const Recipe*>(panel.recipe);
  Recipe::Place place;
  if (recipe != nullptr) place = recipe->place(panel.first_row + first, panel.first_column, panel.columns);
  Lookahead lookahead = shared_lookahead;
  for (; first < end; first += kRows) {
    Sum sums[kRows][kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Ints start = recipe != nullptr ? place.terms[v].start : hn::Zero(kInts);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) sums[row][v] = as_sum(start);
    }
    if (place.residual != nullptr) recipe->prefetch_residual<kRows>(place);
    add_products(left, first, panel.weights, lookahead, sums);
    if (recipe != nullptr) {
      recipe->write(sums, place);
    } else {
      store_sums(sums, reinterpret_cast<std::int32_t*>(panel.sums) + first * kWidth);
    }
  }
  shared_lookahead = lookahead;
}

HWY_INLINE Index count_steps(const PieceRows& left) { return left.pieces * left.steps; }
HWY_INLINE Index count_steps(const QuadRows& left) { return left.steps; }

template <class Left, int kVectors = kPanelVectors>
void multiply_panel(const Left& left, const BytePanel& panel) {
  if constexpr (kVectors > 1) {
    if (panel.columns <= (kVectors - 1) * kLanes) return multiply_panel<Left, kVectors - 1>(left, panel);
  }
  constexpr int kRows = most_rows(kVectors);
  Lookahead lookahead{reinterpret_cast<std::uintptr_t>(panel.weights), 0};
  if (!panel.upcoming.empty()) {
    const Index steps = ceil_div(panel.rows, kRows) * count_steps(left);
    lookahead = {reinterpret_cast<std::uintptr_t>(panel.upcoming.data()),
                 std::min<Index>(ceil_div(std::ssize(panel.upcoming), steps), 64)};
  }
  // A tile of one row waits on its own sums, so what is left is made up of fours and threes where it can be.
  const Index odd = panel.rows % kRows;
  const bool borrows = (odd == 1 || odd == 2 || odd == 5) && odd < panel.rows;
  Index done = panel.rows - odd - (borrows ? kRows : 0);
  if (done > 0) run_tiles<kRows, kVectors>(left, panel, 0, done, lookahead);
  for (Index rest = panel.rows - done, rows = 0; rest > 0; done += rows, rest -= rows) {
    rows = rest < 3 ? 1 : rest % 3 == 0 ? 3 : 4;
    const auto run = rows == 4   ? run_tiles<4, kVectors, Left>
                     : rows == 3 ? run_tiles<3, kVectors, Left>
                                 : run_tiles<1, kVectors, Left>;
    run(left, panel, done, done + rows, lookahead);
  }
}

// Interleaving works within 128-bit parts, so each part is first given every fourth lane.
HWY_INLINE Codes load_dealt(const std::byte* source) {
  return hn::BitCast(kCodes, permute_lanes(load_lanes(source), dealing_order<4>()));
}

[[gnu::flatten]] void interleave_lines(const std::byte* const* lines, Index count, std::byte* quads) {
  if (count < kVectorBytes) {
    for (Index i = 0; i < 4 * count; ++i) quads[i] = lines[i % 4][i / 4];
    return;
  }
  const std::array<const std::byte*, 4> sources = {lines[0], lines[1], lines[2], lines[3]};
  for (Index next = 0; next < count; next += kVectorBytes) {
    const Index i = std::min(next, count - kVectorBytes);  // the last vector overlaps the one before it
    const Codes a = load_dealt(sources[0] + i);
    const Codes b = load_dealt(sources[1] + i);
    const Codes c = load_dealt(sources[2] + i);
    const Codes d = load_dealt(sources[3] + i);
    const auto put = [&](Index half, Codes first_pairs, Codes second_pairs) HWY_ATTR {
      auto* const target = reinterpret_cast<std::int16_t*>(quads + 4 * i + 2 * half * kVectorBytes);
      const auto first = hn::BitCast(kWords, first_pairs);
      const auto second = hn::BitCast(kWords, second_pairs);
      hn::StoreU(hn::InterleaveLower(kWords, first, second), kWords, target);
      hn::StoreU(hn::InterleaveUpper(kWords, first, second), kWords, target + 2 * kLanes);
    };
    put(0, hn::InterleaveLower(kCodes, a, b), hn::InterleaveLower(kCodes, c, d));
    put(1, hn::InterleaveUpper(kCodes, a, b), hn::InterleaveUpper(kCodes, c, d));
  }
}

void make_recipe(const Epilogue& epilogue, Scaling input, const ColumnTerms& terms, Index columns,
                 std::byte* recipe) {
  new (recipe) Recipe(epilogue, input, terms, columns);
}

constexpr ByteKernels kKernels = {
    kLanes,          kWidth, sizeof(Recipe), make_recipe, multiply_panel<PieceRows>, multiply_panel<QuadRows>,
    interleave_lines};

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace bitwright {

bool ends_in_codes(const Epilogue& epilogue, Index columns) {
  const Activation::Kind activation = epilogue.activation.kind;
  return epilogue.output.dtype == DType::u8 && columns % kLaneBytes == 0 && !epilogue.gating &&
         epilogue.factor.data == nullptr &&
         (epilogue.residual.data == nullptr || epilogue.residual.dtype == DType::u8) &&
         (activation == Activation::Kind::identity || activation == Activation::Kind::clamp);
}

const ByteKernels* byte_kernels(Isa isa) {
  const ByteKernels* const wide = HWY_CHOOSE_AVX3(kKernels);
  const ByteKernels* const narrow = HWY_CHOOSE_AVX2(kKernels);
  return includes(isa, Isa::avx512_vnni) ? wide : includes(isa, Isa::avx_vnni) ? narrow : nullptr;
}

}  // namespace bitwright
#endif
