#include "quantize/export/functions_formats.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "formats/steps.h"
#include "ops/packed_matrix.h"
#include "ops/rounding.h"

namespace bitwright {
namespace {

constexpr float kLeastNormal = std::numeric_limits<float>::min();
constexpr float kMostFloat = std::numeric_limits<float>::max();
constexpr Index kToTheEnd = std::numeric_limits<Index>::max();

Term magnitude_of(const Term& x) { return formula("Abs", {x}); }
Term floor_of(const Term& x) { return formula("Floor", {x}); }
Term nearest_of(const Term& x) { return formula("Round", {x}); }
// Not Div, since ONNX Runtime turns (1 / x) * y into y / x.
Term inverse_of(const Term& x) { return formula("Reciprocal", {x}); }
Term clamped(const Term& x, float least, float most) { return at_most(at_least(x, least), most); }
Term greatest_over(const Term& x, const Shape& axes) { return formula("ReduceMax", {x, x.body->ints(axes)}); }
Term round_up_term(const Term& size, Index multiple) {
  const Term step = size.body->ints({multiple});
  return (size + size.body->ints({multiple - 1})) / step * step;
}

// The greatest power of two that is not above x >= 0, by Rump's "unit in the first place": with p digits and
// q = x * (2^(p-1) + 1), it is q - (q - q * 2^-p). A logarithm is wrong at some powers of two, and ONNX
// Runtime takes a factor of 1 - 2^-53 for 1.
template <class T>
Term first_place(const Term& x) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  const Term q = x * x.body->constant(Constant::scalar<T>(std::ldexp(T{1}, kDigits - 1) + 1));
  return q - (q - q * x.body->constant(Constant::scalar<T>(std::ldexp(T{1}, -kDigits))));
}

// In float64, so that it holds over all of float32's range.
Term power_below(const Term& x) {
  return cast_term(first_place<double>(cast_term(x, DType::f64)), DType::f32);
}

Term power_above(const Term& x) {
  const Term below = power_below(x);
  return formula("Where", {formula("Less", {below, x}), below * 2, x});
}

// The distance between the type's neighbouring values at this finite magnitude.
Term spacing_at(const Minifloat& type, const Term& magnitude) {
  const Term normal = at_least(magnitude, std::ldexp(1.0F, 1 - type.bias));
  return (type.exponent_bits < 8 ? first_place<float>(normal) : power_below(normal)) *
         std::ldexp(1.0F, -type.mantissa_bits);
}

// Casts would serve few types, and runtimes drop a pair of them.
Term round_to_minifloat(const Minifloat& type, const Term& x, bool saturate) {
  const float largest = largest_finite(type);
  const float limit = saturate ? largest : std::min(2 * largest, kMostFloat);
  const Term bounded = clamped(x, -limit, limit);
  const Term step = spacing_at(type, magnitude_of(bounded));
  Term rounded = nearest_of(bounded / step) * step;
  if (saturate || type.exponent_bits == 8) return rounded;  // those overflow as float32 does
  const Term overflows = formula("Greater", {magnitude_of(rounded), x.body->number(largest)});
  return formula("Where",
                 {overflows, rounded * (type.specials == SpecialValues::ieee ? INFINITY : NAN), rounded});
}

Term round_half_up(const Term& x) { return floor_of(x + x.body->number(0.5F)); }

Term flush_subnormals(const Term& magnitude) {
  FunctionBody& body = *magnitude.body;
  return formula("Where",
                 {formula("Less", {magnitude, body.number(kLeastNormal)}), body.number(0), magnitude});
}

// The magnitude that a Tenstorrent packer starts from: on the device, that of a bfloat16.
Term packer_magnitude(const Format& format, const Term& x) {
  Term magnitude = at_most(magnitude_of(x), kMostFloat);
  if (format.packer == Packer::host) return flush_subnormals(magnitude);
  if (format.packer == Packer::dev16 || format.packer == Packer::dev16_precise)
    magnitude = at_most(flush_subnormals(round_to_minifloat(kBfloat16, magnitude, false)), kMostFloat);
  const Term step = spacing_at(kBfloat16, magnitude);
  Term steps = format.has_blocks() ? floor_of(magnitude / step) : round_half_up(magnitude / step);
  if (format.has_blocks() && (format.packer == Packer::dev32 || format.packer == Packer::dev16))
    steps = formula("Ceil", {steps / 2}) * 2;
  return flush_subnormals(steps * step);
}

Term round_to_block_float(const Format& format, const Term& blocks) {
  const int bits = format.element.bits - 1;
  const Term magnitude = packer_magnitude(format, blocks);
  const Term power = at_least(power_below(greatest_over(magnitude, {-1})), kLeastNormal);
  const Term fraction = magnitude / power;  // below 2
  const Term codes = format.packer == Packer::host
                         ? at_most(nearest_of(floor_of(fraction * 0x1p23F) * std::ldexp(1.0F, bits - 24)),
                                   largest_element(format))
                         : floor_of(at_most(round_half_up(fraction * 64), 127) * std::ldexp(1.0F, bits - 7));
  return formula("Sign", {blocks}) * (codes * std::ldexp(1.0F, 1 - bits) * power);
}

Term round_each_alone(const Format& format, const Term& x) {
  if (format.is_f32()) return x;
  if (format.packer > Packer::host) return formula("Sign", {x}) * packer_magnitude(format, x);
  return round_to_minifloat(format.element.minifloat, x, format.element.bits <= 8);
}

// As GroupScale. The zero point is absent where it is the middle code.
struct ScaleTerms {
  Term multiplier;
  Term scale;
  Term zero_point;
};

ScaleTerms spell_float_scale(const Format& format, const Term& x, const Shape& axes) {
  FunctionBody& body = *x.body;
  if (format.element.is_integer()) {
    const auto [scale, zero_point] = spell_integer_scale(format, x, axes);
    return {inverse_of(scale), scale, format.scale_rule == ScaleRule::affine ? zero_point : Term()};
  }
  // Any multiplier serves a group of zeros.
  const Term peak = at_least(greatest_over(magnitude_of(x), axes), format.amax_epsilon);
  Term multiplier = clamped(body.number(largest_element(format)) / peak, kLeastNormal, kMostFloat);
  if (format.scale_type == ScaleType::power_of_two) multiplier = power_below(multiplier);
  return {multiplier, inverse_of(multiplier)};
}

ScaleTerms spell_e8m0_scale(const Format& format, const Term& peak) {
  const float largest = largest_element(format);
  const Term scale =
      format.scale_fit == ScaleFit::ceil
          ? power_above(clamped(peak * (1 / largest), 0x1p-127F, 0x1p127F))
          : clamped(power_below(peak) * std::ldexp(1.0F, -std::ilogb(largest)), 0x1p-127F, 0x1p127F);
  return {inverse_of(scale), scale};
}

// What one step of an integer element is worth.
float element_unit(const Format& format) {
  return format.scale_type == ScaleType::e8m0 ? std::ldexp(1.0F, 2 - format.element.bits) : 1;
}

// The element times `scale.scale`.
Term round_under(const Format& format, const Term& x, const ScaleTerms& scale) {
  const Term scaled = x * scale.multiplier;
  if (format.element.is_float())
    return round_to_minifloat(format.element.minifloat, scaled, true) * scale.scale;
  const CodeRange codes = code_range(format);
  const auto bound = [&](std::int32_t code) {
    if (scale.zero_point) return x.body->number(static_cast<float>(code)) - scale.zero_point;
    return x.body->number(static_cast<float>(code - middle_code(format.element)));
  };
  const Term raised = formula("Max", {scaled / element_unit(format), bound(codes.lowest)});
  return nearest_of(formula("Min", {raised, bound(codes.highest)})) * element_unit(format) * scale.scale;
}

Term round_under_two_scales(const Format& format, const Term& blocks, const Shape& outer_axes) {
  FunctionBody& body = *blocks.body;
  const Term peaks = greatest_over(magnitude_of(blocks), {-1});
  const Term peak = greatest_over(peaks, outer_axes);
  const Term top = body.number(largest_finite(kE4m3) * largest_element(format));
  const Term ratio = top / peak;
  const Term outer_multiplier = at_most(ratio, kMostFloat);
  const Term outer_scale =
      formula("Where", {formula("IsInf", {ratio}), body.number(1 / kMostFloat), peak / top});
  const Term scale =
      round_to_minifloat(kE4m3, peaks * (outer_multiplier * (1 / largest_element(format))), true);
  const Term multiplier = at_most(inverse_of(scale * inverse_of(outer_multiplier)), kMostFloat);
  return round_under(format, blocks, {multiplier, scale}) * outer_scale;
}

// `blocks` is [images, lines, blocks, values]. Without blocks, a line is one.
Term round_blocks(const Format& format, const Term& blocks, const Shape& outer_axes) {
  if (!format.is_scaled()) return round_each_alone(format, blocks);
  switch (format.scale_type) {
    case ScaleType::shared_exponent:
      return round_to_block_float(format, blocks);
    case ScaleType::e4m3:
      return round_under_two_scales(format, blocks, outer_axes);
    case ScaleType::e8m0:
      return round_under(format, blocks, spell_e8m0_scale(format, greatest_over(magnitude_of(blocks), {-1})));
    default:
      return round_under(format, blocks,
                         spell_float_scale(format, blocks, format.has_blocks() ? Shape{-1} : outer_axes));
  }
}

// -1 for each of 16 places whose bit is set, and 1 for the others.
Term signs_of(FunctionBody& body, std::uint32_t bits) {
  std::vector<float> signs(16);
  for (std::size_t i = 0; i < signs.size(); ++i) signs[i] = (bits >> i & 1) != 0 ? -1.0F : 1.0F;
  return body.constant(Tensor::from({16}, signs));
}

// `rotate_row` or its inverse, along the last axis. A product by the matrix would sum in another order.
Term spell_rotation(const Term& x, bool is_inverse) {
  FunctionBody& body = *x.body;
  const Term sizes = formula("Shape", {x});
  const Term signs = signs_of(body, kHadamardSigns);
  Term runs = reshape_term(x, {product_of(sizes) / body.ints({16}), body.ints({16})}) / 4;
  if (!is_inverse) runs = runs * signs;
  for (Index distance = 1; distance < 16; distance *= 2) {
    Shape partners(16);
    std::uint32_t later = 0;
    for (Index i = 0; i < 16; ++i) {
      partners[i] = i ^ distance;
      if ((i & distance) != 0) later |= 1U << i;
    }
    const Term own = runs * signs_of(body, later);
    runs = formula("Gather", {runs, body.ints(partners)}, {{"axis", Index{1}}}) + own;
  }
  return reshape_term(is_inverse ? runs * signs : runs, {sizes});
}

// 0, 1, ... up to `count`, a vector of one int64.
Term positions_below(const Term& count) {
  FunctionBody& body = *count.body;
  return formula("Range", {body.constant(Constant::scalar<Index>(0)), formula("Squeeze", {count}),
                           body.constant(Constant::scalar<Index>(1))});
}

Term pick(const Term& matrix, const Term& positions, Index axis) {
  return formula("Gather", {matrix, positions}, {{"axis", axis}});
}

Term look_up_codes(const Term& codes, int bits, FunctionRef<float(std::uint32_t)> value_of) {
  std::vector<float> table(std::size_t{1} << bits);
  for (std::uint32_t code = 0; code < table.size(); ++code) table[code] = value_of(code);
  return pick(codes.body->constant(Tensor::from({std::ssize(table)}, table)), cast_term(codes, DType::i32),
              0);
}

// Each code of the rows' streams of bits, from the bytes that it can reach into.
Term unpack_codes(const Term& bytes, int bits, const Term& positions) {
  if (bits == 8) return bytes;
  FunctionBody& body = *bytes.body;
  const int reach = static_cast<int>(ceil_div(8 - std::gcd(bits, 8) + bits, 8));
  const DType type = reach == 1 ? DType::u8 : DType::u32;
  const auto typed = [&](Index value) { return cast_term(body.ints({value}), type); };
  const auto shift = [&](const Term& x, const Term& by, const char* direction) {
    return formula("BitShift", {x, by}, {{"direction", std::string(direction)}});
  };
  const Term start = positions * body.ints({bits});
  const Term first = start / body.ints({8});
  Term window = cast_term(pick(bytes, first, 1), type);
  for (Index i = 1; i < reach; ++i) {
    const Term last = formula("Shape", {bytes}, {{"start", Index{1}}}) - body.ints({1});
    const Term next = cast_term(pick(bytes, formula("Min", {first + body.ints({i}), last}), 1), type);
    window = formula("BitwiseOr", {window, shift(next, typed(8 * i), "LEFT")});
  }
  const Term offset = cast_term(start - first * body.ints({8}), type);
  return formula("BitwiseAnd", {shift(window, offset, "RIGHT"), typed((Index{1} << bits) - 1)});
}

// A code's number, before any zero point and scale.
float number_of_code(const Element& element, std::uint32_t code) {
  if (element.is_float()) return decode_minifloat(element.minifloat, code);
  const auto half = static_cast<std::int32_t>(1U << (element.bits - 1));
  const auto number = static_cast<std::int32_t>(code);
  if (number < half || element.kind == Element::Kind::unsigned_integer) return static_cast<float>(number);
  return static_cast<float>(element.kind == Element::Kind::signed_integer ? number - 2 * half
                                                                          : half - number);
}

// With the element's unit in it, which is a power of two.
Term block_scale_values(const Format& format, const Term& stored) {
  if (!format.has_byte_scales()) return stored;
  const bool is_shared = format.scale_type == ScaleType::shared_exponent;
  const float unit = is_shared ? std::ldexp(1.0F, 2 - format.element.bits)
                               : (format.element.is_float() ? 1 : element_unit(format));
  return look_up_codes(stored, 8, [&](std::uint32_t byte) {
    return decode_scale(format, static_cast<std::uint8_t>(byte)) * unit;
  });
}

}  // namespace

