// Elementwise operators of two or more inputs, with broadcasting.
#include <cmath>
#include <utility>

#include "kernels/vector/vector.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

using Run = StridedLoop::Run;

/// Computes one run of `y`, which may be `a`.
using RunKernel = void (*)(const Run& run, const std::byte* a, const std::byte* b, std::byte* y);

struct Kernel {
  RunKernel compute;
  DType result;
};

/// Finds the kernel for two operand types, or throws.
using KernelPicker = Kernel (*)(DType a, DType b);

template <class F, class A, class B>
void apply(const Run& run, const std::byte* a_bytes, const std::byte* b_bytes, std::byte* y_bytes) {
  constexpr F kFunction;
  const A* const a = reinterpret_cast<const A*>(a_bytes) + run.offsets[0];
  const B* const b = reinterpret_cast<const B*>(b_bytes) + run.offsets[1];
  auto* const y = reinterpret_cast<decltype(kFunction(A{}, B{}))*>(y_bytes) + run.position;
  const Index n = run.length;
  const Index a_step = run.steps[0];
  const Index b_step = run.steps[1];
  // Loops that the compiler can vectorize are spelled out only for the types that large tensors have.
  if constexpr (std::is_same_v<A, B> && (std::is_same_v<A, float> || std::is_same_v<A, bool>)) {
    if (a_step == 1 && b_step == 0) {
      const B b0 = b[0];
      for (Index i = 0; i < n; ++i) y[i] = kFunction(a[i], b0);
      return;
    }
    if (a_step == 1) {
      for (Index i = 0; i < n; ++i) y[i] = kFunction(a[i], b[i]);
      return;
    }
  }
  for (Index i = 0; i < n; ++i) y[i] = kFunction(a[i * a_step], b[i * b_step]);
}

template <class Types, class F>
Kernel pick(DType a, DType b) {
  if (a != b) fail("the inputs must have one type, found {} and {}", dtype_name(a), dtype_name(b));
  return dispatch(Types{}, a, []<class T>(T) {
    return Kernel{apply<F, T, T>, dtype_of<std::invoke_result_t<F, T, T>>()};
  });
}

template <Operation kOp>
void combine_floats(const Run& run, const std::byte* a, const std::byte* b, std::byte* y) {
  vector_kernels().combine(kOp, reinterpret_cast<const float*>(a) + run.offsets[0], run.steps[0],
                           reinterpret_cast<const float*>(b) + run.offsets[1], run.steps[1],
                           reinterpret_cast<float*>(y) + run.position, run.length);
}

/// Whether an integer quotient must be found without the processor's division, which would trap.
template <class T>
bool is_minus_one_divisor(T divisor) {
  if (divisor == 0) fail("integer division by zero");
  return std::is_signed_v<T> && divisor == static_cast<T>(-1);
}

template <Operation kOp>
struct Calculate {
  template <class T>
  T operator()(T a, T b) const {
    const auto x = static_cast<Wrapping<T>>(+a);
    const auto y = static_cast<Wrapping<T>>(+b);
    if (kOp == Operation::add) return static_cast<T>(x + y);
    if (kOp == Operation::subtract) return static_cast<T>(x - y);
    if (kOp == Operation::multiply) return static_cast<T>(x * y);
    if (std::is_integral_v<T> && is_minus_one_divisor(b)) return static_cast<T>(0 - x);
    return static_cast<T>(a / b);
  }
};

template <Operation kOp>
Kernel pick_arithmetic(DType a, DType b) {
  if (a == DType::f32 && b == DType::f32) return {combine_floats<kOp>, DType::f32};
  return pick<NumberTypes, Calculate<kOp>>(a, b);
}

/// The remainder has the divisor's sign if `kFloored`, and otherwise the dividend's.
template <bool kFloored>
struct Remainder {
  template <class T>
  T operator()(T a, T b) const {
    T remainder = 0;
    if constexpr (std::is_floating_point_v<T>) {
      remainder = std::fmod(a, b);
      if (kFloored && remainder == 0) return std::copysign(remainder, b);
    } else if (!is_minus_one_divisor(b)) {
      remainder = static_cast<T>(a % b);
    }
    if constexpr (kFloored && std::is_signed_v<T>) {
      if (remainder != 0 && (remainder < 0) != (b < 0)) return static_cast<T>(remainder + b);
    }
    return remainder;
  }
};

template <bool kLeft>
struct Shift {
  template <class T>
  T operator()(T value, T amount) const {
    constexpr std::uint64_t kBits = 8 * sizeof(T);
    if (static_cast<std::uint64_t>(+amount) >= kBits) {
      return static_cast<T>(!kLeft && std::cmp_less(+value, 0) ? -1 : 0);
    }
    return kLeft ? static_cast<T>(static_cast<std::uint64_t>(+value) << amount)
                 : static_cast<T>(value >> amount);
  }
};

