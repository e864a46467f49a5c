// If, Loop and Scan. The shapes of their results depend on data, so they do all their work in `prepare`, in
// every run, and then lend the memory that holds the results. Each keeps a nested Execution, whose own steps
// are prepared again only when their shapes change.
#include <algorithm>
#include <array>
#include <limits>

#include "runtime/execute/execution.h"
#include "runtime/execute/runtime_ops.h"

namespace bitwright {
namespace {

using Tensors = std::vector<const Tensor*>;

// A subgraph, which takes its own inputs and then all the values that the node captures.
struct Body {
  Body(Attributes& attributes, const std::string& key)
      : Body(*attributes.require<Subgraph>(key), captured_values(attributes.node())) {}
  Body(const Graph& graph, const std::vector<std::string>& captured)
      : program(graph, captured), input_count(graph.inputs.size()), outputs(graph.outputs) {}

  Program program;
  std::size_t input_count;
  std::vector<ValueInfo> outputs;
};

// The inputs of the step from `first` on.
void append_inputs(Inputs& in, std::size_t first, Tensors& tensors) {
  for (std::size_t i = first; i < in.size(); ++i) tensors.push_back(&in.value(i));
}

// std::any needs a type that can be copied, which an Execution cannot.
template <class State, class... Arguments>
State& state_of(Inputs& in, const Arguments&... arguments) {
  if (!in.state().has_value()) in.state() = std::make_shared<State>(arguments...);
  return *std::any_cast<std::shared_ptr<State>&>(in.state());
}

// A copy of a tensor, in memory that is kept for the next one.
class Copy {
 public:
  const Tensor& set(const Tensor& source) {
    tensor_ = Tensor(source.dtype(), source.shape(), memory_.reserve(source.byte_size()));
    std::copy_n(source.bytes(), source.byte_size(), tensor_.bytes());
    return tensor_;
  }

 private:
  Buffer memory_;
  Tensor tensor_;
};

bool is_known(const Tensor& tensor) { return tensor.dtype() != DType::undefined; }
std::uint64_t known_bytes(const Tensor& tensor) { return is_known(tensor) ? tensor.byte_size() : 0; }

class If final : public ControlFlow {
 public:
  explicit If(Attributes& attributes) : then_(attributes, "then_branch"), else_(attributes, "else_branch") {
    for (const Body* branch : {&then_, &else_}) {
      if (branch->input_count != 0 || branch->outputs.size() != attributes.node().outputs.size()) {
        fail("a branch must have no inputs and {} outputs, found {} and {}", attributes.node().outputs.size(),
             branch->input_count, branch->outputs.size());
      }
    }
  }

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(0, DType::boolean);
    auto& state = state_of<State>(in, *this);
    Execution& branch = in.scalar(0) != 0 ? state.then_branch : state.else_branch;
    Tensors captured;
    append_inputs(in, 1, captured);
    branch.run(captured, in.context());

    // A result that is a view of a captured value would be overwritten once that has had its last reader.
    std::vector<Tensor> results;
    for (std::size_t i = 0; i < state.copies.size(); ++i) {
      const Tensor& result = branch.output(i);
      const auto is_viewed = [&](const Tensor* value) {  // a cache's view owns its memory
        return !detail::is_cache_view(result) && detail::elements_in_place(*value) == result.bytes();
      };
      results.push_back(std::ranges::any_of(captured, is_viewed) ? state.copies[i].set(result) : result);
    }
    return Prepared::lend(std::move(results));
  }

  // Either branch may run, and each keeps its memory.
  Rehearsed rehearse(std::span<const Tensor> inputs, RehearseBody rehearse_body) const override {
    std::vector<Tensor> outputs = rehearse_body(then_.program, inputs.subspan(1));
    const std::vector<Tensor> others = rehearse_body(else_.program, inputs.subspan(1));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!is_known(outputs[i]) || known_bytes(others[i]) > known_bytes(outputs[i])) outputs[i] = others[i];
    }
    return {std::move(outputs)};
  }

 private:
  struct State {
    explicit State(const If& op)
        : then_branch(op.then_.program), else_branch(op.else_.program), copies(op.then_.outputs.size()) {}

    Execution then_branch;
    Execution else_branch;
    std::vector<Copy> copies;
  };

  Body then_;
  Body else_;
};

