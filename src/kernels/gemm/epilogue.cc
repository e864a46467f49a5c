// Each combination of sums, residual and output gets its own loop, in which a clamp is
// nearly free. Any other activation is a second pass over values that are still in the first-level cache.
#include "kernels/gemm/epilogue.h"

#include <algorithm>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/epilogue.cc"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {
namespace {

template <class T, class Byte>
HWY_INLINE auto* row_of(const MatrixOf<Byte>& matrix, const SumBlock& block, Index row) {
  using Element = std::conditional_t<std::is_const_v<Byte>, const T, T>;
  return reinterpret_cast<Element*>(matrix.data) + (block.first_row + row) * matrix.stride +
         block.first_column;
}

template <class T>
HWY_INLINE const T* from_first_column(const T* terms, const SumBlock& block) {
  return terms != nullptr ? terms + block.first_column : nullptr;
}

// Where a block's results go, from its first row and column on, and the bounds that they are clamped to.
struct Target {
  MatrixOf<std::byte> corner;
  Range bounds = {-kInfinity, kInfinity};
};

// The sums and the residual below are made for one row. They hold copies of what they need, since a store
// through a byte pointer would force the originals to be loaded again.

struct FloatSums {
  HWY_INLINE FloatSums(const Epilogue& epilogue, const SumBlock& block, Index row)
      : sums(reinterpret_cast<const float*>(block.sums) + row * block.stride),
        bias(from_first_column(epilogue.bias, block)) {}

  template <class Count>
  HWY_INLINE Floats at(Index i, Count count) const {
    return bias != nullptr ? hn::Add(load(sums + i, count), load(bias + i, count)) : load(sums + i, count);
  }

  const float* sums;
  const float* bias;
};

struct IntegerSums {
  HWY_INLINE IntegerSums(const Epilogue& epilogue, const SumBlock& block, Index row)
      : sums(reinterpret_cast<const std::int32_t*>(block.sums) + row * block.stride),
        integer_bias(from_first_column(epilogue.integer_bias, block)),
        bias(from_first_column(epilogue.bias, block)),
        scales(block.column_terms.scales + block.first_column),
        column_sums(block.column_terms.sums + block.first_column),
        zero_points(from_first_column(block.column_terms.zero_points, block)),
        row_scale(splat(block.row_terms[row].scaling.scale)),
        row_zero_point(hn::Set(kInts, block.row_terms[row].scaling.zero_point)),
        row_sum(hn::Set(kInts, block.row_terms[row].centred_sum)) {}

  template <class Count>
  HWY_INLINE Ints centred(Index i, Count count) const {
    Ints sum = hn::Sub(load(sums + i, count), hn::Mul(row_zero_point, load(column_sums + i, count)));
    if (integer_bias != nullptr) sum = hn::Add(sum, load(integer_bias + i, count));
    return zero_points != nullptr ? hn::Sub(sum, hn::Mul(row_sum, load(zero_points + i, count))) : sum;
  }

  template <class Count>
  HWY_INLINE Floats at(Index i, Count count) const {
    return hn::MulAdd(to_floats(centred(i, count)), hn::Mul(row_scale, load(scales + i, count)),
                      bias != nullptr ? load(bias + i, count) : splat(0));
  }

  const std::int32_t* sums;
  const std::int32_t* integer_bias;
  const float* bias;
  const float* scales;
  const std::int32_t* column_sums;
  const std::int32_t* zero_points;
  Floats row_scale;
  Ints row_zero_point;
  Ints row_sum;
};

// Adds a residual of element type T; none if T is void.
template <class T, bool kRoundsFirst>
struct Residual {
  HWY_INLINE explicit Residual(const Epilogue& epilogue)
      : rounding(epilogue.rounding.value_or(Scaling{})), decoder(epilogue.residual.scaling) {}

  HWY_INLINE void move_to(const Epilogue& epilogue, const SumBlock& block, Index row) {
    if constexpr (!std::is_void_v<T>) values = row_of<T>(epilogue.residual, block, row);
  }

  template <class Count>
  HWY_INLINE Floats add(Floats x, Index i, Count count) const {
    if constexpr (kRoundsFirst) x = rounding.round(x);
    if constexpr (std::is_same_v<T, float>) x = hn::Add(x, load(values + i, count));
    if constexpr (std::is_same_v<T, std::uint8_t>) x = hn::Add(x, decoder.decode(load(values + i, count)));
    return x;
  }