template <class T, class Exponent>
T integer_power(T base, Exponent exponent) {
  if (std::cmp_less(+exponent, 0)) {
    if (base == 0) fail("integer division by zero");
    if (base != 1 && base != -1) return 0;
    return exponent % 2 == 0 ? 1 : base;
  }
  std::uint64_t result = 1;
  for (auto square = static_cast<std::uint64_t>(base); exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2 != 0) result *= square;
  }
  return static_cast<T>(result);
}

struct Power {
  template <class T, class Exponent>
  T operator()(T base, Exponent exponent) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (exponent == 2) return base * base;
      if (exponent == 3) return base * base * base;
      return std::pow(base, static_cast<T>(exponent));
    } else if constexpr (std::is_integral_v<Exponent>) {
      return integer_power(base, exponent);
    } else {
      const double power = std::pow(static_cast<double>(base), static_cast<double>(exponent));
      if (std::abs(power) < 0x1p63) return static_cast<T>(static_cast<std::int64_t>(power));
      fail("{} to the power of {} is not a value of {}", base, exponent, dtype_name(dtype_of<T>()));
    }
  }
};

// Squares and cubes come from norms and GELU that an exporter has spelled out.
void raise_floats(const Run& run, const std::byte* a, const std::byte* b, std::byte* y) {
  const float exponent = reinterpret_cast<const float*>(b)[run.offsets[1]];
  if (run.steps[0] != 1 || run.steps[1] != 0 || (exponent != 2 && exponent != 3)) {
    apply<Power, float, float>(run, a, b, y);
    return;
  }
  const float* const x = reinterpret_cast<const float*>(a) + run.offsets[0];
  float* const power = reinterpret_cast<float*>(y) + run.position;
  const auto combine = vector_kernels().combine;
  combine(Operation::multiply, x, 1, x, 1, power, run.length);
  if (exponent == 3) combine(Operation::multiply, power, 1, x, 1, power, run.length);
}

Kernel pick_power(DType base, DType exponent) {
  if (base == DType::f32 && exponent == DType::f32) return {raise_floats, base};
  return dispatch(TypeList<float, double, std::int32_t, std::int64_t>{}, base, [&]<class T>(T) {
    return dispatch(NumberTypes{}, exponent, [&]<class E>(E) { return Kernel{apply<Power, T, E>, base}; });
  });
}

Shape broadcast_inputs(const Inputs& in) {
  Shape shape = in.shape(0);
  for (std::size_t i = 1; i < in.size(); ++i) shape = broadcast_shapes(shape, in.shape(i));
  return shape;
}

/// Combines the first two inputs, and then the result with each further one.
Prepared fold(const Inputs& in, KernelPicker picker) {
  if (in.size() == 1) return Prepared::view(in.type(0));
  require_dtypes(in, in.dtype(0), 2);
  const Kernel kernel = picker(in.dtype(0), in.dtype(1));
  const Shape shape = broadcast_inputs(in);
  std::vector<StridedLoop> loops;
  for (std::size_t i = 1; i < in.size(); ++i) {
    loops.push_back(StridedLoop::broadcasting(shape, {i == 1 ? in.shape(0) : shape, in.shape(i)}));
  }
  return {{{kernel.result, shape}}, [kernel, loops = std::move(loops)](const Call& call) {
            std::byte* const y = call.out();
            for (std::size_t i = 0; i < loops.size(); ++i) {
              const std::byte* const a = i == 0 ? call.in(0) : y;
              const std::byte* const b = call.in(i + 1);
              loops[i].run(call.pool, [&](const Run& run) { kernel.compute(run, a, b, y); });
            }
          }};
}

class Binary final : public Op {
 public:
  Binary(Attributes& /*attributes*/, KernelPicker picker) : picker_(picker) {}
  Prepared prepare(Inputs& in) const override { return fold(in, picker_); }

 private:
  KernelPicker picker_;
};

template <class Types, class F>
OpDef binary(std::string_view name, F /*function*/) {
  return {name, make<Binary, pick<Types, F>>, 2, 2};
}

template <class F>
OpDef variadic(std::string_view name, F /*function*/) {
  return {name, make<Binary, pick<NumberTypes, F>>, 1, kAnyNumber};
}

std::unique_ptr<Op> make_mod(Attributes& attributes) {
  const bool truncated = attributes.flag("fmod");
  return std::make_unique<Binary>(
      attributes, truncated ? pick<NumberTypes, Remainder<false>> : pick<NumberTypes, Remainder<true>>);
}

std::unique_ptr<Op> make_bit_shift(Attributes& attributes) {
  attributes.require<std::string>("direction");
  const bool left = attributes.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return std::make_unique<Binary>(attributes,
                                  left ? pick<IntegerTypes, Shift<true>> : pick<IntegerTypes, Shift<false>>);
}

Prepared mean(Inputs& in) {
  Prepared sum = fold(in, pick_arithmetic<Operation::add>);
  if (sum.is_view()) return sum;
  return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
    return {sum.outputs, [add = sum.run](const Call& call) {
              add(call);
              for (T& y : call.outputs[0]->values<T>()) y /= static_cast<T>(call.inputs.size());
            }};
  });
}

