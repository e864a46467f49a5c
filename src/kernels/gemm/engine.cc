#include "kernels/gemm/engine.h"

#include <algorithm>

#include "base/float_mode.h"
#include "kernels/encode/encode.h"
#include "kernels/gemm/engine_instructions.h"
#include "kernels/lines.h"

namespace bitwright {
namespace {

// Offsets in scratch memory, which starts with a piece of the rows.
struct ScratchParts {
  ScratchParts(const GemmKernel& kernel, Index rows, Index sums_stride)
      : panel(rows * kEngineRowStride * kFloatBytes),
        totals(panel + kEnginePiece * kernel.panel_width * kFloatBytes),
        sliced(totals + round_up(rows * sums_stride * kFloatBytes, kLine)),
        bytes(sliced + round_up(rows * kEnginePiece / kEngineTile * Index{sizeof(SlicedRow)}, kLine)) {}
  Index panel;
  Index totals;
  Index sliced;
  Index bytes;
};

// The depth is a run of segments, each padded with zeros to whole tiles. Only a split layer has several.
struct Segment {
  OperandPart activations;
  OperandPart weights;
  bool is_bias = false;  ///< a column of ones, by the bias
};

constexpr std::array<Segment, 1> kPlainSegments = {{{OperandPart::whole, OperandPart::whole}}};
constexpr std::array<Segment, 4> kSplitSegments = {{{OperandPart::high, OperandPart::high},
                                                    {OperandPart::high, OperandPart::low},
                                                    {OperandPart::low, OperandPart::high},
                                                    {OperandPart::whole, OperandPart::whole, true}}};

// Only the bits that some phase reads are kept, which is all that the approximate mode knows of the engine.
std::uint32_t weight_bits(const Arithmetic& arithmetic) {
  return unpacked_bits(arithmetic) & (arithmetic.phases() == 1 ? kLeadingWeightBits : kAllWeightBits);
}

std::uint32_t activation_bits(const Arithmetic& arithmetic) {
  return unpacked_bits(arithmetic) & (arithmetic.phases() <= 2 ? kLeadingActivationBits : kTf32Bits);
}

class BlockSum {
 public:
  BlockSum(const MatrixEngine& engine, const GemmKernel& kernel, const EngineBlock& block, std::byte* scratch)
      : arithmetic_(engine.arithmetic),
        output_(engine.output),
        kernel_(kernel),
        block_(block),
        instructions_(engine_instructions(kernel.isa)),
        tiles_(ceil_div(block.depth, kEngineTile)),
        adds_bias_(block.bias != nullptr && !arithmetic_.split) {
    const ScratchParts parts(kernel, block.rows, block.sums_stride);
    left_ = reinterpret_cast<float*>(scratch);
    panel_ = reinterpret_cast<float*>(scratch + parts.panel);
    totals_ = reinterpret_cast<float*>(scratch + parts.totals);
    sliced_ = reinterpret_cast<SlicedRow*>(scratch + parts.sliced);
  }

  void run() const {
    const Index depth = (arithmetic_.split ? 3 * tiles_ + 1 : tiles_) * kEngineTile;
    clear(block_.sums);
    if (arithmetic_.approximate) {
      sum_approximately(depth);
    } else {
      sum_k_blocks(depth);
    }
    for_each_row([&](float* sums, float*) {
      if (adds_bias_) instructions_.add_bias(arithmetic_, block_.bias, sums, block_.columns);
      pack_results(output_, sums, block_.columns, kernel_.isa);
    });
  }

 private:
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    for (Index row = 0; row < block_.rows; ++row)
      visit(block_.sums + row * block_.sums_stride, totals_ + row * block_.sums_stride);
  }

  void clear(float* sums) const {
    for (Index row = 0; row < block_.rows; ++row)
      std::fill_n(sums + row * block_.sums_stride, round_up(block_.columns, 16), 0.0F);
  }

  // Float sums, rounded once to the accumulator's format.
  void sum_approximately(Index depth) const {
    add_steps(0, depth);
    if (arithmetic_.has_f32_accumulator()) return;
    for_each_row([&](float* sums, float*) {
      instructions_.unpack(sums, OperandPart::high, kBf16Bits, sums, block_.columns);
    });
  }

  void sum_k_blocks(Index depth) const {
    const Index size = arithmetic_.k_block > 0 ? arithmetic_.k_block : std::max(depth, kEngineTile);
    const Index blocks = ceil_div(depth, size);
    const Index in_l1 = arithmetic_.blocks_added_in_l1(blocks, adds_bias_);
    for (Index i = 0; i < blocks; ++i) {
      add_steps(i * size, std::min((i + 1) * size, depth));
      const bool is_last = i + 1 == blocks;
      if (i < in_l1) {
        add_to_l1(i == 0, i + 1 == in_l1);
      } else if (!is_last || adds_bias_) {
        spill();
      }
      if (!is_last && i + 1 >= in_l1) reload();
    }
  }

  // Dst starts again from zero, or after the last of these blocks from the total.
  void add_to_l1(bool is_first, bool is_last) const {
    if (is_first && is_last) return;
    for_each_row([&](float* sums, float* totals) {
      if (is_first) {
        std::copy_n(sums, block_.columns, totals);
      } else {
        instructions_.add_in_l1(arithmetic_, sums, totals, block_.columns);
      }
      if (is_last) std::copy_n(totals, block_.columns, sums);
    });
    if (!is_last) clear(block_.sums);
  }

