#include "ops/packed_matrix.h"

#include <mutex>

#include "base/input_limits.h"
#include "formats/parts.h"
#include "formats/steps.h"
#include "kernels/encode/encode.h"
#include "ops/registry.h"
#include "ops/rounding.h"

namespace bitwright {
namespace {

using PackedTypes = std::array<std::optional<TensorType>, 4>;

// The narrowest that holds the element's codes.
DType zero_point_type(const Element& element) {
  const bool is_signed = element.kind == Element::Kind::signed_integer;
  if (element.bits <= 8) return is_signed ? DType::i8 : DType::u8;
  return is_signed ? DType::i16 : DType::u16;
}

// The sizes, with no parts yet.
Encoded outline_of(const PackedMatrix& matrix) {
  return {.format = matrix.format,
          .rows = matrix.rows,
          .columns = encoded_columns(matrix.format, matrix.columns)};
}

// A file has the parts that memory has, with whole codes and zero points in their own types.
PackedTypes packed_types(const PackedMatrix& matrix) {
  const Encoded outline = outline_of(matrix);
  PartTypes parts = part_types(outline);
  const DType whole = whole_code_type(matrix.format);
  if (whole != DType::undefined) parts.codes = {whole, {outline.rows, outline.columns}};
  if (parts.zero_points.dtype != DType::undefined)
    parts.zero_points.dtype = zero_point_type(matrix.format.element);
  const auto if_present = [](const TensorType& type) {
    return type.dtype != DType::undefined ? std::optional(type) : std::nullopt;
  };
  return {parts.codes, if_present(parts.block_scales), if_present(parts.zero_points),
          if_present(parts.outer_scales)};
}

Tensor with_type(const Tensor& values, DType dtype) {
  return compute("Cast", {values}, {{"to", static_cast<Index>(dtype)}});
}

// Whether a band of rows has the same encoding by itself as in the whole.
bool is_encoded_by_rows(const Format& format) {
  return format.block_rows() == 1 && (!format.has_outer_scale() || format.per == Grouping::row) &&
         format.rounding == CodeRounding::nearest;
}

Encoded encode_whole(const Format& format, const Tensor& values) {
  const Shape& shape = values.shape();
  ThreadPool pool(1);
  return encode(pool, format, MatrixView::dense(values.values<float>().data(), shape[0], shape[1]));
}

// The floats, which outweigh their codes, are never in memory all at once.
Encoded encode_in_bands(const Format& format, const Constant& matrix) {
  const Index rows = matrix.shape()[0];
  Encoded whole{.format = format, .rows = rows, .columns = encoded_columns(format, matrix.shape()[1])};
  matrix.for_each_band([&](Index first, const Tensor& values) {
    const Encoded band = encode_whole(format, values);
    for (const auto part : {&Encoded::codes, &Encoded::block_scales, &Encoded::outer_scales, &Encoded::amax,
                            &Encoded::zero_points}) {
      const Tensor& some = band.*part;
      if (some.dtype() == DType::undefined) continue;
      Shape shape = some.shape();
      shape[0] = rows;
      if (first == 0) whole.*part = Tensor(some.dtype(), shape);
      std::copy_n(some.bytes(), some.byte_size(),
                  (whole.*part).bytes() + first * some.byte_size() / band.rows);
    }
  });
  return whole;
}

Tensor part_of(const std::shared_ptr<const Encoded>& encoded, PackedPart which, TensorType type) {
  if (which == kPackedZeroPoints) return with_type(encoded->zero_points, type.dtype);
  if (which == kPackedOuterScales) return encoded->outer_scales;
  if (which == kPackedScales) return encoded->block_scales;
  type.shape[0] = encoded->rows;
  return {type.dtype, type.shape, encoded->codes.bytes(), encoded};
}

// One encoding serves all the parts that are loaded while any of them is alive.
class SharedEncoding {
 public:
  SharedEncoding(Format format, Constant matrix) : format_(std::move(format)), matrix_(std::move(matrix)) {}

  bool has_rows() const { return matrix_.has_rows() && is_encoded_by_rows(format_); }

  std::shared_ptr<const Encoded> rows(Index first, Index count) const {
    return std::make_shared<const Encoded>(encode_whole(format_, matrix_.load_rows(first, count)));
  }

