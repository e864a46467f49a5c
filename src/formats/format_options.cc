// Between a format and its options.
#include <charconv>
#include <limits>

#include "formats/format.h"

namespace bitwright {
namespace {

// Each list is in the order of its enumeration.
const std::vector<std::string> kGroupingNames = {"tensor", "row"};
const std::vector<std::string> kRoundingNames = {"nearest", "stochastic"};
// Without `Packer::none`.
const std::vector<std::string> kPackerNames = {"host", "dev32", "dev32_precise", "dev16", "dev16_precise"};
// With "none" in the place of `ScaleType::shared_exponent`, which no option gives.
const std::vector<std::string> kScaleTypeNames = {"f32", "pow2", "e8m0", "e4m3", "none"};
const std::vector<std::string> kScaleFitNames = {"floor", "ceil", "torchao", "signed"};

// Removes the prefix from `rest`, if it is there.
bool take_prefix(std::string_view& rest, std::string_view prefix) {
  if (!rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

// Removes the leading digits from `rest`. Gives -1 if there are none.
int take_count(std::string_view& rest) {
  std::uint8_t count = 0;
  const auto [end, error] = std::from_chars(rest.begin(), rest.end(), count);
  rest.remove_prefix(end - rest.begin());
  return error == std::errc() ? count : -1;
}

// The suffixes and their defaults are those of ml_dtypes, except that "e4m3" alone is OCP's.
std::optional<Minifloat> parse_minifloat(std::string_view rest) {
  const int exponent = take_prefix(rest, "e") ? take_count(rest) : -1;
  const int mantissa = take_prefix(rest, "m") ? take_count(rest) : -1;
  const int bits = 1 + exponent + mantissa;
  if (exponent < 1 || exponent > 8 || mantissa < 0 || bits < 3 || bits > 16) return std::nullopt;
  Minifloat type{exponent, mantissa, (1 << (exponent - 1)) - 1, SpecialValues::none};
  if (exponent == 8 && !rest.empty()) return std::nullopt;  // its largest values would pass float32's
  if (rest == "fnuz") return Minifloat{exponent, mantissa, type.bias + 1, SpecialValues::nan_at_minus_zero};
  if (!rest.empty() && rest != "fn") return std::nullopt;
  if (bits < 8) return type;
  const bool is_finite = rest == "fn" || (exponent == 4 && mantissa == 3);
  if (!is_finite && (exponent == 1 || mantissa == 0)) return std::nullopt;
  type.specials = is_finite ? SpecialValues::nan_at_top : SpecialValues::ieee;
  return type;
}

Element parse_element(const std::string& name) {
  if (const std::optional<Minifloat> type = parse_minifloat(name)) return Element(*type);
  std::string_view rest = name;
  const auto kind = take_prefix(rest, "u") ? Element::Kind::unsigned_integer : Element::Kind::signed_integer;
  const int bits = take_prefix(rest, "int") ? take_count(rest) : -1;
  if (bits < 2 || bits > 16 || !rest.empty()) {
    fail(R"(unknown element "{}"; use an integer of 2 to 16 bits, such as "int3" or "uint4", or a float of )"
         R"(3 to 16 bits, such as "e3m4")",
         name);
  }
  return {kind, bits};
}

// Applies the options one by one, each of which may depend on those before it.
class FormatRefiner {
 public:
  explicit FormatRefiner(const Options& options)
      : options_(options, {"format", "element", "per", "symmetric", "block", "scale", "scale_rule",
                           "amax_epsilon", "min_scale", "rounding", "seed", "hadamard", "packer"}) {
    if (!options_.has("format")) fail("this table needs the key \"format\"");
    format_ = find_format(*options_.string("format"));
  }

  Format refine(std::optional<Grouping> usual) && {
    format_.hadamard = options_.flag("hadamard").value_or(format_.hadamard);
    if (format_.scale_type == ScaleType::shared_exponent) {
      refuse_keys({"element", "per", "symmetric", "block", "scale", "scale_rule", "amax_epsilon", "min_scale",
                   "rounding", "seed"},
                  "is fixed by the device");
    } else {
      read_element();
      read_scales(usual);
      read_rounding();
    }
    read_packer();
    return std::move(format_);
  }

 private:
  void refuse_keys(std::initializer_list<const char*> keys, std::string_view reason) const {
    for (const char* const key : keys) {
      if (options_.has(key)) fail(R"({} {}, so "{}" does not apply)", format_.name, reason, key);
    }
  }

  void read_element() {
    if (format_.is_f32()) return refuse_keys({"element", "rounding", "seed"}, "is not rounded");
    const std::optional<std::string> name = options_.string("element");
    if (!name) return;
    format_.element = parse_element(*name);
    if (!format_.is_scaled()) return;
    const bool is_unsigned = format_.element.kind == Element::Kind::unsigned_integer;
    format_.scale_rule = is_unsigned ? ScaleRule::affine : ScaleRule::symmetric;
  }

  void read_scales(std::optional<Grouping> usual) {
    if (!format_.is_scaled()) refuse_keys({"scale"}, "has no scales");
    if (options_.string("scale") == "none") {
      format_ = {.name = format_.name, .element = format_.element, .hadamard = format_.hadamard};
    }
    if (!format_.is_scaled()) {
      refuse_keys({"per", "symmetric", "block", "scale_rule", "amax_epsilon", "min_scale"}, "has no scales");
      if (format_.element.has_nan()) return;
      fail("the element {} needs a scale, as it cannot hold NaN", format_.element.name());
    }
    if (format_.element.minifloat.exponent_bits > 6) {
      fail(R"(the element {} has too wide a range for a scale; use format = "bf16" with it)",
           format_.element.name());
    }
    format_.scale_type = options_.choice<ScaleType>("scale", kScaleTypeNames).value_or(format_.scale_type);
    read_block();
    read_grouping(usual);
    read_symmetry();
    read_scale_fit();
    read_floors();
  }

  void read_block() {
    constexpr Index kMostValues = 65536;
    if (const std::optional<Shape> block = options_.integers("block")) {
      const bool is_pair = block->size() == 2 && (block->front() == 1 || block->front() == block->back());
      if ((block->size() != 1 && !is_pair) || block->back() < 0 || block->back() > kMostValues) {
        fail(R"("block" must be n or [1, n] for runs along a row, or [n, n] for tiles, with n up to {})",
             kMostValues);
      }
      format_.block = block->back();
      format_.is_tiled = is_pair && block->front() > 1;
    }
    if (format_.has_byte_scales() && !format_.has_blocks()) {
      fail(R"(scale = "{}" needs a "block")", kScaleTypeNames[static_cast<int>(format_.scale_type)]);
    }
  }

  void read_grouping(std::optional<Grouping> usual) {
    if (!format_.has_outer_scale()) {
      refuse_keys({"per"}, "has only block scales here");
      format_.per = Grouping::row;
      return;
    }
    const Grouping otherwise = format_.is_tiled ? Grouping::tensor : usual.value_or(format_.per);
    format_.per = options_.choice<Grouping>("per", kGroupingNames).value_or(otherwise);
    if (format_.is_tiled && format_.per == Grouping::row)
      fail(R"(tiles span rows, so they need per = "tensor")");
  }

  void read_symmetry() {
    if (const std::optional<bool> symmetric = options_.flag("symmetric")) {
      format_.scale_rule = *symmetric ? ScaleRule::symmetric : ScaleRule::affine;
    }
    if (format_.scale_rule == ScaleRule::affine && !has_plain_integers()) {
      fail(R"(a zero point needs an integer element and scale = "f32"; use symmetric = true)");
    }
  }

  void read_scale_fit() {
    const std::optional<ScaleFit> fit = options_.choice<ScaleFit>("scale_rule", kScaleFitNames);
    if (!fit) return;
    const bool is_for_mx = *fit == ScaleFit::usual || *fit == ScaleFit::ceil;
    if (is_for_mx ? format_.scale_type != ScaleType::e8m0 : !has_plain_integers()) {
      fail(R"(scale_rule = "{}" is for {})", *options_.string("scale_rule"),
           is_for_mx ? "MX formats, whose scales are e8m0" : "integers with float32 scales");
    }
    if (*fit == ScaleFit::signed_peak && format_.scale_rule == ScaleRule::affine) {
      fail(R"(scale_rule = "signed" needs symmetric = true)");
    }
    format_.scale_fit = *fit;
  }

  void read_floors() {
    if (format_.has_byte_scales()) refuse_keys({"amax_epsilon", "min_scale"}, "has no float32 scales here");
    if (format_.element.is_float()) {
      refuse_keys({"min_scale"}, R"(has a float element, which takes "amax_epsilon")");
    } else {
      refuse_keys({"amax_epsilon"}, R"(has an integer element, which takes "min_scale")");
    }
    constexpr double kMost = 65536;
    format_.amax_epsilon =
        static_cast<float>(options_.number("amax_epsilon", 0, kMost).value_or(format_.amax_epsilon));
    format_.min_scale =
        static_cast<float>(options_.number("min_scale", 0, kMost).value_or(format_.min_scale));
  }

  void read_rounding() {
    format_.rounding = options_.choice<CodeRounding>("rounding", kRoundingNames).value_or(format_.rounding);
    if (format_.rounding == CodeRounding::nearest) refuse_keys({"seed"}, "rounds to nearest here");
    format_.seed = options_.integer("seed", 0, std::numeric_limits<Index>::max()).value_or(0);
  }

  void read_packer() {
    const std::optional<std::size_t> position = options_.choice("packer", kPackerNames);
    if (!position || format_.is_f32()) return;
    const bool is_bf16 = format_.element == DType::bf16 && format_.rounding == CodeRounding::nearest;
    if (!is_bf16 && format_.scale_type != ScaleType::shared_exponent) {
      fail(R"("packer" is for Tenstorrent's formats: f32, bf16, bfloat8_b, bfloat4_b and bfloat2_b, )"
           "with the device's own rounding");
    }
    format_.packer = static_cast<Packer>(*position + 1);
    if (format_.element.bits == 2 && (format_.packer == Packer::dev32 || format_.packer == Packer::dev16)) {
      fail(R"(the device packs bfloat2_b only on its precise paths; use packer = "{}_precise")",
           kPackerNames[*position]);
    }
  }

  bool has_plain_integers() const {
    return format_.element.is_integer() && format_.scale_type == ScaleType::f32;
  }

  OptionReader options_;
  Format format_;
};

// The double that is spelled with the float's own few digits.
double shortest_double(float value) {
  const std::string digits = text("{}", value);
  double number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return static_cast<float>(number) == value ? number : value;
}

void add_scale_options(const Format& format, const Format& named, Options& options) {
  const bool is_unsigned = format.element.kind == Element::Kind::unsigned_integer;
  const bool is_symmetric = format.scale_rule == ScaleRule::symmetric;
  const bool is_implied =
      format.element == named.element ? format.scale_rule == named.scale_rule : is_symmetric != is_unsigned;
  if (!is_implied) options["symmetric"] = is_symmetric;
  if (format.scale_type != named.scale_type)
    options["scale"] = kScaleTypeNames[static_cast<int>(format.scale_type)];
  if (format.block != named.block || format.is_tiled != named.is_tiled)
    options["block"] = format.is_tiled ? Option(Shape{format.block, format.block}) : Option(format.block);
  if (format.has_outer_scale() && !format.is_tiled && format.per != named.per) {
    options["per"] = kGroupingNames[static_cast<int>(format.per)];
  }
  if (format.scale_fit != named.scale_fit)
    options["scale_rule"] = kScaleFitNames[static_cast<int>(format.scale_fit)];
  if (format.amax_epsilon != named.amax_epsilon)
    options["amax_epsilon"] = shortest_double(format.amax_epsilon);
  if (format.min_scale != named.min_scale) options["min_scale"] = shortest_double(format.min_scale);
}

}  // namespace

Format make_format(const Options& options, std::optional<Grouping> usual) {
  return FormatRefiner(options).refine(usual);
}

Options options_of(const Format& format) {
  const Format& named = find_format(format.name);
  Options options = {{"format", format.name}};
  if (format.element != named.element) options["element"] = format.element.name();
  if (format.is_scaled()) add_scale_options(format, named, options);
  if (named.is_scaled() && !format.is_scaled()) options["scale"] = kScaleTypeNames.back();
  if (format.rounding != named.rounding)
    options["rounding"] = kRoundingNames[static_cast<int>(format.rounding)];
  if (format.seed != 0) options["seed"] = static_cast<Index>(format.seed);
  if (format.hadamard != named.hadamard) options["hadamard"] = format.hadamard;
  if (format.packer != named.packer) options["packer"] = kPackerNames.at(static_cast<int>(format.packer) - 1);
  return options;
}

std::string to_string(const Format& format) {
  Options options = options_of(format);
  options.erase("format");
  return options.empty() ? format.name : format.name + " " + spell_options(options);
}

Format parse_format(std::string_view spelling) {
  return make_format(parse_options(text("format={}", spelling)));
}

}  // namespace bitwright
