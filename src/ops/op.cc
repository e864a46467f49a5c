#include "ops/op.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/memory.h"

namespace bitwright {

std::string Attributes::choice(const std::string& key, const std::vector<std::string>& choices) {
  auto value = get<std::string>(key, choices[0]);
  if (std::ranges::find(choices, value) == choices.end()) {
    fail(R"({} "{}" is not supported; use "{}")", key, value, join(choices, R"(" or ")"));
  }
  return value;
}

void Attributes::require_all_read() const {
  for (const auto& [key, value] : node_.attributes) {
    if (!read_.contains(key)) fail("attribute \"{}\" is not supported", key);
  }
}

const Tensor& Inputs::at(std::size_t i) const {
  if (!has(i)) fail("input {} is missing", i);
  return *tensors_[i];
}

void Inputs::require_dtype(std::size_t i, DType expected) const {
  if (has(i) && dtype(i) != expected) {
    fail("input {} must be {}, found {}", i, dtype_name(expected), dtype_name(dtype(i)));
  }
}

const Tensor& Inputs::value(std::size_t i) {
  const Tensor& tensor = at(i);
  if (detail::elements_in_place(tensor) == nullptr && tensor.size() > 0) throw ValueUnknown();
  values_used_.push_back(i);
  return tensor;
}

Shape Inputs::ints(std::size_t i) {
  const Tensor& tensor = value(i);
  return dispatch(IntegerTypes{}, tensor.dtype(), [&]<class T>(T) {
    const std::span<const T> values = tensor.values<T>();
    return Shape(values.begin(), values.end());
  });
}

double Inputs::scalar(std::size_t i) {
  if (count(i) != 1) fail("input {} must hold one value, found shape {}", i, to_string(shape(i)));
  const Tensor& tensor = value(i);
  return dispatch(NativeTypes{}, tensor.dtype(),
                  [&]<class T>(T) { return static_cast<double>(tensor.values<T>()[0]); });
}

Prepared Prepared::results(std::vector<Tensor> tensors) {
  Prepared prepared;
  for (const Tensor& tensor : tensors) prepared.outputs.push_back(type_of(tensor));
  prepared.run = [tensors = std::move(tensors)](const Call& call) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      std::copy_n(tensors[i].bytes(), tensors[i].byte_size(), call.out(i));
    }
  };
  return prepared;
}

Prepared Prepared::lend(std::vector<Tensor> tensors) {
  Prepared prepared;
  for (const Tensor& tensor : tensors) prepared.outputs.push_back(type_of(tensor));
  prepared.lent = std::move(tensors);
  return prepared;
}

bool Prepared::has_work() const {
  const auto is_empty = [](const TensorType& type) { return element_count(type.shape) == 0; };
  return run && (outputs.empty() || !std::ranges::all_of(outputs, is_empty));
}

std::unique_ptr<Op> make_op(const OpDef& definition, const Node& node) {
  for (int i = 0; i < definition.least_inputs; ++i) {
    if (!node.has_input(i)) fail("input {} is missing", i);
  }
  if (std::ssize(node.inputs) > definition.most_inputs) {
    fail("it has {} inputs, but takes at most {}", node.inputs.size(), definition.most_inputs);
  }
  Attributes attributes(node);
  std::unique_ptr<Op> op = definition.make(attributes);
  attributes.require_all_read();
  return op;
}

std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor* const> inputs) {
  ThreadPool pool(1);
  return evaluate(op, inputs, pool);
}

std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor* const> inputs, ThreadPool& pool) {
  const RunContext context{pool};
  std::any state;
  Inputs in(inputs, context, state);
  const Prepared prepared = op.prepare(in);
  if (prepared.is_view()) return {inputs[0]->reshaped(prepared.outputs[0].shape)};
  std::vector<Tensor> results;
  std::vector<Tensor*> outputs;
  results.reserve(prepared.outputs.size());
  for (const TensorType& type : prepared.outputs)
    outputs.push_back(&results.emplace_back(type.dtype, type.shape));
  Buffer scratch;
  if (prepared.has_work()) prepared.run({inputs, outputs, pool, scratch.reserve(prepared.scratch_bytes)});
  return results;
}

}  // namespace bitwright
