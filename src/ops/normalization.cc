// Operators that scale and shift by a mean and a variance.
#include <algorithm>
#include <cmath>

#include "kernels/vector/vector.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

constexpr std::size_t kNormScale = 1;
constexpr std::size_t kBias = 2;

float read_epsilon(Attributes& attributes) { return attributes.get<float>("epsilon", 1e-5F); }

// As VectorKernels::normalize.
Moments normalize_row(const float* x, const float* scale, const float* bias, float epsilon, bool centred,
                      float* y, Index n) {
  return vector_kernels().normalize(x, scale, bias, epsilon, centred, y, n);
}

Moments normalize_row(const double* x, const double* scale, const double* bias, float epsilon, bool centred,
                      double* y, Index n) {
  double mean = 0;
  for (Index i = 0; i < n && centred; ++i) mean += x[i];
  mean /= static_cast<double>(n);
  double squares = 0;
  for (Index i = 0; i < n; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const double inverse = 1 / std::sqrt(squares / static_cast<double>(n) + epsilon);
  for (Index i = 0; i < n; ++i) {
    y[i] = (x[i] - mean) * inverse * (scale != nullptr ? scale[i] : 1) + (bias != nullptr ? bias[i] : 0);
  }
  return {static_cast<float>(mean), static_cast<float>(inverse)};
}

/// y = x * scale + bias over one run of a loop whose operands are the scale and the bias, which may be null.
template <class T>
void scale_and_shift(const StridedLoop::Run& run, const T* x, const T* scale, const T* bias, T* y) {
  const Index n = run.length;
  const T zero = 0;
  const Index bias_step = bias != nullptr ? run.steps[1] : 0;
  x += run.position;
  y += run.position;
  scale += run.offsets[0];
  bias = bias != nullptr ? bias + run.offsets[1] : &zero;
  if (run.steps[0] == 0 && bias_step == 0) {
    const T factor = *scale;
    const T shift = *bias;
    for (Index i = 0; i < n; ++i) y[i] = x[i] * factor + shift;
  } else {
    for (Index i = 0; i < n; ++i) y[i] = x[i] * scale[i * run.steps[0]] + bias[i * bias_step];
  }
}

/// Normalizes over the axes from `axis` on, then applies a scale and a bias that broadcast to `shape`.
class RowNormalizer {
 public:
  RowNormalizer(const Shape& shape, Index axis, const Shape& scale, const Shape& bias, float epsilon,
                bool centred)
      : rows_(element_count(shape, 0, axis)),
        length_(element_count(shape, axis, rank_of(shape))),
        epsilon_(epsilon),
        centred_(centred),
        affine_(StridedLoop::broadcasting(shape, {scale, bias})) {
    const auto is_one_row = [&](const Shape& operand) {
      const Index row_start = std::max<Index>(rank_of(operand) - (rank_of(shape) - axis), 0);
      return element_count(operand) == length_ && element_count(operand, 0, row_start) == 1;
    };
    same_for_all_rows_ = is_one_row(scale) && is_one_row(bias);
  }

  /// If the step has three outputs, the last two take each row's moments.
  template <class T>
  void run(const Call& call) const {
    const T* const scale = call.in<T>(kNormScale);
    const T* const bias = call.in<T>(kBias);
    T* const y = call.out<T>();
    call.pool.run_ranges(rows_, grain_for(length_), [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const Index start = row * length_;
        const Moments moments =
            normalize_row(call.in<T>(0) + start, same_for_all_rows_ ? scale : nullptr,
                          same_for_all_rows_ ? bias : nullptr, epsilon_, centred_, y + start, length_);
        if (!same_for_all_rows_) {
          affine_.run(start, start + length_,
                      [&](const StridedLoop::Run& run) { scale_and_shift(run, y, scale, bias, y); });
        }
        if (call.outputs.size() == 3) {
          call.out<float>(1)[row] = moments.mean;
          call.out<float>(2)[row] = moments.inverse_deviation;
        }
      }
    });
  }

 private:
  Index rows_;
  Index length_;
  float epsilon_;
  bool centred_;
  StridedLoop affine_;
  bool same_for_all_rows_;
};

Prepared normalized(const Inputs& in, RowNormalizer normalizer) {
  require_dtypes(in, in.dtype(0));
  const auto run = dispatch(FloatTypes{}, in.dtype(0), []<class T>(T) { return &RowNormalizer::run<T>; });
  return {{in.type(0)},
          [run, normalizer = std::move(normalizer)](const Call& call) { (normalizer.*run)(call); }};
}

// Statistics are kept in the input's own type, which is float32 at least.
void read_stash_type(Attributes& attributes, bool is_an_output_type) {
  const DType dtype = dtype_from_code(attributes.get<Index>("stash_type", 1));
  if (!is_floating(dtype) || (is_an_output_type && dtype != DType::f32)) {
    fail("stash_type {} is not supported; use float32", dtype_name(dtype));
  }
}