// Where the slices of a scanned input or output lie in it.
struct ScanOrder {
  Index axis = 0;
  bool backwards = false;
};

// Calls `copy(offset in the whole, offset in the slice, bytes)` for each run of bytes of one step's slice.
template <class CopyRun>
void for_each_run(const Tensor& whole, ScanOrder order, Index step, const CopyRun& copy) {
  if (dtype_bits(whole.dtype()) < 8) fail("cannot scan a tensor of {}", dtype_name(whole.dtype()));
  const Shape& shape = whole.shape();
  const Index axis = normalize_axis(order.axis, rank_of(shape));
  const Index position = order.backwards ? shape[axis] - 1 - step : step;
  const std::size_t bytes = byte_size(whole.dtype(), element_count(shape, axis + 1, rank_of(shape)));
  for (Index run = 0, runs = element_count(shape, 0, axis); run < runs; ++run) {
    copy((run * shape[axis] + position) * bytes, run * bytes, bytes);
  }
}

// One scan output: a slice from each iteration.
class Stack {
 public:
  // With no iteration to tell, the slices have the type that the body declares.
  void restart(const ValueInfo& declared) {
    slice_ = {declared.dtype == DType::undefined ? DType::f32 : declared.dtype, {}};
    for (const Dimension& axis : declared.shape.value_or(std::vector<Dimension>())) {
      slice_.shape.push_back(axis.size.value_or(0));
    }
    count_ = 0;
    bytes_.clear();
  }

  void push(const Tensor& slice) {
    if (count_++ == 0) slice_ = type_of(slice);
    if (type_of(slice) != slice_) {
      fail("a scan output changed from {} to {}", to_string(slice_), to_string(type_of(slice)));
    }
    bytes_.insert(bytes_.end(), slice.bytes(), slice.bytes() + slice.byte_size());
  }

  Tensor join(ScanOrder order) {
    Shape shape = slice_.shape;
    shape.insert(shape.begin() + normalize_axis(order.axis, rank_of(shape) + 1), count_);
    Tensor whole(slice_.dtype, shape, joined_.reserve(bytes_.size()));
    for (Index step = 0; step < count_; ++step) {
      const std::byte* const slice = bytes_.data() + step * (std::ssize(bytes_) / count_);
      for_each_run(whole, order, step, [&](std::size_t to, std::size_t from, std::size_t bytes) {
        std::copy_n(slice + from, bytes, whole.bytes() + to);
      });
    }
    return whole;
  }

 private:
  TensorType slice_;
  Index count_ = 0;
  std::vector<std::byte> bytes_;
  Buffer joined_;
};

// What Loop and Scan share. The body's inputs are `first_input` others, the carried values, and the rest. Its
// outputs are `first_output` others, the carried values, and the slices of the scan outputs.
class Iteration {
 public:
  struct Layout {
    std::size_t first_input;
    std::size_t first_output;
    std::size_t carried;
  };

  Iteration(const Body& body, Layout layout)
      : body_(body),
        layout_(layout),
        execution_(body.program),
        copies_(layout.carried),
        stacks_(body.outputs.size() - layout.first_output - layout.carried) {}

  // `arguments` are the body's inputs, with the initial carried values. The caller updates the others.
  void start(Tensors arguments) {
    arguments_ = std::move(arguments);
    for (std::size_t i = 0; i < layout_.carried; ++i) carry(i, *arguments_[layout_.first_input + i]);
    for (std::size_t i = 0; i < stacks_.size(); ++i) stacks_[i].restart(body_.outputs[first_slice() + i]);
  }

  void step(const RunContext& context) {
    execution_.run(arguments_, context);
    turn_ ^= 1U;
    for (std::size_t i = 0; i < layout_.carried; ++i) carry(i, execution_.output(layout_.first_output + i));
    for (std::size_t i = 0; i < stacks_.size(); ++i) stacks_[i].push(execution_.output(first_slice() + i));
  }

  const Tensor& output(std::size_t i) const { return execution_.output(i); }

  // `orders` is empty, or has an entry for each scan output.
  Prepared finish(const std::vector<ScanOrder>& orders) {
    std::vector<Tensor> results;
    for (std::size_t i = 0; i < layout_.carried; ++i) results.push_back(*arguments_[layout_.first_input + i]);
    for (std::size_t i = 0; i < stacks_.size(); ++i) {
      results.push_back(stacks_[i].join(orders.empty() ? ScanOrder() : orders[i]));
    }
    return Prepared::lend(std::move(results));
  }

