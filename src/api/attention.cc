#include "bitwright/attention.h"

#include <algorithm>
#include <cmath>

#include "api/shared_pool.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "kernels/attention/attention.h"
#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

enum AttentionAxis : std::uint8_t { kBatch, kHeads, kLength, kSize, kAttentionRank };

// An operand's strides along the four axes, which are 0 where it broadcasts.
Shape four_strides(const TensorView& operand) {
  Shape strides = operand.strides.empty() ? dense_strides(operand.shape) : operand.strides;
  for (std::size_t i = 0; i < strides.size(); ++i) strides[i] *= operand.shape[i] == 1 ? 0 : 1;
  strides.insert(strides.begin(), kAttentionRank - strides.size(), 0);
  return strides;
}

void check_attention_operands(const TensorView& q, const TensorView& k, const TensorView& v) {
  const std::string shapes =
      text("q is {}, k is {} and v is {}", to_string(q.shape), to_string(k.shape), to_string(v.shape));
  for (const TensorView* operand : {&q, &k, &v}) {
    if (operand->dtype != DType::f32)
      fail("q, k and v must be float32; found {}", dtype_name(operand->dtype));
    if (operand->shape.size() != kAttentionRank)
      fail("the operands must be [batch, heads, length, head size], but {}", shapes);
    if (!operand->strides.empty() && operand->strides.size() != kAttentionRank)
      fail("an operand needs four strides");
  }
  if (sub_shape(k.shape, 0, kSize) != sub_shape(v.shape, 0, kSize))
    fail("k and v must agree in batch, heads and length, but {}", shapes);
  if (k.shape[kBatch] != q.shape[kBatch] && k.shape[kBatch] != 1)
    fail("the batches must agree, but {}", shapes);
  if (q.shape[kSize] != k.shape[kSize]) fail("q and k must have one head size, but {}", shapes);
  if (q.shape[kHeads] > 0 && (k.shape[kHeads] == 0 || q.shape[kHeads] % k.shape[kHeads] != 0))
    fail("the heads of q must be a multiple of those of k, but {}", shapes);
}

void check_attention_options(const AttentionOptions& options, const Shape& scores) {
  if (options.scale && !std::isfinite(*options.scale))
    fail("the scale must be finite; found {}", *options.scale);
  if (!options.mask) return;
  const TensorView& mask = *options.mask;
  if (mask.dtype != DType::f32 && mask.dtype != DType::bf16 && mask.dtype != DType::boolean)
    fail("a mask must be float32 or bfloat16, to be added, or boolean; found {}", dtype_name(mask.dtype));
  if (!mask.strides.empty() && mask.strides.size() != mask.shape.size())
    fail("the mask needs a stride for each axis");
  const auto fits = [](Index size, Index wanted) { return size == wanted || size == 1; };
  if (mask.shape.size() > kAttentionRank ||
      !std::equal(mask.shape.rbegin(), mask.shape.rend(), scores.rbegin(), fits))
    fail("a mask of shape {} does not broadcast to the scores' shape {}", to_string(mask.shape),
         to_string(scores));
}

void check_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                     const AttentionOptions& options) {
  check_attention_operands(q, k, v);
  check_attention_options(options, joined({sub_shape(q.shape, 0, kSize), {k.shape[kLength]}}));
}

// Memory for results and scratch. Fresh pages would cost a tenth of a short attention's time.
std::shared_ptr<std::byte> recycled(std::size_t bytes) {
  thread_local Recycler recycler;
  return recycler.take(bytes);
}

// One call, whose operands have been checked.
class AttentionCall {
 public:
  AttentionCall(const TensorView& q, const TensorView& k, const TensorView& v,
                const AttentionOptions& options)
      : q_(q),
        k_(k),
        v_(v),
        options_(options),
        q_strides_(four_strides(q)),
        k_strides_(four_strides(k)),
        v_strides_(four_strides(v)),
        mask_strides_(options.mask ? four_strides(*options.mask) : Shape(kAttentionRank, 0)),
        size_{q.shape[kBatch] * q.shape[kHeads], q.shape[kLength], k.shape[kLength], q.shape[kSize],
              v.shape[kSize]},
        depth_(q.shape[kHeads] * size_.value_size) {}