/// Unless `centred`, it is RMSNormalization.
class LayerNormalization final : public Op {
 public:
  LayerNormalization(Attributes& attributes, bool centred)
      : centred_(centred),
        has_moments_(centred && (attributes.node().has_output(1) || attributes.node().has_output(2))),
        axis_(attributes.get<Index>("axis", -1)),
        epsilon_(read_epsilon(attributes)) {
    read_stash_type(attributes, has_moments_);
  }

  Prepared prepare(Inputs& in) const override {
    const Index axis = normalize_axis(axis_, in.rank(0));
    Prepared prepared = normalized(in, {in.shape(0), axis, in.shape(kNormScale),
                                        in.shape(in.has(kBias) ? kBias : kNormScale), epsilon_, centred_});
    if (has_moments_) {
      Shape shape = in.shape(0);
      std::fill(shape.begin() + axis, shape.end(), 1);
      prepared.outputs.resize(3, {DType::f32, shape});
    }
    return prepared;
  }

 private:
  bool centred_;
  bool has_moments_;
  Index axis_;
  float epsilon_;
};

/// Unless `grouped`, it is InstanceNormalization: each channel is a group.
class GroupNormalization final : public Op {
 public:
  GroupNormalization(Attributes& attributes, bool grouped) : epsilon_(read_epsilon(attributes)) {
    if (!grouped) return;
    groups_ = attributes.require<Index>("num_groups");
    read_stash_type(attributes, false);
  }

  Prepared prepare(Inputs& in) const override {
    require_least_rank(in, 0, 2);
    const AxisSplit channels(in.shape(0), 1);
    const Index groups = groups_.value_or(std::max<Index>(channels.size, 1));
    if (groups <= 0 || channels.size % groups != 0) {
      fail("{} channels do not divide into {} groups", channels.size, groups);
    }
    require_shape(in, kNormScale, {channels.size});
    require_shape(in, kBias, {channels.size});
    const Shape per_channel = {groups, channels.size / groups, 1};
    return normalized(in, {{channels.outer, groups, channels.size / groups, channels.inner},
                           2,
                           per_channel,
                           per_channel,
                           epsilon_,
                           true});
  }

 private:
  float epsilon_;
  std::optional<Index> groups_;
};

/// The mean and the variance of one channel.
template <class T>
std::pair<double, double> channel_moments(const T* x, const AxisSplit& channels, Index channel) {
  const auto average = [&](auto term) {
    double total = 0;
    for (Index lane = 0; lane < channels.lanes(); ++lane) {
      total += term(x[channels.lane_start(lane) + channel * channels.inner]);
    }
    return total / static_cast<double>(channels.lanes());
  };
  const double mean = average([](double value) { return value; });
  return {mean, average([&](double value) { return (value - mean) * (value - mean); })};
}

class BatchNormalization final : public Op {
 public:
  explicit BatchNormalization(Attributes& attributes)
      : epsilon_(read_epsilon(attributes)),
        momentum_(attributes.get<float>("momentum", 0.9F)),
        training_(attributes.flag("training_mode")) {}

  template <class T>
  void run(const Call& call, const AxisSplit& channels, const StridedLoop& loop) const {
    T* const factors = reinterpret_cast<T*>(call.scratch);
    T* const shifts = factors + channels.size;
    for (Index c = 0; c < channels.size; ++c) {
      double mean = call.in<T>(kMean)[c];
      double variance = call.in<T>(kVariance)[c];
      if (training_) {
        const auto [batch_mean, batch_variance] = channel_moments(call.in<T>(0), channels, c);
        call.out<T>(1)[c] = static_cast<T>(std::lerp(batch_mean, mean, double{momentum_}));
        call.out<T>(2)[c] = static_cast<T>(std::lerp(batch_variance, variance, double{momentum_}));
        mean = batch_mean;
        variance = batch_variance;
      }
      const double factor = call.in<T>(kNormScale)[c] / std::sqrt(variance + epsilon_);
      factors[c] = static_cast<T>(factor);
      shifts[c] = static_cast<T>(call.in<T>(kBias)[c] - mean * factor);
    }
    loop.run(call.pool, [&](const StridedLoop::Run& run) {
      scale_and_shift<T>(run, call.in<T>(0), factors, shifts, call.out<T>());
    });
  }

