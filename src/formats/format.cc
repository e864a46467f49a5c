#include "formats/format.h"

#include <array>

#include "base/dtype.h"
#include "formats/steps.h"

namespace bitwright {
namespace {

constexpr std::array kElementTypes = {DType::f32,        DType::f16,    DType::bf16,       DType::f8e4m3fn,
                                      DType::f8e4m3fnuz, DType::f8e5m2, DType::f8e5m2fnuz, DType::f4e2m1,
                                      DType::i16,        DType::u16,    DType::i8,         DType::u8,
                                      DType::i4,         DType::u4,     DType::i2,         DType::u2};

NamedFormat plain_format(const char* name, Element element, const char* description) {
  return {{.name = name, .element = element}, description};
}

NamedFormat scaled_format(const char* name, Element element, ScaleRule rule, Grouping per,
                          const char* description) {
  return {{.name = name, .element = element, .scale_rule = rule, .per = per}, description};
}

NamedFormat block_format(const char* name, Element element, Index block, ScaleType scale,
                         const char* description) {
  return {{.name = name,
           .element = element,
           .scale_rule = ScaleRule::symmetric,
           .per = scale == ScaleType::e4m3 ? Grouping::tensor : Grouping::row,
           .scale_type = scale,
           .block = block,
           .packer = scale == ScaleType::shared_exponent ? Packer::host : Packer::none},
          description};
}

NamedFormat mx_format(const char* name, Element element, const char* description) {
  return block_format(name, element, 32, ScaleType::e8m0, description);
}

NamedFormat block_float_format(const char* name, int bits, const char* description) {
  return block_format(name, {Element::Kind::sign_magnitude, bits}, 16, ScaleType::shared_exponent,
                      description);
}

}  // namespace

Element::Element(DType dtype) : bits(dtype_bits(dtype)) {
  if (bitwright::is_integer(dtype)) {
    kind = dtype_name(dtype).starts_with('u') ? Kind::unsigned_integer : Kind::signed_integer;
    return;
  }
  const Minifloat* const type = dtype == DType::f32 ? &kFloat32 : minifloat_of(dtype);
  if (type == nullptr) fail("{} is not a type for quantized codes", dtype_name(dtype));
  minifloat = *type;
}

Element::Element(const Minifloat& type)
    : bits(1 + type.exponent_bits + type.mantissa_bits), minifloat(type) {}

Element::operator DType() const {
  for (const DType dtype : kElementTypes) {
    if (dtype_bits(dtype) == bits && Element(dtype) == *this) return dtype;
  }
  return DType::undefined;
}

std::string Element::name() const {
  if (kind == Kind::sign_magnitude) return text("s1m{}", bits - 1);
  if (!is_float()) return text("{}int{}", kind == Kind::unsigned_integer ? "u" : "", bits);
  const bool has_one_zero = minifloat.specials == SpecialValues::nan_at_minus_zero;
  const bool is_finite = minifloat.specials == SpecialValues::nan_at_top && minifloat != kE4m3;
  return text("e{}m{}{}{}", minifloat.exponent_bits, minifloat.mantissa_bits,
              has_one_zero || is_finite ? "fn" : "", has_one_zero ? "uz" : "");
}

const std::vector<NamedFormat>& named_formats() {
  using enum ScaleRule;
  using enum Grouping;
  static const std::vector<NamedFormat> formats = {
      plain_format("f32", DType::f32, "IEEE single precision"),
      plain_format("tf32", Element(kTensorFloat32), "float32 rounded to 10 mantissa bits, kept in 32 bits"),
      plain_format("f16", DType::f16, "IEEE half precision"),
      plain_format("bf16", DType::bf16, "float32 rounded to 7 mantissa bits"),
      scaled_format("int16", DType::i16, symmetric, row, "-32767 to 32767, with a scale for each row"),
      scaled_format("int8", DType::i8, symmetric, row, "-127 to 127, with a scale for each row"),
      scaled_format("uint8", DType::u8, affine, row, "0 to 255, with a scale and a zero point for each row"),
      block_format("int4", DType::i4, 32, ScaleType::f32, "-7 to 7, with a float32 scale for each 32 values"),
      scaled_format("fp8_e4m3", DType::f8e4m3fn, symmetric, tensor, "E4M3, up to 448, with a float32 scale"),
      scaled_format("fp8_e5m2", DType::f8e5m2, symmetric, tensor, "E5M2, up to 57344, with a float32 scale"),
      mx_format("mxfp8_e4m3", DType::f8e4m3fn, "E4M3, with a power of two for each 32 values"),
      mx_format("mxfp8_e5m2", DType::f8e5m2, "E5M2, with a power of two for each 32 values"),
      mx_format("mxfp6_e2m3", Element(kE2m3), "E2M3, with a power of two for each 32 values"),
      mx_format("mxfp6_e3m2", Element(kE3m2), "E3M2, with a power of two for each 32 values"),
      mx_format("mxfp4", DType::f4e2m1, "E2M1, with a power of two for each 32 values"),
      mx_format("mxint8", DType::i8, "-127 to 127, with a power of two for each 32 values"),
      block_format("nvfp4", DType::f4e2m1, 16, ScaleType::e4m3,
                   "E2M1, with an E4M3 scale for each 16 values, under a float32 scale"),
      block_float_format("bfloat8_b", 8,
                         "Tenstorrent: a sign and 7 bits, with an exponent for each 16 values"),
      block_float_format("bfloat4_b", 4,
                         "Tenstorrent: a sign and 3 bits, with an exponent for each 16 values"),
      block_float_format("bfloat2_b", 2,
                         "Tenstorrent: a sign and 1 bit, with an exponent for each 16 values"),
  };
  return formats;
}

const Format& find_format(std::string_view name) {
  for (const Format& format : named_formats()) {
    if (format.name == name) return format;
  }
  std::vector<std::string> names;
  for (const Format& format : named_formats()) names.push_back(format.name);
  fail(R"(unknown format "{}"; did you mean "{}"?)", name, nearest(name, names));
}

double bits_per_value(const Format& format) {
  const double code_bits = format.element.stored_bits();
  if (!format.has_blocks()) return code_bits;
  const int block_bits =
      (format.has_byte_scales() ? 8 : 32) + (format.scale_rule == ScaleRule::affine ? 32 : 0);
  const Index rows = format.scale_type == ScaleType::e4m3 ? 1 : format.block_rows();
  return code_bits + block_bits / static_cast<double>(format.block * rows);
}

bool is_exact_in_bf16(const Format& format) {
  constexpr int kBf16Digits = 8;
  const Element& element = format.element;
  if (format.has_blocks() && format.scale_type == ScaleType::f32) return false;
  int digits = format.scale_rule == ScaleRule::affine ? element.bits : element.bits - 1;
  if (element.is_float()) digits = element.minifloat.mantissa_bits + 1;
  if (format.scale_type == ScaleType::e4m3) digits += kE4m3.mantissa_bits + 1;
  return digits <= kBf16Digits;
}

float largest_element(const Format& format) {
  const Element& element = format.element;
  if (element.is_float()) return largest_finite(element.minifloat);
  const auto largest = static_cast<float>((1 << (element.bits - 1)) - 1);
  return largest * integer_unit(format);
}

}  // namespace bitwright
