// The vector loops of the tuned encoders. A row is cut into chunks that stay in the first cache while they
// pass from one loop to the next: scales, then codes of a byte each, then packing.
#pragma once

#include "base/cpu.h"
#include "formats/steps.h"

namespace bitwright {

inline constexpr Index kChunk = 4096;
inline constexpr Index kLeastTunedBlock = 16;
inline constexpr Index kChunkBlocks = kChunk / kLeastTunedBlock;

/// A scaled format, with what the loops need of it worked out once.
struct Coding {
  explicit Coding(const Format& source);

  /// Whether the loops serve the format: codes of at most 8 bits or int16, and blocks that divide a chunk.
  static bool serves(const Format& format);

  Index blocks_in(Index n) const { return (n + (Index{1} << block_shift) - 1) >> block_shift; }

  const Format& format;
  float largest;    ///< element
  int block_shift;  ///< log2 of the block's length. Without blocks, a chunk is one block
  CodeRange codes;  ///< of an integer element
  float unit;       ///< what one step of an integer element is worth
};

/// `GroupScale` for each block of a chunk. A block float's multiplier and scale are its exponent field, in
/// its place among a float's bits.
struct alignas(64) ChunkScales {
  float multipliers[kChunkBlocks];
  float scales[kChunkBlocks];
  std::int32_t zero_points[kChunkBlocks];  ///< for integer elements only
  std::uint8_t bytes[kChunkBlocks];
};

/// At most `kChunk` columns of the rows that share their block scales.
struct Chunk {
  const float* values;
  Index columns;
  Index rows = 1;
  Index stride = 0;
};

struct ChunkKernels {
  /// The greatest magnitude of any number of values, or a NaN.
  float (*peak)(const float* x, Index n);

  /// `read_row` for each row of a source whose rows are runs in memory.
  void (*widen)(const MatrixView& source, float* y, Index y_stride);
  /// Rounds to float16 or bfloat16.
  void (*narrow)(const float* x, DType dtype, std::uint16_t* codes, Index n);

  /// `rotate_row`, with each NaN made positive.
  void (*rotate)(float* values, Index n);
  /// Rounds to a type that has float32's exponent, such as bfloat16, and keeps the result as float32.
  void (*round_mantissa)(const float* x, int mantissa_bits, float* y, Index n);
  /// The first stage of the device's packer. The `dev16` paths need bfloat16 values.
  void (*pack_first_stage)(const Format& format, const float* x, float* y, Index n);

  /// For every scale but an integer's float32 by a rule other than the usual symmetric one. Leaves out the
  /// zero points. Returns false, and nothing of use, if a value is not finite; block floats never do.
  bool (*choose_scales)(const Coding& coding, const Chunk& chunk, float outer_multiplier,
                        ChunkScales& scales);
  /// Fills `scales.scales` from stored bytes.
  void (*decode_scales)(const Coding& coding, const std::uint8_t* bytes, Index blocks, ChunkScales& scales);

  /// A code takes a byte, or two if it has 16 bits. `random_key` is that of a row that starts at `x`.
  void (*encode)(const Coding& coding, const float* x, const ChunkScales& scales, std::uint32_t random_key,
                 std::uint8_t* codes, Index n);
  void (*decode)(const Coding& coding, const std::uint8_t* codes, const ChunkScales& scales, float* y,
                 Index n);
  /// Decodes what `encode` would give, rounding to nearest.
  void (*round)(const Coding& coding, const float* x, const ChunkScales& scales, float* y, Index n);

  /// Between codes of a byte each and a stream of narrower ones. `codes` has room for a whole chunk, and
  /// what lies past its first `n` may be overwritten.
  void (*pack)(std::uint8_t* codes, int bits, std::uint8_t* packed, Index n);
  void (*unpack)(const std::uint8_t* packed, int bits, std::uint8_t* codes, Index n);
};

const ChunkKernels& chunk_kernels(Isa isa);

}  // namespace bitwright