 private:
  std::size_t first_slice() const { return layout_.first_output + layout_.carried; }
  void carry(std::size_t i, const Tensor& value) {
    arguments_[layout_.first_input + i] = &copies_[i][turn_].set(value);
  }

  const Body& body_;
  Layout layout_;
  Execution execution_;
  Tensors arguments_;
  // Two copies take turns, since any of the body's outputs may be a view of any of its inputs.
  std::vector<std::array<Copy, 2>> copies_;
  unsigned turn_ = 0;
  std::vector<Stack> stacks_;
};

// From the carried values and the slices that one iteration gives. `orders` is as for `Iteration::finish`.
ControlFlow::Rehearsed rehearse_iterations(std::span<const Tensor> results, std::size_t carried,
                                           std::optional<Index> steps, const std::vector<ScanOrder>& orders) {
  ControlFlow::Rehearsed whole{std::vector<Tensor>(results.size())};
  for (std::size_t i = 0; i < results.size(); ++i) {
    const bool is_stacked = i >= carried;
    if (!is_known(results[i]) || (is_stacked && !steps)) continue;
    Shape shape = results[i].shape();
    if (is_stacked) {
      const Index axis = orders.empty() ? 0 : orders[i - carried].axis;
      shape.insert(shape.begin() + normalize_axis(axis, rank_of(shape) + 1), *steps);
    }
    whole.outputs[i] = Tensor(results[i].dtype(), shape, nullptr);
    // A carried value has two copies. A stack doubles as it grows, and is then joined.
    whole.own_bytes += (is_stacked ? 3 : 2) * whole.outputs[i].byte_size();
  }
  return whole;
}

class Loop final : public ControlFlow {
 public:
  explicit Loop(Attributes& attributes)
      : body_(attributes, "body"), own_inputs_(attributes.node().inputs.size()) {
    if (body_.input_count != carried() + 2 || body_.outputs.size() < carried() + 1) {
      fail("with {} carried values the body must have {} inputs and at least {} outputs, found {} and {}",
           carried(), carried() + 2, carried() + 1, body_.input_count, body_.outputs.size());
    }
  }

  Prepared prepare(Inputs& in) const override {
    const bool has_count = own_inputs_ > 0 && in.has(0);
    const bool has_condition = own_inputs_ > 1 && in.has(1);
    if (has_count && in.count(0) != 1) fail("the trip count has shape {}", to_string(in.shape(0)));
    const Index limit = has_count ? in.ints(0)[0] : std::numeric_limits<Index>::max();
    Index number = 0;
    bool going = !has_condition || in.scalar(1) != 0;
    const Tensor number_tensor(DType::i64, {}, &number);
    const Tensor going_tensor(DType::boolean, {}, &going);
    Tensors arguments = {&number_tensor, &going_tensor};
    append_inputs(in, std::min<std::size_t>(own_inputs_, 2), arguments);

    auto& iteration = state_of<Iteration>(in, body_, Iteration::Layout{2, 1, carried()});
    // As in ONNX Runtime, the body's condition ends the loop even if the node has none.
    for (iteration.start(std::move(arguments)); going && number < limit; ++number) {
      iteration.step(in.context());
      const Tensor& condition = iteration.output(0);
      if (condition.size() != 1) fail("the body's condition has shape {}", to_string(condition.shape()));
      going = condition.values<bool>()[0];
    }
    return iteration.finish({});
  }

  // A condition may end the loop at any time, and then its count is only a bound, and often a huge one.
  Rehearsed rehearse(std::span<const Tensor> inputs, RehearseBody rehearse_body) const override {
    std::vector<Tensor> arguments = {{DType::i64, {}, nullptr}, {DType::boolean, {}, nullptr}};
    const std::span<const Tensor> others = inputs.subspan(std::min<std::size_t>(own_inputs_, 2));
    arguments.insert(arguments.end(), others.begin(), others.end());
    const std::vector<Tensor> results = rehearse_body(body_.program, arguments);
    return rehearse_iterations(std::span(results).subspan(1), carried(), std::nullopt, {});
  }