  Encoder rounding;
  Encoder decoder;
  const T* values = nullptr;
};

template <class Sums, class Addend>
[[gnu::flatten, gnu::noinline]] void finish_as_floats(const Epilogue& epilogue, const SumBlock& block,
                                                      const Target& target) {
  Addend residual(epilogue);
  const Floats low = splat(target.bounds.low);
  const Floats high = splat(target.bounds.high);
  for (Index row = 0; row < block.rows; ++row) {
    const Sums sums(epilogue, block, row);
    residual.move_to(epilogue, block, row);
    float* const results = reinterpret_cast<float*>(target.corner.data) + row * target.corner.stride;
    for_each_vector(block.columns, [&](Index i, auto count) HWY_ATTR {
      store(clamp(residual.add(sums.at(i, count), i, count), low, high), results + i, count);
    });
  }
}

template <class Sums, class Addend>
[[gnu::flatten, gnu::noinline]] void finish_as_codes(const Epilogue& epilogue, const SumBlock& block,
                                                     const Target& target) {
  Addend residual(epilogue);
  const Encoder encoder(target.corner.scaling, target.bounds);
  for (Index row = 0; row < block.rows; ++row) {
    const Sums sums(epilogue, block, row);
    residual.move_to(epilogue, block, row);
    auto* const codes = reinterpret_cast<std::uint8_t*>(target.corner.data) + row * target.corner.stride;
    store_codes(block.columns, codes, [&](Index i, auto count) HWY_ATTR {
      return encoder.encode(residual.add(sums.at(i, count), i, count));
    });
  }
}

[[gnu::flatten]] void finish_as_integers(const Epilogue& epilogue, const SumBlock& block) {
  for (Index row = 0; row < block.rows; ++row) {
    const IntegerSums sums(epilogue, block, row);
    std::int32_t* const target = row_of<std::int32_t>(epilogue.output, block, row);
    for_each_vector(block.columns,
                    [&](Index i, auto count) HWY_ATTR { store(sums.centred(i, count), target + i, count); });
  }
}

template <class Sums, class Addend>
void choose_output(const Epilogue& epilogue, const SumBlock& block, const Target& target) {
  if (target.corner.dtype == DType::f32) return finish_as_floats<Sums, Addend>(epilogue, block, target);
  finish_as_codes<Sums, Addend>(epilogue, block, target);
}

template <class Sums>
void choose_residual(const Epilogue& epilogue, const SumBlock& block, const Target& target) {
  if (epilogue.residual.data == nullptr)
    return choose_output<Sums, Residual<void, false>>(epilogue, block, target);
  if (epilogue.residual.dtype == DType::f32)
    return choose_output<Sums, Residual<float, false>>(epilogue, block, target);
  if (epilogue.rounding) return choose_output<Sums, Residual<std::uint8_t, true>>(epilogue, block, target);
  choose_output<Sums, Residual<std::uint8_t, false>>(epilogue, block, target);
}

// Everything, with the target's clamp as the activation.
void finish_clamped(const Epilogue& epilogue, const SumBlock& block, const Target& target) {
  if (block.row_terms == nullptr) return choose_residual<FloatSums>(epilogue, block, target);
  choose_residual<IntegerSums>(epilogue, block, target);
}

// The values take the place of the sums meanwhile.
void finish_in_two_passes(const Epilogue& epilogue, const SumBlock& block) {
  const VectorKernels& vector = vector_kernels(kIsa);
  finish_clamped(epilogue, block, {{block.sums, block.stride}});
  for (Index row = 0; row < block.rows; ++row) {
    float* const run = reinterpret_cast<float*>(block.sums) + row * block.stride;
    if (epilogue.output.dtype == DType::f32) {
      vector.activate(epilogue.activation, run, row_of<float>(epilogue.output, block, row), block.columns);
    } else {
      vector.activate(epilogue.activation, run, run, block.columns);
      vector.quantize(run, epilogue.output.scaling, row_of<std::uint8_t>(epilogue.output, block, row),
                      block.columns);
    }
  }
}

// Leaves the results at the start of the row.
void gate_columns(const Activation& gating, float* row, Index columns) {
  const VectorKernels& vector = vector_kernels(kIsa);
  for (Index first = 0; first < columns; first += 2 * kGatedRun) {
    const Index run = std::min(kGatedRun, (columns - first) / 2);
    vector.activate(gating, row + first, row + first, run);
    vector.combine(Operation::multiply, row + first, 1, row + first + run, 1, row + first / 2, run);
  }
}

void finish(const Epilogue& epilogue, const SumBlock& block);

// The stages up to the factor turn the sums into floats in their place, and the rest take those for sums.
void finish_with_products(const Epilogue& epilogue, const SumBlock& block) {
  finish_clamped({.integer_bias = epilogue.integer_bias, .bias = epilogue.bias}, block,
                 {{block.sums, block.stride}});
  const Index share = epilogue.gating ? 2 : 1;
  const SumBlock values{
      block.sums,           block.stride, block.first_row, block.rows, block.first_column / share,
      block.columns / share};
  for (Index row = 0; row < block.rows; ++row) {
    float* const run = reinterpret_cast<float*>(block.sums) + row * block.stride;
    if (epilogue.gating) gate_columns(*epilogue.gating, run, block.columns);
    if (epilogue.factor.data == nullptr) continue;
    const float* const factors = reinterpret_cast<const float*>(epilogue.factor.data) + values.first_column +
                                 (block.first_row + row) / epilogue.rows_per_factor * epilogue.factor.stride;
    vector_kernels(kIsa).combine(Operation::multiply, run, 1, factors, 1, run, values.columns);
  }
  finish({.rounding = epilogue.rounding,
          .residual = epilogue.residual,
          .activation = epilogue.activation,
          .output = epilogue.output},
         values);
}

void finish(const Epilogue& epilogue, const SumBlock& block) {
  const Activation& activation = epilogue.activation;
  if (epilogue.gating || epilogue.factor.data != nullptr) return finish_with_products(epilogue, block);
  if (epilogue.output.dtype == DType::i32) return finish_as_integers(epilogue, block);
  const bool clamps = activation.kind == Activation::Kind::clamp;
  if (!clamps && activation.kind != Activation::Kind::identity) return finish_in_two_passes(epilogue, block);
  Target target{epilogue.output};
  target.corner.data +=
      byte_size(target.corner.dtype, block.first_row * target.corner.stride + block.first_column);
  if (clamps) target.bounds = {activation.alpha, activation.beta};
  finish_clamped(epilogue, block, target);
}

constexpr Finish kFinish = finish;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
bitwright::Finish bitwright::finish_kernel(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kFinish); }
#endif