// Chooses with a mask and not a branch: masks are often irregular, and the loops can be vectorized.
template <class Word>
void choose(const Run& run, const Call& call) {
  using Alias [[gnu::may_alias]] = Word;
  const auto* const condition = call.in<std::uint8_t>(0) + run.offsets[0];
  const Alias* const yes = reinterpret_cast<const Alias*>(call.in(1)) + run.offsets[1];
  const Alias* const no = reinterpret_cast<const Alias*>(call.in(2)) + run.offsets[2];
  Alias* const y = reinterpret_cast<Alias*>(call.out()) + run.position;
  const Index n = run.length;
  const auto loop = [&](auto yes_at, auto no_at) {
    for (Index i = 0; i < n; ++i) {
      const auto mask = static_cast<Word>(Word{0} - static_cast<Word>(condition[i] != 0));
      y[i] = static_cast<Word>((yes_at(i) & mask) | (no_at(i) & ~mask));
    }
  };
  const auto each = [](const Alias* values) { return [values](Index i) -> Word { return values[i]; }; };
  const auto first = [](const Alias* values) { return [value = Word{values[0]}](Index) { return value; }; };
  if (run.steps[0] == 0) {
    const std::size_t k = condition[0] != 0 ? 1 : 2;
    copy_elements(8 * sizeof(Word), {call.in(k), run.offsets[k], run.steps[k]}, {call.out(), run.position},
                  n);
  } else if (run.steps[1] == 0) {
    run.steps[2] == 0 ? loop(first(yes), first(no)) : loop(first(yes), each(no));
  } else {
    run.steps[2] == 0 ? loop(each(yes), first(no)) : loop(each(yes), each(no));
  }
}

decltype(&choose<std::uint8_t>) kernel_for(DType dtype) {
  const int bits = dtype_bits(dtype);
  if (bits == 8) return choose<std::uint8_t>;
  if (bits == 16) return choose<std::uint16_t>;
  if (bits == 32) return choose<std::uint32_t>;
  if (bits == 64) return choose<std::uint64_t>;
  fail("element type {} is not supported here", dtype_name(dtype));
}

Prepared where(Inputs& in) {
  in.require_dtype(0, DType::boolean);
  in.require_dtype(2, in.dtype(1));
  const Shape shape = broadcast_inputs(in);
  return {{{in.dtype(1), shape}},
          [kernel = kernel_for(in.dtype(1)),
           loop = StridedLoop::broadcasting(shape, {in.shape(0), in.shape(1), in.shape(2)})](
              const Call& call) { loop.run(call.pool, [&](const Run& run) { kernel(run, call); }); }};
}

}  // namespace

std::vector<OpDef> binary_ops() {
  using Bool = TypeList<bool>;
  const auto bit_and = []<class T>(T a, T b) { return static_cast<T>(a & b); };
  const auto bit_or = []<class T>(T a, T b) { return static_cast<T>(a | b); };
  const auto bit_xor = []<class T>(T a, T b) { return static_cast<T>(a ^ b); };
  return {
      {"Add", make<Binary, pick_arithmetic<Operation::add>>, 2, 2},
      {"Sub", make<Binary, pick_arithmetic<Operation::subtract>>, 2, 2},
      {"Mul", make<Binary, pick_arithmetic<Operation::multiply>>, 2, 2},
      {"Div", make<Binary, pick_arithmetic<Operation::divide>>, 2, 2},
      {"Sum", make<Binary, pick_arithmetic<Operation::add>>, 1, kAnyNumber},
      {"Mean", make<Plain, mean>, 1, kAnyNumber},
      {"Pow", make<Binary, pick_power>, 2, 2},
      {"Mod", make_mod, 2, 2},
      {"BitShift", make_bit_shift, 2, 2},
      {"Where", make<Plain, where>, 3, 3},
      variadic("Max", [](auto a, auto b) { return greater_of(a, b); }),
      variadic("Min", [](auto a, auto b) { return lesser_of(a, b); }),
      binary<FloatTypes>("PRelu", []<class T>(T x, T slope) { return x * (x < 0 ? slope : T{1}); }),
      binary<NativeTypes>("Equal", std::equal_to<>()),
      binary<NumberTypes>("Less", std::less<>()),
      binary<NumberTypes>("LessOrEqual", std::less_equal<>()),
      binary<NumberTypes>("Greater", std::greater<>()),
      binary<NumberTypes>("GreaterOrEqual", std::greater_equal<>()),
      binary<Bool>("And", bit_and),
      binary<Bool>("Or", bit_or),
      binary<Bool>("Xor", bit_xor),
      binary<IntegerTypes>("BitwiseAnd", bit_and),
      binary<IntegerTypes>("BitwiseOr", bit_or),
      binary<IntegerTypes>("BitwiseXor", bit_xor),
  };
}

}  // namespace bitwright