  Prepared prepare(Inputs& in) const override {
    require_least_rank(in, 0, 1);
    require_dtypes(in, in.dtype(0));
    const AxisSplit channels(in.rank(0) == 1 ? Shape{in.count(0), 1} : in.shape(0), 1);
    for (std::size_t i = kNormScale; i <= kVariance; ++i) require_shape(in, i, {channels.size});
    std::vector<TensorType> outputs = {in.type(0)};
    if (training_) outputs.resize(3, in.type(kMean));
    const Shape per_channel = {channels.size, 1};
    const auto loop = StridedLoop::broadcasting({channels.outer, channels.size, channels.inner},
                                                {per_channel, per_channel});
    return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
      return {outputs, [this, channels, loop](const Call& call) { run<T>(call, channels, loop); },
              2 * sizeof(T) * channels.size};
    });
  }

 private:
  static constexpr std::size_t kMean = 3;
  static constexpr std::size_t kVariance = 4;

  float epsilon_;
  float momentum_;
  bool training_;
};

/// The axes to normalize over are moved last, and back again afterwards.
class MeanVarianceNormalization final : public Op {
 public:
  explicit MeanVarianceNormalization(Attributes& attributes)
      : axes_(attributes.get<Shape>("axes", {0, 2, 3})), epsilon_(attributes.get<float>("epsilon", 1e-9F)) {}

  // Unlike the other operators, it adds epsilon to the deviation and not to the variance.
  template <class T>
  void standardize(std::span<T> row) const {
    const auto [mean, variance] = channel_moments(row.data(), AxisSplit({1, std::ssize(row)}, 0), 0);
    for (T& x : row) x = static_cast<T>((x - mean) / (std::sqrt(variance) + epsilon_));
  }

  Prepared prepare(Inputs& in) const override {
    const Index rank = in.rank(0);
    const Shape axes = axes_.empty() ? all_axes(rank) : normalize_axes(axes_, rank);
    Shape order = all_axes(rank);
    std::ranges::stable_partition(order, [&](Index axis) { return std::ranges::count(axes, axis) == 0; });
    const Shape moved = permuted(in.shape(0), order);
    const Index length = element_count(moved, rank - rank_of(axes), rank);
    const auto gather = StridedCopy::transposing(in.dtype(0), in.shape(0), order);
    const StridedCopy scatter(in.dtype(0), moved, {dense_strides(moved)},
                              {permuted(dense_strides(in.shape(0)), order)});
    return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
      return {{in.type(0)},
              [=, this, count = in.count(0)](const Call& call) {
                T* const rows = reinterpret_cast<T*>(call.scratch);
                gather.run(call.pool, call.in(0), rows);
                for (Index start = 0; start < count; start += length)
                  standardize(std::span(rows + start, length));
                scatter.run(call.pool, rows, call.out());
              },
              sizeof(T) * in.count(0)};
    });
  }

 private:
  Shape axes_;
  float epsilon_;
};

class LocalResponseNormalization final : public Op {
 public:
  explicit LocalResponseNormalization(Attributes& attributes)
      : alpha_(attributes.get<float>("alpha", 1e-4F)),
        beta_(attributes.get<float>("beta", 0.75F)),
        bias_(attributes.get<float>("bias", 1)),
        size_(positive(attributes.require<Index>("size"), "size")) {}

  Prepared prepare(Inputs& in) const override {
    require_least_rank(in, 0, 2);
    in.require_dtype(0, DType::f32);
    return {{in.type(0)}, [this, channels = AxisSplit(in.shape(0), 1)](const Call& call) {
              call.pool.run(channels.outer * channels.size,
                            [&](Index plane, int /*thread*/) { run_plane(call, channels, plane); });
            }};
  }

 private:
  void run_plane(const Call& call, const AxisSplit& channels, Index plane) const {
    const Index n = channels.inner;
    const Index channel = plane % channels.size;
    const float* const x = call.in<float>(0) + plane * n;
    float* const y = call.out<float>() + plane * n;
    std::fill_n(y, n, 0.0F);
    const Index last = std::min(size_ / 2, channels.size - 1 - channel);
    for (Index other = -std::min((size_ - 1) / 2, channel); other <= last; ++other) {
      for (Index i = 0; i < n; ++i) y[i] += x[other * n + i] * x[other * n + i];
    }
    const float weight = alpha_ / static_cast<float>(size_);
    for (Index i = 0; i < n; ++i) y[i] = x[i] * std::pow(bias_ + weight * y[i], -beta_);
  }

  float alpha_;
  float beta_;
  float bias_;
  Index size_;
};

}  // namespace

std::vector<OpDef> normalization_ops() {
  return {
      {"LayerNormalization", make<LayerNormalization, true>, 2, 3},
      {"RMSNormalization", make<LayerNormalization, false>, 2, 2},
      {"GroupNormalization", make<GroupNormalization, true>, 3, 3},
      {"InstanceNormalization", make<GroupNormalization, false>, 3, 3},
      {"BatchNormalization", make<BatchNormalization>, 5, 5},
      {"MeanVarianceNormalization", make<MeanVarianceNormalization>},
      {"LRN", make<LocalResponseNormalization>},
  };
}

}  // namespace bitwright