IntegerScaleTerms spell_integer_scale(const Format& format, const Term& x, const Shape& axes) {
  FunctionBody& body = *x.body;
  const Term high = at_least(greatest_over(x, axes), 0);
  const Term depth = at_least(formula("Neg", {formula("ReduceMin", {x, body.ints(axes)})}), 0);
  const float least = std::max(format.min_scale, kLeastNormal);
  if (format.scale_rule == ScaleRule::affine) {
    const CodeRange codes = code_range(format);
    const auto steps = static_cast<float>(codes.highest - codes.lowest);
    Term step = high / steps + depth / steps;
    if (format.scale_fit == ScaleFit::torchao) {
      const Term width = high + depth;
      step = formula("Where", {formula("IsInf", {width}), step, width / steps});
    }
    const Term scale = at_least(step, least);
    const Term offset = at_most(nearest_of(depth / scale), steps);
    return {scale, codes.lowest == 0 ? offset : offset + body.number(static_cast<float>(codes.lowest))};
  }
  const float half = std::ldexp(1.0F, format.element.bits - 1);
  const float steps = format.scale_fit == ScaleFit::torchao       ? half - 0.5F
                      : format.scale_fit == ScaleFit::signed_peak ? half
                                                                  : half - 1;
  Term scale = at_least(formula("Max", {depth, high}) / steps, least);
  if (format.scale_fit == ScaleFit::signed_peak)
    scale = formula("Where", {formula("Greater", {high, depth}), formula("Neg", {scale}), scale});
  if (format.scale_type == ScaleType::power_of_two) scale = at_most(power_above(scale), 0x1p127F);
  return {scale, body.number(static_cast<float>(middle_code(format.element)))};
}

