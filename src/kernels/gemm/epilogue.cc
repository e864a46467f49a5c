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

// A block is finished in slabs of this many columns, a multiple of every vector and of the gated runs.
constexpr Index kSlab = 256;

// The columns' terms for integer sums, padded to whole vectors and with zeros for what is absent, so that the
// loops over rows have no branches. If all rows have one scaling, that is folded in.
struct SlabTerms {
  HWY_INLINE SlabTerms(const Epilogue& epilogue, const SumBlock& block) {
    if (block.row_terms == nullptr) return;
    copy(epilogue.bias, block, bias);
    copy(block.column_terms.scales, block, scales);
    copy(block.column_terms.sums, block, sums);
    copy(epilogue.integer_bias, block, offsets);
    const Scaling first = block.row_terms[0].scaling;
    is_shared = std::all_of(block.row_terms, block.row_terms + block.rows,
                            [&](const RowTerms& row) { return row.scaling == first; });
    for (Index i = 0; is_shared && i < block.columns; i += kLanes) {
      store(hn::Mul(splat(first.scale), load(scales + i)), scales + i);
      store(hn::Sub(load(offsets + i), hn::Mul(hn::Set(kInts, first.zero_point), load(sums + i))),
            offsets + i);
    }
  }

  template <class T>
  HWY_INLINE static void copy(const T* terms, const SumBlock& block, T* target) {
    for_each_vector(block.columns, [&](Index i, auto count) HWY_ATTR {
      store(terms != nullptr ? load(terms + block.first_column + i, count) : hn::Zero(hn::ScalableTag<T>()),
            target + i);
    });
  }

  HWY_ALIGN_MAX float bias[kSlab];
  HWY_ALIGN_MAX float scales[kSlab];
  HWY_ALIGN_MAX std::int32_t sums[kSlab];
  HWY_ALIGN_MAX std::int32_t offsets[kSlab];
  bool is_shared = false;
};

// The sums and the residual below are made for one row. They hold copies of what they need, since a store
// through a byte pointer would force the originals to be loaded again.

struct FloatSums {
  HWY_INLINE FloatSums(const SlabTerms& /*terms*/, const Epilogue& epilogue, const SumBlock& block, Index row)
      : sums(reinterpret_cast<const float*>(block.sums) + row * block.stride),
        bias(from_first_column(epilogue.bias, block)) {}

  template <class Count>
  HWY_INLINE Floats at(Index i, Count count) const {
    return bias != nullptr ? hn::Add(load(sums + i, count), load(bias + i, count)) : load(sums + i, count);
  }

  const float* sums;
  const float* bias;
};

template <bool kShared>
struct IntegerSums {
  HWY_INLINE IntegerSums(const SlabTerms& slab, const Epilogue& /*epilogue*/, const SumBlock& block,
                         Index row)
      : sums(reinterpret_cast<const std::int32_t*>(block.sums) + row * block.stride),
        terms(slab),
        row_scale(splat(block.row_terms[row].scaling.scale)),
        row_zero_point(hn::Set(kInts, block.row_terms[row].scaling.zero_point)) {}

  template <class Count>
  HWY_INLINE Ints centred(Index i, Count count) const {
    const Ints sum = hn::Add(load(sums + i, count), load(terms.offsets + i));
    return kShared ? sum : hn::Sub(sum, hn::Mul(row_zero_point, load(terms.sums + i)));
  }

  template <class Count>
  HWY_INLINE Floats at(Index i, Count count) const {
    const Floats scale = load(terms.scales + i);
    return hn::MulAdd(to_floats(centred(i, count)), kShared ? scale : hn::Mul(row_scale, scale),
                      load(terms.bias + i));
  }

  const std::int32_t* sums;
  const SlabTerms& terms;
  Floats row_scale;
  Ints row_zero_point;
};

// Few weights keep their zero points, so those have a pass of their own.
void subtract_weight_zero_points(const SumBlock& block) {
  const std::int32_t* const zero_points = block.column_terms.zero_points + block.first_column;
  for (Index row = 0; row < block.rows; ++row) {
    std::int32_t* const sums = reinterpret_cast<std::int32_t*>(block.sums) + row * block.stride;
    const Ints row_sum = hn::Set(kInts, block.row_terms[row].centred_sum);
    for_each_vector(block.columns, [&](Index i, auto count) HWY_ATTR {
      store(hn::Sub(load(sums + i, count), hn::Mul(row_sum, load(zero_points + i, count))), sums + i, count);
    });
  }
}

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

// One slab on its way out.
struct Pass {
  const SlabTerms& terms;
  const Epilogue& epilogue;
  const SumBlock& block;
  Target target;
};

template <class Sums, class Addend>
[[gnu::flatten, gnu::noinline]] void finish_as_floats(const Pass& pass) {
  const auto& [terms, epilogue, block, target] = pass;
  Addend residual(epilogue);
  const Floats low = splat(target.bounds.low);
  const Floats high = splat(target.bounds.high);
  for (Index row = 0; row < block.rows; ++row) {
    const Sums sums(terms, epilogue, block, row);
    residual.move_to(epilogue, block, row);
    float* const results = reinterpret_cast<float*>(target.corner.data) + row * target.corner.stride;
    for_each_vector(block.columns, [&](Index i, auto count) HWY_ATTR {
      store(clamp(residual.add(sums.at(i, count), i, count), low, high), results + i, count);
    });
  }
}

