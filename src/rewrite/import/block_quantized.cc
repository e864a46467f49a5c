// ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale and a zero point for each block.
#include <algorithm>

#include "rewrite/import/expand.h"
#include "rewrite/import/import.h"

namespace bitwright::importing {
namespace {

constexpr Index kInt8AccuracyLevel = 4;

// Code `i` of a run of packed codes, whose low bits come first.
std::uint8_t code_at(const std::uint8_t* bytes, Index i, Index bits) {
  return (bytes[i * bits / 8] >> (i * bits % 8)) & ((1U << bits) - 1);
}

std::uint8_t* bytes_of(Tensor& tensor) { return reinterpret_cast<std::uint8_t*>(tensor.bytes()); }

Index read_bits(Builder& b) {
  const auto bits = b.attributes.get<Index>("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("bits = {} is not supported; use 2, 4 or 8", bits);
  return bits;
}

Index require_size(const std::string& key, Index size) {
  if (size < 1 || size > kAnyNumber) fail("{} = {} is out of range", key, size);
  return size;
}

Constant require_constant(const Value& value) {
  if (value.constant() == nullptr) fail("\"{}\" must be a constant", value.name);
  return *value.constant();
}

void require_count(const Value& value, Index count) {
  const Index found = require_constant(value).size();
  if (found != count) fail("\"{}\" must have {} elements, found {}", value.name, count, found);
}

// The block that each of `count` values lies in.
Value block_numbers(Builder& b, Index count, Index block_size) {
  return count_up(b.ints({count})) / b.integer(block_size);
}

// `packed` has a row of `row_bytes` for each column of the result, which is uint4, or uint8 for 8 bits.
Value transpose_codes(const Value& packed, Index row_bytes, Index bits, Index rows, Index columns) {
  require_count(packed, columns * row_bytes);
  if (packed.dtype() != DType::u8)
    fail("\"{}\" must be uint8, found {}", packed.name, dtype_name(packed.dtype()));
  const TensorType type{bits == 8 ? DType::u8 : DType::u4, {rows, columns}};
  const auto make = [=, source = require_constant(packed)] {
    constexpr Index kBand = 64;  // source rows that stay in the cache together
    Tensor from = source.load();
    Tensor to(type.dtype, type.shape);
    std::fill_n(to.bytes(), to.byte_size(), std::byte{0});
    const Index stored_bits = dtype_bits(type.dtype);
    const std::uint8_t* const in = bytes_of(from);
    std::uint8_t* const out = bytes_of(to);
    for (Index band = 0; band < columns; band += kBand) {
      for (Index row = 0; row < rows; ++row) {
        for (Index column = band; column < std::min(band + kBand, columns); ++column) {
          const auto bit = static_cast<std::size_t>((row * columns + column) * stored_bits);
          out[bit / 8] |= code_at(in + column * row_bytes, row, bits) << (bit % 8);
        }
      }
    }
    return to;
  };
  return packed.builder->constant({type, make}, packed.name);
}

// The zero point of codes that have none is the middle of their range.
Value middle_codes(Builder& b, Index bits, const Shape& shape) {
  const TensorType type{bits == 8 ? DType::u8 : DType::u4, shape};
  return b.constant({type, [=] {
                       Tensor codes(type.dtype, type.shape);
                       const int middle = 1 << (bits - 1);
                       std::fill_n(bytes_of(codes), codes.byte_size(),
                                   bits == 8 ? middle : middle << 4 | middle);
                       return codes;
                     }});
}

// The weight is [N, blocks, bytes of a block], and its scales and zero points are [N, blocks].
void matmul_nbits(Builder& b) {
  if (b.attributes.flag("weight_prepacked")) fail("weights that are packed for a GPU are not supported");
  const Index bits = read_bits(b);
  const Index k = require_size("K", b.attributes.require<Index>("K"));
  const Index n = require_size("N", b.attributes.require<Index>("N"));
  const Index block_size = require_size("block_size", b.attributes.require<Index>("block_size"));
  if (block_size * bits % 8 != 0) fail("a block of {} values does not fill whole bytes", block_size);
  const Index blocks = ceil_div(k, block_size);
  const auto by_block = [&](const Value& x) { return transpose(reshape(x, {n, blocks}), {1, 0}); };

  const Value codes = transpose_codes(b.input(1), blocks * block_size * bits / 8, bits, k, n);
  const Value scales = by_block(b.input(2));
  const Value given = b.optional_input(3);
  const bool has_real_zeros = given && given.dtype() != DType::u8;
  Value zeros = has_real_zeros ? by_block(given) : middle_codes(b, bits, {blocks, n});
  if (given && !has_real_zeros) zeros = transpose_codes(given, ceil_div(blocks * bits, 8), bits, blocks, n);

  Value weight;
  if (const Value order = b.optional_input(4); order || has_real_zeros) {  // beyond DequantizeLinear
    const Value block = order ? slice(order, 0, 0, k) : block_numbers(b, k, block_size);
    weight = (cast(codes, DType::f32) - apply("Gather", {cast(zeros, DType::f32), block})) *
             apply("Gather", {scales, block});
  } else {
    weight =
        apply("DequantizeLinear", {codes, scales, zeros}, {{"axis", Index{0}}, {"block_size", block_size}});
  }
  const Value product = apply("MatMul", {b.input(0), weight});
  // The level is the least precision that will do, and float32 meets every level.
  if (b.attributes.get<Index>("accuracy_level", 0) == kInt8AccuracyLevel) {
    b.annotate(product, kActivationsKey, "int8");
  }
  b.output(0, product + b.optional_input(5));
}

struct Packing {
  Index bits;
  bool is_signed;

  Index per_byte() const { return 8 / bits; }
  DType widened() const { return is_signed ? DType::i8 : DType::u8; }
  std::uint8_t widen(std::uint8_t code) const { return is_signed && code >= 8 ? code - 16 : code; }
};

// A byte for each code. `source` has `rows` runs of codes, each padded to whole bytes.
Constant widen_codes(const Constant& source, Packing packing, Index rows, const Shape& shape) {
  const Index length = element_count(shape) / std::max<Index>(rows, 1);
  const Index row_bytes = ceil_div(length, packing.per_byte());
  if (std::cmp_not_equal(byte_size(source.dtype(), source.size()), rows * row_bytes)) {
    fail("codes of shape {} do not fit {}", to_string(source.shape()), to_string(shape));
  }
  return {{packing.widened(), shape}, [=] {
            Tensor from = source.load();
            Tensor to(packing.widened(), shape);
            for (Index i = 0; i < to.size(); ++i) {
              const std::uint8_t* const row = bytes_of(from) + i / length * row_bytes;
              bytes_of(to)[i] = packing.widen(code_at(row, i % length, packing.bits));
            }
            return to;
          }};
}

// Gather takes no 4-bit type, so it picks bytes, and a table gives the codes in each.
Value gather_packed(const Value& data, Packing packing, const Shape& shape,
                    FunctionRef<Value(const Value&)> gather) {
  Builder& b = *data.builder;
  Shape byte_shape = shape;
  byte_shape.back() /= packing.per_byte();
  const auto as_bytes = [byte_shape, source = require_constant(data)] {
    const auto codes = std::make_shared<const Tensor>(source.load());
    return Tensor(DType::u8, byte_shape, codes->bytes(), codes);
  };
  Value rows = gather(b.constant({{DType::u8, byte_shape}, as_bytes}, data.name));
  if (packing.bits == 8) return rows;
  Tensor all_bytes(DType::u8, {256});
  for (int i = 0; i < 256; ++i) bytes_of(all_bytes)[i] = i;
  const Value table = b.constant(widen_codes(all_bytes, packing, 256, {256, packing.per_byte()}));
  const Value merged = concat({apply("Shape", {rows}, {{"end", Index{-1}}}), b.ints({shape.back()})}, 0);
  return apply("Reshape", {apply("Gather", {table, cast(rows, DType::i32)}), merged},
               {{"allowzero", Index{1}}});
}

// The data is int4 or uint4, or else uint8 with its last axis packed.
void gather_block_quantized(Builder& b) {
  const Value data = b.input(0);
  const DType dtype = require_constant(data).dtype();
  if (dtype != DType::u8 && dtype != DType::u4 && dtype != DType::i4) {
    fail("data of type {} is not supported", dtype_name(dtype));
  }
  const Index bits = read_bits(b);
  const Packing packing{dtype == DType::u8 ? bits : 4, dtype == DType::i4};
  Shape shape = require_constant(data).shape();
  const Index rank = rank_of(shape);
  const Index gather_axis = normalize_axis(b.attributes.get<Index>("gather_axis", 0), rank);
  const Index block_axis = normalize_axis(b.attributes.get<Index>("quantize_axis", 1), rank);
  const Index block_size = require_size("block_size", b.attributes.get<Index>("block_size", 128));
  if (dtype == DType::u8) shape.back() *= packing.per_byte();
  Shape scale_shape = shape;
  scale_shape[block_axis] = ceil_div(shape[block_axis], block_size);
  require_count(b.input(2), element_count(scale_shape));

  const Value indices = b.input(1);
  const auto gather = [&](const Value& x) { return apply("Gather", {x, indices}, {{"axis", gather_axis}}); };
  // The scale or zero point of each gathered value.
  const auto spread = [&](const Value& x) {
    const Value block = block_numbers(b, shape[block_axis], block_size);
    if (block_axis == gather_axis)
      return apply("Gather", {x, apply("Gather", {block, indices})}, {{"axis", gather_axis}});
    return apply("Gather", {gather(x), block},
                 {{"axis", block_axis < gather_axis ? block_axis : block_axis - rank}});
  };
  const auto widen = [&](const Value& x, const Shape& sizes) {
    const Index rows = dtype == DType::u8 ? element_count(sizes, 0, rank - 1) : 1;
    return b.constant(widen_codes(require_constant(x), packing, rows, sizes), x.name);
  };
  const bool picks_bytes = gather_axis != rank - 1 && shape.back() % packing.per_byte() == 0;
  Value codes = cast(picks_bytes ? gather_packed(data, packing, shape, gather) : gather(widen(data, shape)),
                     DType::f32);
  if (const Value zeros = b.optional_input(3)) {
    codes = codes - cast(spread(widen(zeros, scale_shape)), DType::f32);
  } else if (dtype == DType::u8) {
    codes = codes - b.constant(Constant::scalar(static_cast<float>(1 << (bits - 1))));
  }
  b.output(0, codes * spread(b.input(2)));
}

}  // namespace

std::vector<Expansion> block_quantized_expansions() {
  return {
      {kMicrosoft, "GatherBlockQuantized", gather_block_quantized},
      {kMicrosoft, "MatMulNBits", matmul_nbits},
  };
}

}  // namespace bitwright::importing
