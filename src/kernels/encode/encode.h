// Encoding and decoding matrices in any format, with vector instructions. The bits are those of the reference
// routine (formats/encoded.h), which serves the formats that have no tuned path. They do not depend on the
// instruction set or on the threads.
#pragma once

#include "base/cpu.h"
#include "base/thread_pool.h"
#include "formats/encoded.h"

namespace bitwright {

/// For a columnwise copy, pass `source.transposed()`.
Encoded encode(ThreadPool& pool, const Format& format, const MatrixView& source,
               const EncodeSettings& settings = {});

/// Overwrites the parts of `target`, which must have been made for a source of this shape.
void encode_into(ThreadPool& pool, const MatrixView& source, Encoded& target,
                 const EncodeSettings& settings = {}, Isa isa = active_isa());

/// Writes a row's `columns` values of (element - zero point) * block scale, and returns its outer scale. A
/// rotation is not undone.
float decode_row(const Encoded& encoded, Index row, float* values, Isa isa = active_isa());

/// Writes [rows, columns] values, with their outer scales applied. A rotation is not undone.
void decode(ThreadPool& pool, const Encoded& encoded, float* values);

/// What `decode_row` gives for `x` encoded as a matrix of one row, without allocating. `y` has room for
/// `encoded_columns(format, n)` values, and may be `x`.
float round_row(const Format& format, const float* x, float* y, Index n, Isa isa = active_isa());

/// The greatest magnitude: NaN if any value is, and 0 if there are none.
float amax_of(ThreadPool& pool, const MatrixView& source);

}  // namespace bitwright
