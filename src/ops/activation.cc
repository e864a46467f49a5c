#include "ops/activation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/operands.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

using Kind = Activation::Kind;
using Formula = double (*)(double x, double alpha, double beta);

/// An attribute and its default. With no name, a constant.
struct Parameter {
  const char* name = nullptr;
  float value = 0;
};

struct Definition {
  std::string_view op;
  Formula formula;
  std::optional<Kind> kernel;  ///< takes the place of `formula` for float32
  Parameter alpha;
  Parameter beta;
  void (*composed)(const float* x, float alpha, float* y,
                   Index n) = nullptr;  ///< likewise, from several kernels
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double elu(double x, double alpha) { return x < 0 ? alpha * std::expm1(x) : x; }
double hard_sigmoid(double x, double alpha, double beta) { return std::clamp(alpha * x + beta, 0.0, 1.0); }

double gelu_tanh(double x, double /*alpha*/, double /*beta*/) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

double shrink(double x, double threshold, double bias) {
  if (x < -threshold) return x + bias;
  return x > threshold ? x - bias : 0;
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// y = exp(min(x, limit))
void limited_exp(const float* x, float limit, float* y, Index n) {
  vector_kernels().activate({Kind::clamp, -kInfinity, limit}, x, y, n);
  vector_kernels().activate({Kind::exp}, y, y, n);
}

void composed_elu(const float* x, float alpha, float* y, Index n) {
  limited_exp(x, 0, y, n);
  for (Index i = 0; i < n; ++i) y[i] = std::max(x[i], 0.0F) + alpha * (y[i] - 1);
}

// With e = exp(x), tanh(softplus(x)) is e(e + 2) / (e(e + 2) + 2). That is 1 in float32 well before x = 20.
void composed_mish(const float* x, float /*alpha*/, float* y, Index n) {
  limited_exp(x, 20, y, n);
  for (Index i = 0; i < n; ++i) {
    const float numerator = y[i] * (y[i] + 2);
    y[i] = x[i] * (numerator / (numerator + 2));
  }
}

constexpr auto kDefinitions = std::to_array<Definition>({
    {"Relu",
     [](double x, double, double) { return std::max(x, 0.0); },
     Kind::clamp,
     {},
     {nullptr, kInfinity}},
    {"LeakyRelu",
     [](double x, double a, double) { return x < 0 ? a * x : x; },
     Kind::leaky_relu,
     {"alpha", 0.01F}},
    {"HardSigmoid", hard_sigmoid, Kind::hard_sigmoid, {"alpha", 0.2F}, {"beta", 0.5F}},
    {"HardSwish", [](double x, double, double) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); },
     Kind::hard_swish},
    {"Sigmoid", [](double x, double, double) { return sigmoid(x); }, Kind::sigmoid},
    {"Swish", [](double x, double a, double) { return x * sigmoid(a * x); }, Kind::silu, {"alpha", 1}},
    {"Tanh", [](double x, double, double) { return std::tanh(x); }, Kind::tanh},
    {"Gelu", [](double x, double, double) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; },
     Kind::gelu},
    {"Exp", [](double x, double, double) { return std::exp(x); }, Kind::exp},
    {"Erf", [](double x, double, double) { return std::erf(x); }, Kind::erf},
    {"Elu", [](double x, double a, double) { return elu(x, a); }, {}, {"alpha", 1}, {}, composed_elu},
    {"Celu", [](double x, double a, double) { return x < 0 ? a * std::expm1(x / a) : x; }, {}, {"alpha", 1}},
    {"Selu",
     [](double x, double a, double b) { return b * elu(x, a); },
     {},
     {"alpha", 1.67326319F},
     {"gamma", 1.05070102F}},
    {"Softplus", [](double x, double, double) { return softplus(x); }},
    {"Mish", [](double x, double, double) { return x * std::tanh(softplus(x)); }, {}, {}, {}, composed_mish},
    {"ThresholdedRelu", [](double x, double a, double) { return x > a ? x : 0; }, {}, {"alpha", 1}},
    {"Shrink", shrink, {}, {"lambd", 0.5F}, {"bias", 0}},
});

