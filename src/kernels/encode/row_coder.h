// Rows of float32 in one format: the tuned loops where they serve, and the reference's steps elsewhere.
#pragma once

#include <optional>

#include "kernels/encode/chunks.h"

namespace bitwright {

/// An outer scale, and the range from which it was chosen.
struct MeasuredScale {
  Range range;
  GroupScale scale;
};

class RowCoder {
 public:
  /// `format` must outlive this.
  RowCoder(const Format& format, Isa isa);

  /// Whether `prepare` changes anything.
  bool prepares() const { return format_.hadamard || format_.packer > Packer::host || is_host_bf16(); }
  /// As `prepare_row`.
  void prepare(DType nominal, float* values, Index n) const;

  /// A range that gives the same outer scale and the same peak as `range_of`.
  Range range(const float* x, Index n) const;

  /// Encodes prepared rows, which are whole bands. `tensor` is for a format with one outer scale.
  void encode(const Band& rows, const MeasuredScale& tensor, const EncodeSettings& settings,
              Encoded& target) const;
  /// As `decode_row`.
  float decode(const Encoded& encoded, Index row, float* values) const;
  /// As `round_row`.
  float round(const float* x, float* y, Index n) const;

 private:
  bool is_host_bf16() const { return format_.packer == Packer::host && !format_.has_blocks(); }

  void apply_packer(const float* x, float* y, Index n) const;
  void cast(const float* x, std::byte* codes, Index n) const;
  bool choose_scales(const Chunk& chunk, const GroupScale& outer, ChunkScales& scales) const;
  void load_scales(const Encoded& encoded, Index row, Index first, Index n, ChunkScales& scales) const;
  bool joins_rows(const Band& rows, Index columns) const;
  bool encode_chunks(const Band& band, Index length, const MeasuredScale& outer, std::uint64_t draw,
                     Encoded& target) const;
  void decode_chunks(const Encoded& encoded, Index row, float* values) const;
  float round_chunks(const float* x, float* y, Index n) const;

  const Format& format_;
  Isa isa_;
  const ChunkKernels& kernels_;
  bool is_cast_;                  // f32, tf32, f16 or bf16, rounded to nearest
  std::optional<Coding> coding_;  // for a scaled format that the loops serve
};

}  // namespace bitwright