 private:
  std::size_t carried() const { return std::max<std::size_t>(own_inputs_, 2) - 2; }

  Body body_;
  std::size_t own_inputs_;
};

std::vector<ScanOrder> read_scan_orders(Attributes& attributes, const std::string& prefix,
                                        std::size_t count) {
  const auto axes = attributes.get<Shape>(prefix + "_axes", Shape(count, 0));
  const auto directions = attributes.get<Shape>(prefix + "_directions", Shape(count, 0));
  if (axes.size() != count || directions.size() != count) {
    fail("{0}_axes and {0}_directions must have {1} entries", prefix, count);
  }
  std::vector<ScanOrder> orders(count);
  for (std::size_t i = 0; i < count; ++i) orders[i] = {axes[i], directions[i] != 0};
  return orders;
}

class Scan final : public ControlFlow {
 public:
  explicit Scan(Attributes& attributes) : body_(attributes, "body") {
    const auto scanned = attributes.require<Index>("num_scan_inputs");
    const std::size_t inputs = attributes.node().inputs.size();
    if (scanned < 1 || std::cmp_greater(scanned, inputs)) {
      fail("num_scan_inputs is {}, but the node has {} inputs", scanned, inputs);
    }
    carried_ = inputs - scanned;
    if (body_.input_count != inputs || body_.outputs.size() < carried_) {
      fail("the body must have {} inputs and at least {} outputs, found {} and {}", inputs, carried_,
           body_.input_count, body_.outputs.size());
    }
    input_orders_ = read_scan_orders(attributes, "scan_input", scanned);
    output_orders_ = read_scan_orders(attributes, "scan_output", body_.outputs.size() - carried_);
  }

  Prepared prepare(Inputs& in) const override {
    Tensors given;
    append_inputs(in, 0, given);
    Tensors arguments = given;
    std::vector<Tensor> slices(input_orders_.size());
    Index steps = 0;
    for (std::size_t i = 0; i < slices.size(); ++i) {
      Shape shape = in.shape(carried_ + i);
      const Index axis = normalize_axis(input_orders_[i].axis, rank_of(shape));
      if (i > 0 && shape[axis] != steps) fail("the scan inputs have lengths {} and {}", steps, shape[axis]);
      steps = shape[axis];
      shape.erase(shape.begin() + axis);
      slices[i] = Tensor(in.dtype(carried_ + i), shape);
      arguments[carried_ + i] = &slices[i];
    }

    auto& iteration = state_of<Iteration>(in, body_, Iteration::Layout{0, 0, carried_});
    iteration.start(std::move(arguments));
    for (Index step = 0; step < steps; ++step) {
      for (std::size_t i = 0; i < slices.size(); ++i) {
        const Tensor& whole = *given[carried_ + i];
        for_each_run(whole, input_orders_[i], step, [&](std::size_t from, std::size_t to, std::size_t bytes) {
          std::copy_n(whole.bytes() + from, bytes, slices[i].bytes() + to);
        });
      }
      iteration.step(in.context());
    }
    return iteration.finish(output_orders_);
  }

  Rehearsed rehearse(std::span<const Tensor> inputs, RehearseBody rehearse_body) const override {
    std::vector<Tensor> arguments(inputs.begin(), inputs.end());
    std::optional<Index> steps;
    for (std::size_t i = 0; i < input_orders_.size(); ++i) {
      Tensor& scanned = arguments[carried_ + i];
      if (!is_known(scanned)) continue;
      Shape shape = scanned.shape();
      const Index axis = normalize_axis(input_orders_[i].axis, rank_of(shape));
      steps = shape[axis];
      shape.erase(shape.begin() + axis);
      scanned = Tensor(scanned.dtype(), shape, nullptr);
    }
    return rehearse_iterations(rehearse_body(body_.program, arguments), carried_, steps, output_orders_);
  }

 private:
  Body body_;
  std::size_t carried_ = 0;
  std::vector<ScanOrder> input_orders_;
  std::vector<ScanOrder> output_orders_;
};

}  // namespace

std::vector<OpDef> control_flow_ops() {
  return {
      {"If", make<If>},
      {"Loop", make<Loop>, 0, kAnyNumber},
      {"Scan", make<Scan>, 1, kAnyNumber},
  };
}

}  // namespace bitwright
