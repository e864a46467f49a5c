#include "mutate.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/dtype.h"
#include "proto_tree.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace bitwright::fuzz {
namespace {

constexpr int kTypeCodes = 27;

bool one_in(unsigned count, Random& random) { return random() % count == 0; }

template <class List>
auto& any_of(List& list, Random& random) {
  return list[random() % list.size()];
}

/// Null if the tree has none.
Proto* any_message(Proto& tree, Holds kind, Random& random) {
  const std::vector<Proto*> found = tree.all(kind);
  return found.empty() ? nullptr : any_of(found, random);
}

std::int64_t other_integer(std::int64_t old, Random& random) {
  using Limits = std::numeric_limits<std::int64_t>;
  static constexpr auto kExtremes = std::to_array<std::int64_t>(
      {Limits::min(), Limits::min() + 1, Limits::max(), Limits::max() - 1, 1LL << 62, -(1LL << 62), 1LL << 47,
       1LL << 40, 1LL << 32, 1LL << 31, (1LL << 31) - 1, -(1LL << 31), 1 << 20, 65536, 256, 255});
  if (one_in(4, random)) return any_of(kExtremes, random);
  if (one_in(3, random)) return static_cast<std::int64_t>(static_cast<std::uint64_t>(old) + random() % 3 - 1);
  return one_in(3, random) ? static_cast<std::int64_t>(random() % 70) : static_cast<int>(random() % 8) - 3;
}

float other_real(Random& random) {
  using Limits = std::numeric_limits<float>;
  static constexpr auto kReals =
      std::to_array<float>({0, 1, 2, 0.5F, 1e-3F, 1e10F, 1e-30F, Limits::max(), Limits::denorm_min(),
                            Limits::infinity(), Limits::quiet_NaN()});
  return any_of(kReals, random) * (one_in(3, random) ? -1.0F : 1.0F);
}

// Repeats or cuts the raw data to fill the tensor's shape and type.
void refit(Proto& tensor) {
  constexpr double kMostBytes = 1 << 15;
  const Proto* const code = tensor.find(onnx::tensor::data_type);
  Proto* const raw = tensor.find(onnx::tensor::raw_data);
  if (code == nullptr || raw == nullptr || code->integer < 0 || code->integer >= kTypeCodes) return;
  double bytes = dtype_bits(dtype_from_code(code->integer)) / 8.0;
  for (const Proto& field : tensor.fields) {
    if (field.number == onnx::tensor::dims) bytes *= static_cast<double>(field.integer);
  }
  if (!(bytes >= 0 && bytes <= kMostBytes)) return;
  const std::string old = raw->bytes.empty() ? std::string(1, '\0') : raw->bytes;
  raw->bytes.resize(static_cast<std::size_t>(std::ceil(bytes)));
  for (std::size_t i = 0; i < raw->bytes.size(); ++i) raw->bytes[i] = old[i % old.size()];
}

void change_element(Proto& tensor, Random& random) {
  const Proto* const code = tensor.find(onnx::tensor::data_type);
  Proto* const raw = tensor.find(onnx::tensor::raw_data);
  if (code == nullptr || raw == nullptr) return;
  const auto is = [&](DType dtype) { return code->integer == static_cast<int>(dtype); };
  const std::size_t width = is(DType::i64) ? 8 : is(DType::f32) || is(DType::i32) ? 4 : 1;
  if (raw->bytes.size() < width) return;
  char* const element = &raw->bytes[random() % (raw->bytes.size() / width) * width];
  std::int64_t bits = 0;
  std::memcpy(&bits, element, width);
  bits = is(DType::f32) ? std::bit_cast<std::uint32_t>(other_real(random)) : other_integer(bits, random);
  std::memcpy(element, &bits, width);
}

// Every axis of one size gets another, so that the operands still agree.
void resize_everywhere(Proto& model, Random& random) {
  std::vector<Proto*> sizes;
  for (Proto* message : model.all()) {
    if (message->holds != Holds::tensor && message->holds != Holds::dimension) continue;
    for (Proto& field : message->fields) {
      if (field.number == onnx::tensor::dims)
        sizes.push_back(&field);  // a dimension's value has that number too
    }
  }
  if (sizes.empty()) return;
  const std::int64_t old = any_of(sizes, random)->integer;
  const std::int64_t size = one_in(4, random) ? 0 : other_integer(old, random);
  for (Proto* each : sizes) each->integer = each->integer == old ? size : each->integer;
}

void retype_everywhere(Proto& model, Random& random) {
  std::vector<Proto*> codes;
  for (Proto* tensor : model.all(Holds::tensor)) codes.push_back(tensor->find(onnx::tensor::data_type));
  for (Proto* type : model.all(Holds::tensor_type)) codes.push_back(type->find(onnx::type::elem_type));
  std::erase(codes, nullptr);
  if (codes.empty()) return;
  const std::int64_t old = any_of(codes, random)->integer;
  const auto code = static_cast<std::int64_t>(random() % kTypeCodes);
  for (Proto* each : codes) each->integer = each->integer == old ? code : each->integer;
}

bool names_value(const Proto& message, const Proto& field) {
  if (message.holds == Holds::node)
    return field.number == onnx::node::input || field.number == onnx::node::output;
  if (message.holds == Holds::tensor) return field.number == onnx::tensor::name;
  return message.holds == Holds::value_info && field.number == onnx::value_info::name;
}

std::vector<Proto*> value_names(Proto& tree) {
  std::vector<Proto*> names;
  for (Proto* message : tree.all()) {
    for (Proto& field : message->fields) {
      if (names_value(*message, field)) names.push_back(&field);
    }
  }
  return names;
}

void rewire(Proto& model, Random& random) {
  const std::vector<Proto*> names = value_names(model);
  if (!names.empty()) any_of(names, random)->bytes = one_in(4, random) ? "" : any_of(names, random)->bytes;
}

void change_field(Proto& message, Random& random) {
  if (message.fields.empty()) return;
  const auto field = message.fields.begin() + static_cast<std::ptrdiff_t>(random() % message.fields.size());
  if (one_in(6, random)) {
    message.fields.erase(field);
  } else if (field->holds >= Holds::model || one_in(6, random)) {
    message.fields.insert(field, Proto(*field));
  } else if (field->holds == Holds::bytes) {
    field->bytes = mutate_bytes(field->bytes);
  } else {
    field->integer = field->holds == Holds::real ? std::bit_cast<std::uint32_t>(other_real(random))
                                                 : other_integer(field->integer, random);
  }
}

void change_attribute_value(Proto& attribute, Random& random) {
  const auto is_label = [](const Proto& field) {
    return field.number == onnx::attribute::name || field.number == onnx::attribute::type;
  };
  const auto values = std::ranges::stable_partition(attribute.fields, is_label);
  Proto value{.fields = {values.begin(), values.end()}};
  attribute.fields.erase(values.begin(), values.end());
  change_field(value, random);
  attribute.fields.insert(attribute.fields.end(), value.fields.begin(), value.fields.end());
}

void change_model(Proto& model, Random& random) {
  const auto change = [&](Holds kind, void (*how)(Proto&, Random&)) {
    Proto* const message = any_message(model, kind, random);
    message != nullptr ? how(*message, random) : resize_everywhere(model, random);
  };
  static constexpr std::array kOthers = {Holds::graph, Holds::attribute, Holds::function,   Holds::pair,
                                         Holds::model, Holds::shape,     Holds::tensor_type};
  const unsigned choice = random() % 20;
  if (choice < 5) return change(Holds::attribute, change_attribute_value);
  if (choice < 8) return change(Holds::tensor, change_element);
  if (choice < 10) return resize_everywhere(model, random);
  if (choice < 11) return retype_everywhere(model, random);
  if (choice < 13) return rewire(model, random);
  if (choice < 15) return change(Holds::tensor, change_field);
  if (choice < 16) return change(Holds::node, change_field);
  if (choice < 17) return change(Holds::dimension, change_field);
  change(choice < 18 ? Holds::shape : any_of(kOthers, random), change_field);
}

void borrow_field(Proto& model, Proto& donor, Random& random) {
  static constexpr std::array kKinds = {Holds::node, Holds::node, Holds::node, Holds::attribute,
                                        Holds::model};
  const Holds kind = any_of(kKinds, random);
  Proto* const to = any_message(model, kind, random);
  Proto* const from = any_message(donor, kind, random);
  if (to == nullptr || from == nullptr || from->fields.empty()) return;
  if (kind == Holds::node && one_in(2, random)) {  // another operator on the same values
    std::erase_if(to->fields, [&](const Proto& field) { return !names_value(*to, field); });
    std::ranges::copy_if(from->fields, std::back_inserter(to->fields),
                         [&](const Proto& field) { return !names_value(*from, field); });
  } else {
    to->fields.push_back(any_of(from->fields, random));
  }
}

void append_graph(Proto& model, Proto& donor, Random& random) {
  Proto* const first = model.find(onnx::model::graph);
  Proto* const second = donor.find(onnx::model::graph);
  if (first == nullptr || second == nullptr) return;
  Proto* const result = first->find(onnx::graph::output);
  Proto* const input = second->find(onnx::graph::input);
  if (result == nullptr || input == nullptr || result->fields.empty() || input->fields.empty()) return;
  const std::string joint = result->fields[0].bytes;
  const std::string replaced = input->fields[0].bytes;
  const auto suffix = static_cast<char>('a' + random() % 26);
  second->fields.erase(second->fields.begin() + (input - second->fields.data()));
  first->fields.erase(first->fields.begin() + (result - first->fields.data()));
  for (Proto* name : value_names(*second)) {
    if (!name->bytes.empty()) name->bytes = name->bytes == replaced ? joint : name->bytes + suffix;
  }
  first->fields.insert(first->fields.end(), second->fields.begin(), second->fields.end());
}

/// The start and the length of the run around a random place that has none of `ends`.
std::pair<std::size_t, std::size_t> any_run(const std::string& text, const char* ends, Random& random) {
  const std::size_t begin = text.find_last_of(ends, random() % text.size()) + 1;
  return {begin, std::min(text.find_first_of(ends, begin), text.size()) - begin};
}

}  // namespace

