// A .safetensors file is the length of a JSON header, in eight bytes; the header; and the arrays' bytes.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/input_limits.h"
#include "io/arrays.h"

namespace bitwright {
namespace {

DType parse_dtype(const std::string& name) {
  static const std::map<std::string_view, DType> kTypes = {
      {"BOOL", DType::boolean},   {"U8", DType::u8},          {"I8", DType::i8},
      {"U16", DType::u16},        {"I16", DType::i16},        {"U32", DType::u32},
      {"I32", DType::i32},        {"U64", DType::u64},        {"I64", DType::i64},
      {"F16", DType::f16},        {"F32", DType::f32},        {"F64", DType::f64},
      {"BF16", DType::bf16},      {"C64", DType::c64},        {"F8_E4M3", DType::f8e4m3fn},
      {"F8_E5M2", DType::f8e5m2}, {"F8_E8M0", DType::f8e8m0},
  };
  const auto found = kTypes.find(name);
  if (found == kTypes.end()) fail("arrays of type {} are not supported", name);
  return found->second;
}

struct Entry {
  std::string dtype;
  Shape shape;
  std::uint64_t begin;
  std::uint64_t end;
};

// The library would convert any number, and so cut a fraction off.
const nlohmann::json& whole_numbers(const nlohmann::json& fields, const std::string& name, const char* key) {
  const nlohmann::json& list = fields.at(key);
  if (!list.is_array() || !std::ranges::all_of(list, &nlohmann::json::is_number_unsigned))
    fail(R"(the safetensors header is damaged: the {} of "{}" must be whole numbers)", key, name);
  return list;
}

std::map<std::string, Entry> parse_entries(std::string_view header) {
  require_shallow_text(header);
  std::map<std::string, Entry> entries;
  try {
    const nlohmann::json root = nlohmann::json::parse(header);
    for (const auto& [name, fields] : root.items()) {
      if (name == "__metadata__") continue;
      const nlohmann::json& offsets = whole_numbers(fields, name, "data_offsets");
      entries[name] = {fields.at("dtype"), whole_numbers(fields, name, "shape"), offsets.at(0),
                       offsets.at(1)};
    }
  } catch (const nlohmann::json::exception& error) {
    fail("the safetensors header is damaged: {}", error.what());
  }
  return entries;
}

}  // namespace

ArraySet open_safetensors(const std::filesystem::path& path) {
  const std::uint64_t size = SourceFile(path).size();
  std::uint64_t header_size = 0;
  constexpr std::size_t kPrefix = sizeof header_size;
  std::ranges::copy(read_file(path, kPrefix), reinterpret_cast<char*>(&header_size));
  if (size < kPrefix || header_size == 0 || header_size > size - kPrefix) {
    fail("this is not a safetensors file, or it is truncated");
  }
  require_within_limit(header_size, kMostSafetensorsHeaderBytes, "the length of the safetensors header");
  const std::uint64_t start = kPrefix + header_size;
  const std::uint64_t available = size - start;
  const std::string header = read_file(path, start).erase(0, kPrefix);

  ArraySet arrays;
  for (const auto& named : parse_entries(header)) {
    arrays[named.first] = [path, start, available, entry = named.second] {
      const TensorType type{parse_dtype(entry.dtype), entry.shape};
      require_possible_shape(type.shape);
      if (entry.end > available) fail("the file is truncated");
      if (entry.begin > entry.end ||
          entry.end - entry.begin != byte_size(type.dtype, element_count(type.shape))) {
        fail("bytes {} to {} do not fit {}", entry.begin, entry.end, to_string(type));
      }
      return ArrayStream{type, stream_file(path, start + entry.begin)};
    };
  }
  return arrays;
}

}  // namespace bitwright
