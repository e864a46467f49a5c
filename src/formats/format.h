// A number format is a record. One plain routine (encoded.h) serves every record; tuned encoders
// (kernels/encode/) must equal it bit for bit. docs/formats.md gives the arithmetic.
//
//   value = element * block scale * outer scale
//
// A tensor is seen as a matrix whose rows run along the summed axis: a row is a weight's output channel, an
// embedding's entry, a linear layer's token or a convolution's image. Blocks run along the rows. (A
// Tenstorrent weight's run along the output channels, so it is its transpose that is encoded.)
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/minifloat.h"
#include "formats/options.h"

namespace bitwright {

/// What one code is. It converts to and from the ONNX type that has the same codes.
struct Element {
  enum class Kind : std::uint8_t { minifloat, signed_integer, unsigned_integer, sign_magnitude };

  Kind kind = Kind::minifloat;
  int bits = 32;
  Minifloat minifloat = {};  ///< for that kind

  Element(DType dtype = DType::f32);
  explicit Element(const Minifloat& type);
  Element(Kind integer_kind, int width) : kind(integer_kind), bits(width) {}

  /// `undefined` where ONNX has no such type.
  operator DType() const;

  /// For example "e4m3" or "int4".
  std::string name() const;
  bool has_nan() const { return is_float() && minifloat.specials != SpecialValues::none; }
  bool is_float() const { return kind == Kind::minifloat; }
  bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }
  /// The bits that a code takes in memory. One of more than 16 (f32, tf32) is kept as its float32 value.
  int stored_bits() const { return bits > 16 ? 32 : bits; }

  bool operator==(const Element&) const = default;
  bool operator==(DType dtype) const { return static_cast<DType>(*this) == dtype; }
};

/// Which values share an outer scale.
enum class Grouping : std::uint8_t { tensor, row };

/// How the range of a group's values gives its scale and zero point.
enum class ScaleRule : std::uint8_t {
  none,       ///< there is no scale of any kind
  symmetric,  ///< zero is the middle code
  affine,     ///< the range, widened to hold zero, spans all codes; for integers only
};

/// How the innermost scale is stored: the block's or, without blocks, the outer one.
enum class ScaleType : std::uint8_t {
  f32,
  power_of_two,     ///< a float32, rounded up
  e8m0,             ///< MX: a byte for each block. An integer element then counts in units of 2^(2 - bits)
  e4m3,             ///< NVFP4: a byte for each block, under an outer scale
  shared_exponent,  ///< Tenstorrent: a byte for each block, its greatest exponent field
};

/// A variant of the scale's formula. A format's options call it `scale_rule`.
enum class ScaleFit : std::uint8_t {
  usual,        ///< for e8m0, OCP's "floor". Symmetric integers leave their lowest code unused
  ceil,         ///< e8m0: the least scale under which nothing saturates
  torchao,      ///< integers: all codes are used, and a symmetric int8 divides by 127.5
  signed_peak,  ///< integers: the value of greatest magnitude takes the lowest code, so a scale has a sign
};

enum class CodeRounding : std::uint8_t { nearest, stochastic };

/// Which of Tenstorrent's converters rounds into bf16 or a block float: the host's, or the device's from a
/// float32 or bfloat16 accumulator. The `dev16` paths first round their input to bfloat16, ties to even.
enum class Packer : std::uint8_t { none, host, dev32, dev32_precise, dev16, dev16_precise };

struct Format {
  std::string name;  ///< of the named format that this one is, or refines
  Element element = DType::f32;
  ScaleRule scale_rule = ScaleRule::none;
  Grouping per = Grouping::row;  ///< `row` where there is no outer scale
  ScaleType scale_type = ScaleType::f32;
  ScaleFit scale_fit = ScaleFit::usual;
  Index block = 0;         ///< how many neighbours in a row share a block scale; 0 for no blocks
  bool is_tiled = false;   ///< a block also spans `block` rows
  float amax_epsilon = 0;  ///< float elements: a group's greatest magnitude counts as at least this
  float min_scale = 0;     ///< integer elements: the least scale
  CodeRounding rounding = CodeRounding::nearest;
  std::uint64_t seed = 0;  ///< of stochastic rounding
  bool hadamard = false;   ///< each run of 16 in a row is rotated before it is encoded
  Packer packer = Packer::none;

  /// Whether values stay as they are. bf16 is neither this nor scaled.
  bool is_f32() const { return element.bits == 32; }
  /// Whether it has a scale of any kind.
  bool is_scaled() const { return scale_rule != ScaleRule::none; }
  bool has_blocks() const { return block != 0; }
  bool has_outer_scale() const { return is_scaled() && (!has_blocks() || scale_type == ScaleType::e4m3); }
  bool has_byte_scales() const { return scale_type >= ScaleType::e8m0; }
  Index block_rows() const { return is_tiled ? block : 1; }

  bool operator==(const Format&) const = default;
};

struct NamedFormat : Format {
  std::string description;
};

/// The formats that have names.
const std::vector<NamedFormat>& named_formats();

/// Throws for an unknown name, with the nearest known one.
const Format& find_format(std::string_view name);

/// The format that the key "format" names, refined by the other keys (docs/formats.md). `usual` replaces the
/// named format's own grouping where the key "per" is absent. Throws for an unknown key, and for settings
/// that do not go together.
Format make_format(const Options& options, std::optional<Grouping> usual = std::nullopt);

/// The inverse of `make_format`: the name, and the options that differ from the named format's.
Options options_of(const Format& format);

/// Those options on one line: "nvfp4", or "fp8_e4m3 block=128 scale=pow2".
std::string to_string(const Format& format);
/// The inverse of `to_string`.
Format parse_format(std::string_view spelling);

/// In memory, with block scales and their zero points but without outer scales.
double bits_per_value(const Format& format);

/// Whether every element times its block scale is a bfloat16 value, leaving aside magnitudes below 2^-126.
bool is_exact_in_bf16(const Format& format);

/// The greatest finite element: 448 for E4M3, 127 for a symmetric int8, and 127/64 for mxint8.
float largest_element(const Format& format);

}  // namespace bitwright