Term spell_rounding(const Format& format, const Term& x, Index axis) {
  if (rounds_each_alone(format)) return round_each_alone(format, x);
  FunctionBody& body = *x.body;
  const Term rest = formula("Shape", {x}, {{"start", axis}});
  const Term images = product_of(formula("Shape", {x}, {{"end", axis}}));
  const Term length = product_of(slice_term(rest, 0, 1));
  const Term lines = product_of(slice_term(rest, 1, kToTheEnd));
  Term values = axis == -1 ? reshape_term(x, {images, lines, length})
                           : transpose_term(reshape_term(x, {images, length, lines}), {0, 2, 1});

  const Index multiple = std::lcm(std::max<Index>(format.block, 1), encoded_columns(format, 1));
  const Term padded = multiple > 1 ? round_up_term(length, multiple) : length;
  if (multiple > 1) {
    const Term pads = formula("Concat", {body.ints({0, 0, 0, 0, 0}), padded - length}, {{"axis", Index{0}}});
    values = formula("Pad", {values, pads});
  }
  const Term block = format.has_blocks() ? body.ints({format.block}) : padded;
  values =
      reshape_term(values, {images, lines, format.has_blocks() ? padded / block : body.ints({1}), block});
  if (format.hadamard) values = spell_rotation(values, false);
  values = round_blocks(format, values, axis == 1 ? Shape{1, 2, 3} : Shape{2, 3});
  if (format.hadamard) values = spell_rotation(values, true);

  values = reshape_term(values, {images, lines, padded});
  if (multiple > 1) values = cut_to(values, length, 2);
  if (axis != -1) values = transpose_term(values, {0, 2, 1});
  return reshape_term(values, {formula("Shape", {x})});
}