  void spill() const {
    if (arithmetic_.has_f32_accumulator() || !output_.has_blocks()) return;
    Format spilled = output_;
    spilled.packer = Packer::none;
    for_each_row([&](float* sums, float*) { pack_results(spilled, sums, block_.columns, kernel_.isa); });
  }

  void reload() const {
    if (!arithmetic_.reloads_tf32) return;
    for_each_row([&](float* sums, float*) {
      instructions_.unpack(sums, OperandPart::whole, kTf32Bits, sums, block_.columns);
    });
  }

  // Both ends count through the padded segments, and are whole tiles.
  void add_steps(Index begin, Index end) const {
    const Index length = tiles_ * kEngineTile;
    while (begin < end) {
      const Index index = begin >= 3 * length ? 3 : begin / length;
      const Segment& segment = arithmetic_.split ? kSplitSegments[index] : kPlainSegments[0];
      const Index first = begin - index * length;
      const Index left = segment.is_bias ? 1 : block_.depth - first;
      const Index steps = std::min({end - begin, kEnginePiece - first % kEnginePiece, left});
      add_piece(segment, first, steps);
      begin += round_up(steps, kEngineTile);
    }
  }

  void add_piece(const Segment& segment, Index first, Index steps) const {
    const Index width = kernel_.panel_width;
    const Index tiles = ceil_div(steps, kEngineTile);
    unpack_rows(segment, first, steps);
    for (Index column = 0; column < block_.columns; column += width) {
      const Index columns = std::min(width, block_.columns - column);
      const EnginePanel panel = panel_of(segment, column, first, steps);
      if (arithmetic_.approximate) {
        kernel_.multiply({reinterpret_cast<const std::byte*>(left_), kEngineRowStride * kFloatBytes,
                          block_.rows, reinterpret_cast<const std::byte*>(panel.values), columns, steps,
                          reinterpret_cast<std::byte*>(block_.sums + column),
                          block_.sums_stride * kFloatBytes, true, panel.upcoming});
      } else {
        instructions_.multiply(arithmetic_, {left_, sliced_, block_.rows, panel.values, width, columns, tiles,
                                             block_.sums + column, block_.sums_stride});
      }
    }
  }

  void unpack_rows(const Segment& segment, Index first, Index steps) const {
    const std::uint32_t mask = activation_bits(arithmetic_);
    for (Index row = 0; row < block_.rows; ++row) {
      float* const values = left_ + row * kEngineRowStride;
      if (segment.is_bias) {
        values[0] = 1;
      } else {
        instructions_.unpack(block_.left + row * block_.left_stride + first, segment.activations, mask,
                             values, steps);
      }
      if (arithmetic_.approximate) continue;
      std::fill(values + steps, values + round_up(steps, kEngineTile), 0.0F);
      for (Index tile = 0; tile * kEngineTile < steps; ++tile)
        instructions_.slice(values + tile * kEngineTile, sliced_[tile * block_.rows + row]);
    }
  }

  // The weights are read in place, unless they must be split or padded.
  EnginePanel panel_of(const Segment& segment, Index column, Index first, Index steps) const {
    const Index width = kernel_.panel_width;
    EnginePanel source{};
    Index count = steps * width;
    if (segment.is_bias) {
      count = block_.bias != nullptr ? std::min(width, block_.columns - column) : 0;
      if (count > 0) source.values = block_.bias + column;
    } else {
      source = block_.weights(column / width, first, steps);
    }
    if (!arithmetic_.split && steps % kEngineTile == 0) return source;
    instructions_.unpack(source.values, segment.weights, weight_bits(arithmetic_), panel_, count);
    std::fill(panel_ + count, panel_ + round_up(steps, kEngineTile) * width, 0.0F);
    return {panel_, source.upcoming};
  }

  const Arithmetic& arithmetic_;
  const Format& output_;
  const GemmKernel& kernel_;
  const EngineBlock& block_;
  const EngineInstructions& instructions_;
  Index tiles_;
  bool adds_bias_;  // after the sum, where a split layer has it inside
  float* left_ = nullptr;
  float* panel_ = nullptr;
  float* totals_ = nullptr;  // L1, laid out as the sums are
  SlicedRow* sliced_ = nullptr;
};

}  // namespace

// A split layer's halves are made of all the bits, and truncated as they are used.
void truncate_weights(const Arithmetic& arithmetic, std::span<float> weights) {
  if (arithmetic.split) return;
  engine_instructions(active_isa())
      .unpack(weights.data(), OperandPart::whole, weight_bits(arithmetic), weights.data(),
              std::ssize(weights));
}

std::size_t engine_scratch_bytes(const GemmKernel& kernel, Index rows, Index sums_stride) {
  return ScratchParts(kernel, rows, sums_stride).bytes;
}

void sum_on_engine(const MatrixEngine& engine, const GemmKernel& kernel, const EngineBlock& block,
                   std::byte* scratch) {
  const FloatScope keeps_denormals;
  BlockSum(engine, kernel, block, scratch).run();
}

// The packer treats a bf16 accumulator's value as it would the same value in a float32 one.
void pack_results(Format format, float* values, Index n, Isa isa) {
  if (format.is_f32()) return;
  if (format.packer == Packer::none) format.packer = Packer::dev32;
  round_row(format, values, values, n, isa);
}

}  // namespace bitwright
