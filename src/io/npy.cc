#include "io/npy.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/dtype.h"
#include "base/input_limits.h"

namespace bitwright {
namespace {

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {"b1", DType::boolean},
    {"i1", DType::i8},
    {"i2", DType::i16},
    {"i4", DType::i32},
    {"i8", DType::i64},
    {"u1", DType::u8},
    {"u2", DType::u16},
    {"u4", DType::u32},
    {"u8", DType::u64},
    {"f2", DType::f16},
    {"f4", DType::f32},
    {"f8", DType::f64},
    {"c8", DType::c64},
    {"c16", DType::c128},
});

struct Header {
  TensorType type;
  bool big_endian = false;
  bool fortran_order = false;
};

[[noreturn]] void fail_damaged() { fail("the .npy header is damaged"); }

std::string_view skip(std::string_view rest, std::string_view characters) {
  return rest.substr(std::min(rest.find_first_not_of(characters), rest.size()));
}

/// The header from the value of `key` onwards.
std::string_view value_of(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  if (at == std::string_view::npos) fail_damaged();
  return skip(header.substr(at + key.size()), "'\": ");
}

Shape parse_shape(std::string_view rest) {
  if (!rest.starts_with('(')) fail_damaged();
  Shape shape;
  for (rest = skip(rest, "( "); !rest.starts_with(')'); rest = skip(rest, "L, ")) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), shape.emplace_back());
    if (error != std::errc()) fail_damaged();
    rest.remove_prefix(end - rest.data());
  }
  return shape;
}

Header parse_header(std::string_view header) {
  std::string_view descr = value_of(header, "descr");
  descr = descr.substr(0, descr.find_first_of("'\""));
  const std::string_view code = skip(descr, "<>|=");
  if (code == "O") fail("it holds pickled Python objects; save arrays of numbers, each of one shape");
  const auto* const found = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (found == kTypeCodes.end())
    fail("NumPy's type \"{}\" is not supported; save it as a plain number type", descr);
  return {.type = {found->dtype, parse_shape(value_of(header, "shape"))},
          .big_endian = descr.starts_with('>'),
          .fortran_order = value_of(header, "fortran_order").starts_with("True")};
}

ByteStream swapping_bytes(ByteStream bytes, DType dtype) {
  const bool complex = dtype == DType::c64 || dtype == DType::c128;
  const std::size_t width = dtype_bits(dtype) / (complex ? 16 : 8);
  return [bytes = std::move(bytes), width](std::span<std::byte> part) {
    bytes(part);
    for (std::size_t at = 0; at < part.size(); at += width) std::ranges::reverse(part.subspan(at, width));
  };
}

Tensor read_fortran_order(const ArrayStream& array) {
  const auto& [dtype, shape] = array.type;
  Tensor stored(dtype, {shape.rbegin(), shape.rend()});
  array.read({stored.bytes(), stored.byte_size()});
  Shape strides = dense_strides(stored.shape());
  std::ranges::reverse(strides);
  Tensor result(dtype, shape);
  const Index width = dtype_bits(dtype) / 8;
  for (Index i = 0; i < result.size(); ++i) {
    std::copy_n(stored.bytes() + strided_offset(i, shape, strides) * width, width,
                result.bytes() + i * width);
  }
  return result;
}

}  // namespace

ArrayStream read_npy(ByteStream bytes, std::uint64_t size) {
  const auto take = [&](std::uint64_t count) {
    if (count > size) fail("the file is truncated");
    size -= count;
    std::string characters(count, '\0');
    bytes(std::as_writable_bytes(std::span(characters)));
    return characters;
  };
  if (take(kNpyMagic.size()) != kNpyMagic) fail("this is not in NumPy's .npy format");
  const int version = take(2)[0];
  if (version < 1 || version > 3) fail("version {} of the .npy format is not supported", version);
  std::uint32_t header_size = 0;
  std::ranges::copy(take(version == 1 ? 2 : 4), reinterpret_cast<char*>(&header_size));
  require_within_limit(header_size, kMostNpyHeaderBytes, "the length of the .npy header");
  const Header header = parse_header(take(header_size));
  require_possible_shape(header.type.shape);

  const std::uint64_t needed = byte_size(header.type.dtype, element_count(header.type.shape));
  if (needed > size) {
    fail("the file is truncated: {} takes {} bytes, found {}", to_string(header.type), needed, size);
  }
  if (header.big_endian) bytes = swapping_bytes(std::move(bytes), header.type.dtype);
  const ArrayStream array{header.type, std::move(bytes)};
  return header.fortran_order ? stream_tensor(read_fortran_order(array)) : array;
}

DType numpy_storage(DType dtype) {
  if (std::ranges::count(kTypeCodes, dtype, &TypeCode::dtype) > 0) return dtype;
  if (is_floating(dtype)) return DType::f32;
  return dtype == DType::u4 || dtype == DType::u2 ? DType::u8 : DType::i8;
}

std::string npy_header(const TensorType& type) {
  std::string sizes;
  for (const Index size : type.shape) sizes += text("{}, ", size);
  std::string dict = text("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}",
                          std::ranges::find(kTypeCodes, type.dtype, &TypeCode::dtype)->code, sizes);
  // The elements start at a multiple of 64 bytes.
  constexpr Index kPrefix = kNpyMagic.size() + 4;
  dict.resize(round_up(kPrefix + std::ssize(dict) + 1, 64) - kPrefix, ' ');
  dict.back() = '\n';
  const std::string version_and_size = {1, 0, static_cast<char>(dict.size()),
                                        static_cast<char>(dict.size() >> 8)};
  return std::string(kNpyMagic) + version_and_size + dict;
}

}  // namespace bitwright