Term spell_decoding(const Format& format, const std::array<Term, 4>& parts, const Term& rows,
                    const Term& columns) {
  FunctionBody& body = *columns.body;
  const Element& element = format.element;
  const Term positions = positions_below(format.hadamard ? round_up_term(columns, 16) : columns);
  // One for each code, or for each row.
  const auto spread = [&](Term scales) {
    if (!format.has_blocks()) return formula("Unsqueeze", {scales, body.ints({1})});
    if (format.is_tiled) {
      const Index shared_rows = format.scale_type == ScaleType::e4m3 ? 1 : format.block;
      scales = pick(scales, positions_below(rows) / body.ints({shared_rows}), 0);
    }
    return pick(scales, positions / body.ints({format.block}), 1);
  };
  Term values = whole_code_type(format) != DType::undefined
                    ? cast_term(parts[kPackedCodes], DType::f32)
                    : look_up_codes(unpack_codes(parts[kPackedCodes], element.bits, positions), element.bits,
                                    [&](std::uint32_t code) { return number_of_code(element, code); });
  if (format.scale_rule == ScaleRule::affine) {
    values = values - spread(cast_term(parts[kPackedZeroPoints], DType::f32));
  } else if (middle_code(element) != 0) {
    values = values - body.number(static_cast<float>(middle_code(element)));
  }
  if (format.has_blocks()) values = values * spread(block_scale_values(format, parts[kPackedScales]));
  if (format.has_outer_scale())
    values = values * formula("Unsqueeze", {parts[kPackedOuterScales], body.ints({1})});
  return format.hadamard ? cut_to(spell_rotation(values, true), columns, 1) : values;
}

}  // namespace bitwright