  Tensor run(ThreadPool& pool) && {
    allocate_result();
    if (result_.size() == 0) return result_;
    if (size_.key_size > 1 && q_strides_[kSize] != 1) make_queries_dense(pool);
    const Attention kernel(float_kernel(), size_, pool.threads());
    kernel.run([&](Index i) { return head(i / q_.shape[kHeads], i % q_.shape[kHeads]); }, kernel_settings(),
               pool, recycled(kernel.scratch_bytes()).get());
    return result_;
  }

 private:
  void allocate_result() {
    const bool keeps_heads = options_.output == AttentionLayout::heads;
    const Index width = options_.output == AttentionLayout::split ? split_width(depth_) : depth_;
    if (options_.output == AttentionLayout::split && depth_ == 0) fail("there are no values to split");
    const Shape shape = keeps_heads ? joined({sub_shape(q_.shape, 0, kSize), {size_.value_size}})
                                    : Shape{q_.shape[kBatch], size_.queries, width};
    result_strides_ =
        keeps_heads ? dense_strides(shape) : Shape{size_.queries * width, size_.value_size, width};
    const std::shared_ptr<std::byte> memory = recycled(byte_size(DType::f32, element_count(shape)));
    result_ = Tensor(DType::f32, shape, memory.get(), memory);
  }

  void make_queries_dense(ThreadPool& pool) {
    dense_queries_ = Tensor(DType::f32, q_.shape);
    StridedCopy(DType::f32, q_.shape, {q_strides_}).run(pool, q_.data, dense_queries_.bytes());
    q_.data = dense_queries_.bytes();
    q_strides_ = dense_strides(q_.shape);
  }

  AttentionSettings kernel_settings() const {
    const float usual_scale = 1 / std::sqrt(static_cast<float>(std::max<Index>(size_.key_size, 1)));
    AttentionSettings result{.scale = options_.scale.value_or(usual_scale), .zero_masked_rows = true};
    if (options_.causal) result.causal_offset = size_.keys - size_.queries;
    if (options_.output == AttentionLayout::split) result.split_depth = depth_;
    return result;
  }

  AttentionHead head(Index sample, Index number) {
    const auto offset = [sample](const Shape& strides, Index i) {
      return sample * strides[kBatch] + i * strides[kHeads];
    };
    const auto floats = [](const TensorView& operand) { return static_cast<const float*>(operand.data); };
    const Index shared = number / (q_.shape[kHeads] / k_.shape[kHeads]);
    AttentionHead result{
        .queries = {floats(q_) + offset(q_strides_, number), q_strides_[kLength]},
        .keys = {floats(k_) + offset(k_strides_, shared), k_strides_[kLength], k_strides_[kSize]},
        .values = {floats(v_) + offset(v_strides_, shared), v_strides_[kSize], v_strides_[kLength]},
        .output = {result_.bytes() + sizeof(float) * offset(result_strides_, number),
                   Index{sizeof(float)} * result_strides_[kLength]},
        .starts_rows = number == 0};
    if (!options_.mask) return result;
    const DType dtype = options_.mask->dtype;
    const std::byte* const data = static_cast<const std::byte*>(options_.mask->data) +
                                  offset(mask_strides_, number) * (dtype_bits(dtype) / 8);
    (dtype == DType::boolean ? result.selection : result.mask) = {data, dtype, mask_strides_[kLength],
                                                                  mask_strides_[kSize]};
    return result;
  }

  TensorView q_;
  const TensorView& k_;
  const TensorView& v_;
  const AttentionOptions& options_;
  Shape q_strides_;
  Shape k_strides_;
  Shape v_strides_;
  Shape mask_strides_;
  AttentionSize size_;
  Index depth_;  // of a row with its heads merged
  Tensor dense_queries_;
  Tensor result_;
  Shape result_strides_;  // of the batch, the heads and the queries
};

}  // namespace

Tensor detail::AttentionFunction::operator()(const TensorView& q, const TensorView& k, const TensorView& v,
                                             const AttentionOptions& options) const {
  const FloatScope floats(Denormals::flushed);
  return with_context("attention", [&] {
    check_attention(q, k, v, options);
    return AttentionCall(q, k, v, options).run(shared_pool());
  });
}

AttentionSupport detail::AttentionFunction::supported(const TensorView& q, const TensorView& k,
                                                      const TensorView& v,
                                                      const AttentionOptions& options) const {
  try {
    check_attention(q, k, v, options);
    return {};
  } catch (const Error& error) {
    return {false, error.what()};
  }
}

}  // namespace bitwright
