// What an operator is. It has three parts, which run at three times:
//
//   class Softmax final : public Op {
//    public:
//     explicit Softmax(Attributes& attributes) : axis_(attributes.get<Index>("axis", -1)) {}   // on loading
//     Prepared prepare(Inputs& in) const override {                       // when an input's shape changes
//       ...check the inputs, work out sizes...
//       return {{in.type(0)}, [=](const Call& call) { ... }};             // on every run
//     }
//   };
//
// The last part must not allocate: it captures what it needs, and asks for scratch memory.
#pragma once

#include <any>
#include <array>
#include <functional>
#include <memory>
#include <set>
#include <span>

#include "base/thread_pool.h"
#include "graph/graph.h"

namespace bitwright {

/// A node's attributes. One that the operator's constructor does not read makes the node unsupported.
class Attributes {
 public:
  explicit Attributes(const Node& node) : node_(node) {}

  template <class T>
  std::optional<T> find(const std::string& key) {
    read_.insert(key);
    const T* const value = node_.find<T>(key);
    return value != nullptr ? std::optional<T>(*value) : std::nullopt;
  }
  template <class T>
  T get(const std::string& key, const std::type_identity_t<T>& otherwise) {
    return find<T>(key).value_or(otherwise);
  }
  template <class T>
  T require(const std::string& key) {
    std::optional<T> value = find<T>(key);
    if (!value) fail("attribute \"{}\" is missing", key);
    return *std::move(value);
  }
  bool flag(const std::string& key, bool otherwise = false) {
    return get<Index>(key, otherwise ? 1 : 0) != 0;
  }
  /// A string from `choices`, whose first is the default. The error for any other lists them.
  std::string choice(const std::string& key, const std::vector<std::string>& choices);
  /// Accepts an attribute that cannot change our result. Say why at the call.
  void ignore(const std::string& key) { read_.insert(key); }

  const Node& node() const { return node_; }
  void require_all_read() const;

 private:
  const Node& node_;
  std::set<std::string> read_;
};

/// Told of values as they are computed; see `watch` in runtime/execute/program.h.
using Watcher = std::function<void(const std::string& name, const Tensor& value)>;

/// What every step of one run shares.
struct RunContext {
  ThreadPool& pool;
  const Watcher* watcher = nullptr;
};

/// Thrown by `Inputs::value` for a tensor with no elements behind it, as when types are inferred without a
/// run.
struct ValueUnknown : std::exception {};

/// What a shape rule sees: the node's inputs, and after them the values that its subgraphs capture.
class Inputs {
 public:
  /// Null pointers are omitted inputs. `state` outlives the call, and belongs to one step of one execution.
  Inputs(std::span<const Tensor* const> tensors, const RunContext& context, std::any& state)
      : tensors_(tensors), context_(context), state_(state) {}

  std::size_t size() const { return tensors_.size(); }
  bool has(std::size_t i) const { return i < size() && tensors_[i] != nullptr; }
  DType dtype(std::size_t i) const { return at(i).dtype(); }
  const Shape& shape(std::size_t i) const { return at(i).shape(); }
  Index rank(std::size_t i) const { return rank_of(shape(i)); }
  Index count(std::size_t i) const { return at(i).size(); }
  TensorType type(std::size_t i) const { return type_of(at(i)); }
  /// Throws unless input `i` is absent or has this type.
  void require_dtype(std::size_t i, DType expected) const;

  /// The elements of an input, valid until `prepare` returns. The step is prepared again when they change.
  const Tensor& value(std::size_t i);
  /// `value`, for an integer tensor of any width.
  Shape ints(std::size_t i);
  /// `value`, for a tensor that holds one number.
  double scalar(std::size_t i);

  int threads() const { return context_.pool.threads(); }
  /// For operators that must compute their results to know their shapes.
  const RunContext& context() const { return context_; }
  std::any& state() { return state_; }

  const std::vector<std::size_t>& values_used() const { return values_used_; }
  /// For an operator that stands in for another, and hands it the inputs.
  std::span<const Tensor* const> tensors() const { return tensors_; }

 private:
  const Tensor& at(std::size_t i) const;

  std::span<const Tensor* const> tensors_;
  const RunContext& context_;
  std::any& state_;
  std::vector<std::size_t> values_used_;
};

/// One run of a step. Outputs never overlap inputs.
struct Call {
  std::span<const Tensor* const> inputs;
  std::span<Tensor* const> outputs;  ///< one for each type in `Prepared::outputs`, even those not wanted
  ThreadPool& pool;
  std::byte* scratch;  ///< aligned to a cache line
  const Watcher* watcher = nullptr;

  /// Null for an omitted input. The shape rule has checked the element type.
  template <class T = std::byte>
  const T* in(std::size_t i) const {
    return i < inputs.size() && inputs[i] != nullptr ? reinterpret_cast<const T*>(inputs[i]->bytes())
                                                     : nullptr;
  }
  template <class T = std::byte>
  T* out(std::size_t i = 0) const {
    return reinterpret_cast<T*>(outputs[i]->bytes());
  }
};

using Evaluate = std::function<void(const Call&)>;

/// The least that one run of a step must do, beside reading its inputs and writing its outputs. A profile
/// sets it against the peaks of the CPU.
struct Work {
  /// The operands that its kernel multiplies.
  enum class Unit : std::uint8_t { f32, bf16, int16, int8 };
  std::array<double, 4> operations = {};  ///< by `Unit`; a multiply-add counts as two
  double weight_bytes = 0;                ///< of what the operator itself holds, as packed
};

/// An operator, specialized to the shapes of its inputs.
struct Prepared {
  std::vector<TensorType> outputs;
  Evaluate run;  ///< not called if the step has outputs and all are empty
  std::size_t scratch_bytes = 0;
  std::optional<std::vector<Tensor>> lent;
  Work work = {};

  /// The output is the first input's memory under another shape, and nothing runs.
  static Prepared view(TensorType type) { return {{std::move(type)}, nullptr}; }
  /// The outputs are already computed. The tensors must own their memory.
  static Prepared results(std::vector<Tensor> tensors);
  /// The outputs are already computed, in memory that the step's state keeps until it is prepared again,
  /// which it is in every run. Nothing is copied.
  static Prepared lend(std::vector<Tensor> tensors);

  bool is_view() const { return !run && !lent; }
  bool has_work() const;
};

/// Immutable, and shared by every thread that runs the model.
class Op {
 public:
  virtual ~Op() = default;
  virtual Prepared prepare(Inputs& in) const = 0;
};

/// A row of a family's list of operators.
struct OpDef {
  std::string_view name;
  std::unique_ptr<Op> (*make)(Attributes&);
  /// The inputs before `least_inputs` must be given, so rewrites may index them unchecked.
  int least_inputs = 1;
  int most_inputs = 1;
};

inline constexpr int kAnyNumber = 1 << 30;

/// For `OpDef::make`. `arguments` go to the constructor after the attributes.
template <class T, auto... arguments>
std::unique_ptr<Op> make(Attributes& attributes) {
  return std::make_unique<T>(attributes, arguments...);
}

/// Checks the node's inputs and attributes against `definition`, and constructs the operator.
std::unique_ptr<Op> make_op(const OpDef& definition, const Node& node);

/// Prepares and runs an operator once, into new tensors.
std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor* const> inputs, ThreadPool& pool);
/// The same, on the calling thread.
std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor* const> inputs);

}  // namespace bitwright