  std::shared_ptr<const Encoded> whole() {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const Encoded> encoded = in_use_.lock();
    if (encoded) return encoded;
    encoded = std::make_shared<const Encoded>(has_rows() ? encode_in_bands(format_, matrix_)
                                                         : encode_whole(format_, matrix_.load()));
    in_use_ = encoded;
    return encoded;
  }

 private:
  Format format_;
  Constant matrix_;
  std::mutex mutex_;
  std::weak_ptr<const Encoded> in_use_;
};

Constant permuted_constant(const Constant& source, const Shape& order) {
  return {{source.dtype(), permuted(source.shape(), order)},
          [source, order] { return compute("Transpose", {source.load()}, {{"perm", order}}); }};
}

// Signed or not, each code's low byte.
Tensor unpacked_codes(const Encoded& encoded, DType dtype) {
  const int bits = encoded.format.element.bits;
  const std::uint32_t sign = dtype == DType::i8 ? 1U << (bits - 1) : 0;
  const auto extended = [sign](std::uint32_t code) { return static_cast<std::byte>((code ^ sign) - sign); };
  const Index columns = encoded.columns;
  Tensor codes(dtype, {encoded.rows, columns});
  std::byte* next = codes.bytes();
  for (Index row = 0; row < encoded.rows; ++row) {
    const std::byte* const packed = encoded.codes.bytes() + row * encoded.row_bytes();
    const Index pairs = bits == 4 ? columns / 2 : 0;  // have a loop that the compiler vectorizes
    for (Index i = 0; i < pairs; ++i) {
      const auto pair = static_cast<std::uint8_t>(packed[i]);
      next[2 * i] = extended(pair & 15);
      next[2 * i + 1] = extended(pair >> 4);
    }
    for (Index i = 2 * pairs; i < columns; ++i) next[i] = extended(read_code(packed, i, bits));
    next += columns;
  }
  return codes;
}

// What one step of a code is worth, in each block of each row.
Tensor step_sizes(const Encoded& encoded) {
  const Format& format = encoded.format;
  const float unit = integer_unit(format);
  Tensor steps(DType::f32, encoded.block_scales.shape());
  for (Index i = 0; i < steps.size(); ++i) {
    const float scale = format.has_byte_scales()
                            ? decode_scale(format, encoded.block_scales.values<std::uint8_t>()[i])
                            : encoded.block_scales.values<float>()[i];
    steps.values<float>()[i] = unit * scale * encoded.outer_scale(i / steps.shape()[1]);
  }
  return steps;
}

}  // namespace

PackedMatrix PackedMatrix::of(const Format& format, const Constant& matrix) {
  PackedMatrix packed{format, matrix.shape().at(0), matrix.shape().at(1)};
  const auto encoding = std::make_shared<SharedEncoding>(format, matrix);
  const PackedTypes types = packed_types(packed);
  for (const PackedPart which : {kPackedCodes, kPackedScales, kPackedZeroPoints, kPackedOuterScales}) {
    const std::optional<TensorType>& type = types[which];
    if (!type) continue;
    Constant::Recipe recipe{[=, type = *type] { return part_of(encoding->whole(), which, type); }};
    if (encoding->has_rows()) {
      recipe.rows = [=, type = *type](Index first, Index count) {
        return part_of(encoding->rows(first, count), which, type);
      };
    }
    packed.parts[which] = Constant::from_recipe(*type, std::move(recipe));
  }
  return packed;
}

void PackedMatrix::check() const {
  constexpr std::array kNames = {"codes", "block scales", "zero points", "outer scales"};
  if (rows < 1 || columns < 1 || columns > kMostElements / rows)
    fail("no matrix has {} rows of {} values", rows, columns);
  const auto spelled = [](const std::optional<TensorType>& type) {
    return type ? to_string(*type) : "omitted";
  };
  const PackedTypes types = packed_types(*this);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::optional<Constant>& part = parts[i];
    const std::optional<TensorType> found = part ? std::optional(part->type()) : std::nullopt;
    if (found == types[i]) continue;
    fail("the {} of a {}x{} matrix in {} must be {}, but are {}", kNames[i], rows, columns, to_string(format),
         spelled(types[i]), spelled(found));
  }
}