std::string mutate_bytes(std::string bytes) {
  constexpr std::size_t kRoom = 64;
  const std::size_t size = bytes.size();
  bytes.resize(size + kRoom);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

std::string mutate_model(const std::string& file, Random& random) {
  std::optional<Proto> model = parse_model(file);
  if (!model || one_in(12, random)) return mutate_bytes(file);
  change_model(*model, random);
  for (Proto* tensor : model->all(Holds::tensor)) refit(*tensor);
  return serialize(*model);
}

std::string cross_models(const std::string& file, const std::string& donor, Random& random) {
  std::optional<Proto> model = parse_model(file);
  // libFuzzer crosses as often as it mutates, and most crosses are refused at once.
  std::optional<Proto> other = one_in(3, random) ? parse_model(donor) : std::nullopt;
  if (!model || !other) return mutate_model(file, random);
  one_in(2, random) ? append_graph(*model, *other, random) : borrow_field(*model, *other, random);
  return serialize(*model);
}

std::string cross_texts(std::string text, const std::string& donor, Random& random) {
  if (text.empty() || donor.empty()) return text + donor;
  const bool by_lines = one_in(3, random);
  const char* const ends = by_lines ? "\n" : " \n\"',:=()[]{}<>";
  const auto [begin, length] = any_run(text, ends, random);
  const auto [donor_begin, donor_length] = any_run(donor, ends, random);
  const std::string run = donor.substr(donor_begin, donor_length);
  if (by_lines && one_in(2, random)) return text.insert(begin, run + "\n");
  const bool is_number = length > 0 && text[begin] >= '0' && text[begin] <= '9';
  return text.replace(begin, length, is_number ? std::to_string(other_integer(1, random)) : run);
}

}  // namespace bitwright::fuzz