const Definition* find_definition(const Node& node) {
  const auto* const found = std::ranges::find_if(
      kDefinitions, [&](const Definition& definition) { return node.is(definition.op); });
  return found == kDefinitions.end() ? nullptr : found;
}

template <class T>
Prepared integer_relu(const Inputs& in) {
  return {{in.type(0)}, [count = in.count(0)](const Call& call) {
            for (Index i = 0; i < count; ++i) call.out<T>()[i] = std::max<T>(call.in<T>(0)[i], 0);
          }};
}

class Activate final : public Op {
 public:
  explicit Activate(Attributes& attributes) : Activate(attributes, *find_definition(attributes.node())) {}

  Activate(Attributes& attributes, const Definition& definition)
      : formula_(definition.formula),
        composed_(definition.composed),
        kind_(definition.kernel),
        alpha_(read(attributes, definition.alpha)),
        beta_(read(attributes, definition.beta)) {
    if (kind_ == Kind::gelu && attributes.choice("approximate", {"none", "tanh"}) == "tanh") {
      formula_ = gelu_tanh;
      kind_ = Kind::gelu_tanh;
    }
  }

  std::optional<Activation> activation() const {
    return kind_ ? std::optional(Activation{*kind_, alpha_, beta_}) : std::nullopt;
  }

  template <class T>
  void apply(const T* x, T* y, Index n) const {
    if constexpr (std::is_same_v<T, float>) {
      if (composed_ != nullptr) {
        composed_(x, alpha_, y, n);
        return;
      }
      if (kind_) {
        vector_kernels().activate({*kind_, alpha_, beta_}, x, y, n);
        return;
      }
    }
    for (Index i = 0; i < n; ++i) y[i] = static_cast<T>(formula_(x[i], alpha_, beta_));
  }

  Prepared prepare(Inputs& in) const override {
    if (kind_ == Kind::clamp && is_integer(in.dtype(0))) {
      return dispatch(IntegerTypes{}, in.dtype(0), [&]<class T>(T) { return integer_relu<T>(in); });
    }
    return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
      return {{in.type(0)}, [this, count = in.count(0)](const Call& call) {
                call.pool.run_ranges(count, kGrain / 2, [&](Index begin, Index end) {
                  apply(call.in<T>(0) + begin, call.out<T>() + begin, end - begin);
                });
              }};
    });
  }

 private:
  static float read(Attributes& attributes, Parameter parameter) {
    return parameter.name != nullptr ? attributes.get<float>(parameter.name, parameter.value)
                                     : parameter.value;
  }

  Formula formula_;
  decltype(Definition::composed) composed_;
  std::optional<Kind> kind_;
  float alpha_;
  float beta_;
};

/// SwiGLU and GeGLU: an activation of the first input, times the second.
class Gate final : public Op {
 public:
  Gate(Attributes& attributes, Kind kind)
      : activate_(attributes, *std::ranges::find(kDefinitions, kind, &Definition::kernel)) {}

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(1, in.dtype(0));
    require_shape(in, 1, in.shape(0));
    return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
      return {{in.type(0)}, [this, count = in.count(0)](const Call& call) {
                call.pool.run_ranges(count, kGrain / 2, [&](Index begin, Index end) {
                  T* const y = call.out<T>();
                  const T* const factors = call.in<T>(1);
                  activate_.apply(call.in<T>(0) + begin, y + begin, end - begin);
                  for (Index i = begin; i < end; ++i) y[i] *= factors[i];
                });
              }};
    });
  }

 private:
  Activate activate_;
};

}  // namespace

std::optional<Activation> activation_of(const Node& node) {
  if (find_definition(node) == nullptr || node.inputs.size() != 1 || !node.has_input(0)) return std::nullopt;
  try {
    Attributes attributes(node);
    const Activate op(attributes);
    attributes.require_all_read();
    return op.activation();
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::vector<OpDef> activation_ops() {
  std::vector<OpDef> ops = {{"SwiGLU", make<Gate, Kind::silu>, 2, 2},
                            {"GeGLU", make<Gate, Kind::gelu>, 2, 2}};
  for (const Definition& definition : kDefinitions) ops.push_back({definition.op, make<Activate>});
  return ops;
}

}  // namespace bitwright