Encoded PackedMatrix::load() const {
  const auto loaded = [&](PackedPart which) {
    const std::optional<Constant>& part = parts[which];
    return part ? part->load() : Tensor();
  };
  Encoded encoded = outline_of(*this);
  const auto codes = std::make_shared<const Tensor>(loaded(kPackedCodes));
  encoded.codes = Tensor(DType::u8, {rows, encoded.row_bytes()}, codes->bytes(), codes);
  encoded.block_scales = loaded(kPackedScales);
  encoded.outer_scales = loaded(kPackedOuterScales);
  if (parts[kPackedZeroPoints]) encoded.zero_points = with_type(loaded(kPackedZeroPoints), DType::i32);
  return encoded;
}

Constant PackedMatrix::decoded() const {
  return {{DType::f32, {rows, columns}}, [matrix = *this] {
            const Encoded encoded = matrix.load();
            Tensor values(DType::f32, {matrix.rows, matrix.columns});
            std::vector<float> padded(encoded.columns);
            for (Index row = 0; row < matrix.rows; ++row) {
              decode_whole_row(encoded, row, padded.data());
              std::copy_n(padded.begin(), matrix.columns, &values.values<float>()[row * matrix.columns]);
            }
            return values;
          }};
}

LayerWeights PackedMatrix::as_floats() const {
  if (!format.has_outer_scale() || format.hadamard) return {decoded()};
  const Constant values({DType::f32, {rows, columns}}, [matrix = *this] {
    const Encoded encoded = matrix.load();
    Tensor result(DType::f32, {matrix.rows, matrix.columns});
    for (Index row = 0; row < matrix.rows; ++row)
      decode_row(encoded, row, &result.values<float>()[row * matrix.columns]);
    return result;
  });
  const Constant scales({DType::f32, {rows}}, [matrix = *this] {
    const Encoded encoded = matrix.load();
    Tensor result(DType::f32, {matrix.rows});
    for (Index row = 0; row < matrix.rows; ++row) result.values<float>()[row] = encoded.outer_scale(row);
    return result;
  });
  return {values, 0, scales};
}

std::optional<LayerWeights> PackedMatrix::as_codes() const {
  const Element& element = format.element;
  if (!element.is_integer() || element.bits > 8 || format.hadamard || format.is_tiled) return std::nullopt;
  const DType dtype = zero_point_type(element);
  LayerWeights weights{Constant({dtype, {rows, columns}},
                                [matrix = *this, dtype] { return unpacked_codes(matrix.load(), dtype); }),
                       0, parts[kPackedOuterScales], parts[kPackedZeroPoints], format.block};
  if (format.has_blocks()) {
    weights.scales = Constant({DType::f32, {rows, ceil_div(columns, format.block)}},
                              [matrix = *this] { return step_sizes(matrix.load()); });
  }
  if (!weights.zero_points && dtype == DType::u8)
    weights.zero_points = Constant::scalar(static_cast<std::uint8_t>(middle_code(element)));
  return weights;
}

void decode_whole_row(const Encoded& encoded, Index row, float* values) {
  finish_row(encoded.format, decode_row(encoded, row, values), values, encoded.columns);
}

DType whole_code_type(const Format& format) {
  if (format.element.stored_bits() == 32) return DType::f32;
  const DType dtype = format.element;
  const bool is_whole = dtype == DType::i8 || dtype == DType::u8 || format.element.bits == 16;
  return is_whole ? dtype : DType::undefined;
}

bool has_blocks_along_outputs(const Format& format) {
  return format.scale_type == ScaleType::shared_exponent;
}

Constant weights_to_matrix(const Format& format, const Constant& weights) {
  const Shape& shape = weights.shape();
  const Index depth = weights.size() / shape[0];
  const Index taps = depth / shape[1];
  const Constant rows =
      (taps == 1 ? weights : permuted_constant(weights.reshaped({shape[0], shape[1], taps}), {0, 2, 1}))
          .reshaped({shape[0], depth});
  return has_blocks_along_outputs(format) ? permuted_constant(rows, {1, 0}) : rows;
}

Constant matrix_to_weights(const Format& format, const Constant& matrix, const Shape& shape) {
  const Constant rows = has_blocks_along_outputs(format) ? permuted_constant(matrix, {1, 0}) : matrix;
  const Index taps = element_count(shape, 2, rank_of(shape));
  return (taps == 1 ? rows : permuted_constant(rows.reshaped({shape[0], taps, shape[1]}), {0, 2, 1}))
      .reshaped(shape);
}

}  // namespace bitwright
