#include "proto_tree.h"

#include <algorithm>
#include <map>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <ranges>

namespace bitwright::fuzz {
namespace {

Holds content_of(Holds message, onnx::Field field) {
  using enum Holds;
  static const std::map<std::pair<Holds, onnx::Field>, Holds> kMessages = {
      {{model, onnx::model::graph}, graph},
      {{model, onnx::model::functions}, function},
      {{model, onnx::model::opset_import}, pair},
      {{model, onnx::model::metadata_props}, pair},
      {{graph, onnx::graph::node}, node},
      {{graph, onnx::graph::initializer}, tensor},
      {{graph, onnx::graph::input}, value_info},
      {{graph, onnx::graph::output}, value_info},
      {{node, onnx::node::attribute}, attribute},
      {{node, onnx::node::metadata_props}, pair},
      {{attribute, onnx::attribute::t}, tensor},
      {{attribute, onnx::attribute::g}, graph},
      {{tensor, onnx::tensor::external_data}, pair},
      {{value_info, onnx::value_info::type}, type},
      {{type, onnx::type::tensor_type}, tensor_type},
      {{tensor_type, onnx::type::shape}, shape},
      {{shape, onnx::type::dim}, dimension},
      {{function, onnx::function::node}, node},
      {{function, onnx::function::attribute_proto}, attribute},
      {{function, onnx::function::opset_import}, pair},
  };
  const auto found = kMessages.find({message, field});
  return found != kMessages.end() ? found->second : bytes;
}

void parse_fields(Proto& message, protozero::pbf_reader reader, int depth) {
  constexpr int kDeepest = 200;
  if (depth > kDeepest) throw protozero::exception();
  while (reader.next()) {
    const onnx::Field number = reader.tag();
    if (reader.wire_type() == protozero::pbf_wire_type::varint) {
      message.fields.push_back(integer_field(number, reader.get_int64()));
    } else if (reader.wire_type() == protozero::pbf_wire_type::fixed32) {
      message.fields.push_back({number, Holds::real, reader.get_fixed32()});
    } else if (reader.wire_type() == protozero::pbf_wire_type::fixed64) {
      reader.skip();
    } else if (const Holds holds = content_of(message.holds, number); holds == Holds::bytes) {
      message.fields.push_back(bytes_field(number, reader.get_string()));
    } else {
      parse_fields(message.fields.emplace_back(Proto{number, holds}), reader.get_message(), depth + 1);
    }
  }
}

}  // namespace

Proto* Proto::find(onnx::Field field) {
  const auto found =
      std::find_if(fields.rbegin(), fields.rend(), [&](const Proto& each) { return each.number == field; });
  return found != fields.rend() ? &*found : nullptr;
}

std::vector<Proto*> Proto::all() {
  std::vector<Proto*> found = {this};
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (Proto& field : found[i]->fields) found.push_back(&field);
  }
  return found;
}

std::vector<Proto*> Proto::all(Holds kind) {
  std::vector<Proto*> found = all();
  std::erase_if(found, [&](const Proto* each) { return each->holds != kind; });
  return found;
}

Proto integer_field(onnx::Field number, std::int64_t value) { return {number, Holds::integer, value}; }
Proto bytes_field(onnx::Field number, std::string value) {
  return {number, Holds::bytes, 0, std::move(value)};
}
Proto message_field(onnx::Field number, Holds kind, std::vector<Proto> fields) {
  return {number, kind, 0, {}, std::move(fields)};
}

std::optional<Proto> parse_model(std::string_view file) {
  try {
    Proto model;
    parse_fields(model, {file.data(), file.size()}, 0);
    return model;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::string serialize(const Proto& message) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  for (const Proto& field : message.fields) {
    if (field.holds == Holds::integer) {
      writer.add_int64(field.number, field.integer);
    } else if (field.holds == Holds::real) {
      writer.add_fixed32(field.number, static_cast<std::uint32_t>(field.integer));
    } else {
      writer.add_string(field.number, field.holds == Holds::bytes ? field.bytes : serialize(field));
    }
  }
  return bytes;
}

}  // namespace bitwright::fuzz
