// An ONNX file as a tree of protobuf fields, which can be edited and written back with the right lengths.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/onnx_fields.h"

namespace bitwright::fuzz {

/// What a field holds. Those from `model` on are messages.
enum class Holds : std::uint8_t {
  integer,
  real,
  bytes,
  model,
  graph,
  node,
  attribute,
  tensor,
  value_info,
  type,
  tensor_type,
  shape,
  dimension,
  function,
  pair,
};

struct Proto {
  onnx::Field number = 0;
  Holds holds = Holds::model;
  std::int64_t integer = 0;  ///< or the bits of a float
  std::string bytes;
  std::vector<Proto> fields;

  /// The last field of that number, which is the one that counts, or null.
  Proto* find(onnx::Field field);
  /// This one and all below it. An edit to a list of fields leaves the pointers into it dangling.
  std::vector<Proto*> all();
  std::vector<Proto*> all(Holds kind);
};

Proto integer_field(onnx::Field number, std::int64_t value);
Proto bytes_field(onnx::Field number, std::string value);
Proto message_field(onnx::Field number, Holds kind, std::vector<Proto> fields);

/// Empty if the file is damaged, or nested far past what bitwright reads.
std::optional<Proto> parse_model(std::string_view file);
std::string serialize(const Proto& message);

}  // namespace bitwright::fuzz