template <class Sums, class Addend>
[[gnu::flatten, gnu::noinline]] void finish_as_codes(const Pass& pass) {
  const auto& [terms, epilogue, block, target] = pass;
  Addend residual(epilogue);
  const Encoder encoder(target.corner.scaling, target.bounds);
  for (Index row = 0; row < block.rows; ++row) {
    const Sums sums(terms, epilogue, block, row);
    residual.move_to(epilogue, block, row);
    auto* const codes = reinterpret_cast<std::uint8_t*>(target.corner.data) + row * target.corner.stride;
    store_codes(block.columns, codes, [&](Index i, auto count) HWY_ATTR {
      return encoder.encode(residual.add(sums.at(i, count), i, count));
    });
  }
}

template <class Sums>
[[gnu::flatten]] void finish_as_integers(const SlabTerms& terms, const Epilogue& epilogue,
                                         const SumBlock& block) {
  for (Index row = 0; row < block.rows; ++row) {
    const Sums sums(terms, epilogue, block, row);
    std::int32_t* const target = row_of<std::int32_t>(epilogue.output, block, row);
    for_each_vector(block.columns,
                    [&](Index i, auto count) HWY_ATTR { store(sums.centred(i, count), target + i, count); });
  }
}

template <class Sums, class Addend>
void choose_output(const Pass& pass) {
  if (pass.target.corner.dtype == DType::f32) return finish_as_floats<Sums, Addend>(pass);
  finish_as_codes<Sums, Addend>(pass);
}

template <class Sums>
void choose_residual(const Pass& pass) {
  const Epilogue& epilogue = pass.epilogue;
  if (epilogue.residual.data == nullptr) return choose_output<Sums, Residual<void, false>>(pass);
  if (epilogue.residual.dtype == DType::f32) return choose_output<Sums, Residual<float, false>>(pass);
  if (epilogue.rounding) return choose_output<Sums, Residual<std::uint8_t, true>>(pass);
  choose_output<Sums, Residual<std::uint8_t, false>>(pass);
}

// Everything, with the target's clamp as the activation.
void finish_clamped(const Pass& pass) {
  if (pass.block.row_terms == nullptr) return choose_residual<FloatSums>(pass);
  if (pass.terms.is_shared) return choose_residual<IntegerSums<true>>(pass);
  choose_residual<IntegerSums<false>>(pass);
}

Target output_target(const Epilogue& epilogue, const SumBlock& block) {
  Target target{epilogue.output};
  target.corner.data +=
      byte_size(target.corner.dtype, block.first_row * target.corner.stride + block.first_column);
  return target;
}

SumBlock some_rows(SumBlock block, Index first, Index most) {
  block.sums += first * block.stride * Index{sizeof(float)};
  block.first_row += first;
  block.rows = std::min(most, block.rows - first);
  if (block.row_terms != nullptr) block.row_terms += first;
  return block;
}

// A few rows at a time are made one dense run, which stays in the first-level cache for its activation.
void finish_in_two_passes(const SlabTerms& terms, const Epilogue& epilogue, const SumBlock& block) {
  constexpr Index kRun = 4 * kSlab;
  HWY_ALIGN_MAX float run[kRun];
  const VectorKernels& vector = vector_kernels(kIsa);
  const Index columns = block.columns;
  for (Index first = 0; first < block.rows; first += kRun / columns) {
    const SumBlock rows = some_rows(block, first, kRun / columns);
    finish_clamped({terms, epilogue, rows, {{reinterpret_cast<std::byte*>(run), columns}}});
    if (epilogue.output.dtype == DType::f32 && columns >= 4 * kLanes) {
      for (Index row = 0; row < rows.rows; ++row)
        vector.activate(epilogue.activation, run + row * columns, row_of<float>(epilogue.output, rows, row),
                        columns);
      continue;
    }
    vector.activate(epilogue.activation, run, run, rows.rows * columns);
    finish_clamped({terms,
                    {},
                    {reinterpret_cast<std::byte*>(run), columns, 0, rows.rows, 0, columns},
                    output_target(epilogue, rows)});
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
void finish_with_products(const SlabTerms& terms, const Epilogue& epilogue, const SumBlock& block) {
  finish_clamped({terms, {.bias = epilogue.bias}, block, {{block.sums, block.stride}}});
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

void finish_slab(const Epilogue& epilogue, const SumBlock& block) {
  if (block.row_terms != nullptr && block.column_terms.zero_points != nullptr)
    subtract_weight_zero_points(block);
  const SlabTerms terms(epilogue, block);
  if (epilogue.gating || epilogue.factor.data != nullptr) return finish_with_products(terms, epilogue, block);
  if (epilogue.output.dtype == DType::i32) {
    return terms.is_shared ? finish_as_integers<IntegerSums<true>>(terms, epilogue, block)
                           : finish_as_integers<IntegerSums<false>>(terms, epilogue, block);
  }
  const Activation& activation = epilogue.activation;
  const bool clamps = activation.kind == Activation::Kind::clamp;
  if (!clamps && activation.kind != Activation::Kind::identity)
    return finish_in_two_passes(terms, epilogue, block);
  Target target = output_target(epilogue, block);
  if (clamps) target.bounds = {activation.alpha, activation.beta};
  finish_clamped({terms, epilogue, block, target});
}

void finish(const Epilogue& epilogue, const SumBlock& block) {
  for (Index first = 0; first < block.columns && block.rows > 0; first += kSlab) {
    SumBlock slab = block;
    slab.sums += first * Index{sizeof(float)};
    slab.first_column += first;
    slab.columns = std::min(kSlab, block.columns - first);
    finish_slab(epilogue, slab);
  }
}

constexpr Finish kFinish = finish;

}  // namespace
}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
bitwright::Finish bitwright::finish_kernel(Isa isa) { return BITWRIGHT_COPY_FOR(isa, kFinish); }
#endif
