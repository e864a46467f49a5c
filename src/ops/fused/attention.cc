#include "ops/fused/attention.h"

#include <algorithm>

#include "kernels/attention/engine_attention.h"
#include "kernels/attention/narrow.h"
#include "ops/work.h"

namespace bitwright {
namespace {

Shape batch_of(const View& view) { return sub_shape(view.shape(), 0, rank_of(view.shape()) - 2); }
Index rows_of(const View& view) { return view.shape()[view.shape().size() - 2]; }
Index columns_of(const View& view) { return view.shape().back(); }

// The operands, with one batch of matrices each.
struct AttentionViews {
  AttentionViews(const AttentionSpec& spec, Inputs& in, ScratchLayout& layout)
      : q(spec.q.view(in, layout)), k(spec.k.view(in, layout)), v(spec.v.view(in, layout)) {
    if (spec.mask) mask = spec.mask->view(in, layout);
    if (spec.condition) condition = spec.condition->view(in, layout);
    if (std::min({q.shape().size(), k.shape().size(), v.shape().size()}) < 2) fail_on_shapes();
    Shape scores = joined({broadcast_shapes(batch_of(q), batch_of(k)), {rows_of(q), columns_of(k)}});
    for (const std::optional<View>* each : {&mask, &condition}) {
      if (*each) scores = broadcast_shapes(scores, (*each)->shape());
    }
    if (columns_of(q) != rows_of(k) || scores.back() != rows_of(v)) fail_on_shapes();
    batch = broadcast_shapes(sub_shape(scores, 0, rank_of(scores) - 2), batch_of(v));
    size = {element_count(batch), scores[scores.size() - 2], scores.back(), columns_of(q), columns_of(v)};

    Shape stacked = joined({batch, {0, 0}});
    const auto stack = [&](View& view, Index rows, Index columns, bool dense_rows) {
      if (view.shape().size() < 2) view.expand({1, element_count(view.shape())});
      view.make_matrices(dense_rows, layout);
      stacked[batch.size()] = rows;
      stacked.back() = columns;
      view.expand(stacked);
    };
    stack(q, size.queries, size.key_size, true);
    stack(k, size.key_size, size.keys, false);
    stack(v, size.keys, size.value_size, false);
    if (mask) stack(*mask, size.queries, size.keys, false);
    if (condition) stack(*condition, size.queries, size.keys, false);
  }

  [[noreturn]] void fail_on_shapes() const {
    fail("queries {}, keys {} and values {} do not agree", to_string(q.shape()), to_string(k.shape()),
         to_string(v.shape()));
  }

  View q;
  View k;
  View v;
  std::optional<View> mask;
  std::optional<View> condition;
  Shape batch;
  AttentionSize size{};
};

// Where the results go. Strides are in elements, for the axes of the result before it is transposed.
struct AttentionOutput {
  AttentionOutput(const AttentionSpec& spec, const Shape& computed, const Shape& result,
                  ScratchLayout& layout) {
    const Shape order = spec.output_order.empty() ? all_axes(rank_of(result)) : spec.output_order;
    if (order.size() != result.size())
      fail("cannot transpose shape {} by {}", to_string(result), to_string(order));
    type = {spec.output_scaling ? DType::u8 : DType::f32, permuted(result, order)};
    const auto matrix = [](const Shape& shape) {
      return sub_shape(shape, rank_of(shape) - 2, rank_of(shape));
    };
    if (matrix(result) == matrix(computed)) {
      write_in_order(spec, result, order);
      return;
    }
    write_in_order(spec, computed, all_axes(rank_of(computed)));
    staging = layout.add<std::byte>(static_cast<Index>(byte_size(type.dtype, element_count(computed))));
    transposing = StridedCopy::transposing(type.dtype, result, order);
  }

  void write_in_order(const AttentionSpec& spec, const Shape& result, const Shape& order) {
    batch = sub_shape(result, 0, rank_of(result) - 2);
    Shape stored_strides = dense_strides(permuted(result, order));
    if (spec.split_depth > 0) {
      const Index kept = rank_of(result) - 2;
      if (element_count(type.shape, kept, rank_of(result)) != spec.split_depth)
        fail("a result of shape {} does not fit weights with {} inputs", to_string(type.shape),
             spec.split_depth);
      type.shape = joined({sub_shape(type.shape, 0, kept), {split_width(spec.split_depth)}});
      std::ranges::copy(sub_shape(dense_strides(type.shape), 0, kept), stored_strides.begin());
    }
    strides.resize(order.size());
    for (std::size_t i = 0; i < order.size(); ++i) strides[order[i]] = stored_strides[i];
    row_stride = strides[strides.size() - 2];
    strides.resize(strides.size() - 2);
  }

  TensorType type;
  Shape batch;
  Shape strides;  // of the batch
  Index row_stride = 0;
  // After a Reshape that cuts through the heads' matrices, they are written apart and then transposed.
  ScratchLayout::Part<std::byte> staging;
  std::optional<StridedCopy> transposing;
};

MaskRows mask_rows(const std::optional<View>& view, const std::byte* data, DType dtype, Index head) {
  if (!view) return {};
  return {data + byte_size(dtype, view->offset_of_matrix(head)), dtype, view->stride(-2), view->stride(-1)};
}

// If it `is_causal`, the keys that come after a query are left out.
Work work_of_attention(Lane lane, const AttentionSize& size, bool is_causal) {
  const Index square = std::min(size.queries, size.keys);
  const Index scores = size.queries * size.keys - (is_causal ? square * (square - 1) / 2 : 0);
  return work_of_products(lane, {size.heads, size.key_size + size.value_size, scores});
}

class AttentionOp final : public Op {
 public:
  explicit AttentionOp(Attributes& attributes)
      : spec_(std::any_cast<AttentionSpec>(attributes.require<Payload>("attention").value)),
        engine_{make_arithmetic(parse_options(attributes.get<std::string>("arithmetic", ""))),
                parse_format(attributes.get<std::string>("outputs", "f32"))},
        narrow_(parse_format(attributes.get<std::string>("narrow", "f32"))),
        kernel_(narrow_.is_f32() ? float_kernel() : NarrowProducts::choose_kernel(narrow_)) {}

  Prepared prepare(Inputs& in) const override {
    check_types(in);
    ScratchLayout layout;
    AttentionViews views(spec_, in, layout);
    const AttentionSize size = views.size;
    const Shape computed = joined({views.batch, {size.queries, size.value_size}});
    const AttentionOutput output(spec_, computed,
                                 spec_.result_shape ? in.ints(*spec_.result_shape) : computed, layout);
    if (engine_.arithmetic.is_tenstorrent())
      return prepare_with(EngineAttention(engine_, size, in.threads()), std::move(views), output, layout);
    return prepare_with(Attention(kernel_, size, in.threads(), narrow_.is_f32() ? nullptr : &narrow_),
                        std::move(views), output, layout);
  }

 private:
  template <class Kernel>
  Prepared prepare_with(const Kernel& attention, AttentionViews views, const AttentionOutput& output,
                        ScratchLayout& layout) const {
    const auto scratch = layout.add<std::byte>(static_cast<Index>(attention.scratch_bytes()));
    const Work work = work_of_attention(kernel_.lane, views.size, spec_.first_hidden.has_value());
    auto run = [=, this, views = std::move(views)](const Call& call) {
      Sources sources = read(views, call);
      if (output.transposing) sources.output = output.staging.in(call);
      attention.run([&](Index i) { return head(views, output, sources, i); }, options(call), call.pool,
                    scratch.in(call));
      if (output.transposing) output.transposing->run(call.pool, sources.output, call.out());
    };
    return {{output.type}, std::move(run), layout.bytes(), std::nullopt, work};
  }

  struct Sources {
    const float* q;
    const float* k;
    const float* v;
    const std::byte* mask;
    const std::byte* condition;
    std::byte* output;
  };

  void check_types(const Inputs& in) const {
    for (const ViewedOperand* operand : {&spec_.q, &spec_.k, &spec_.v})
      in.require_dtype(operand->input, DType::f32);
    if (spec_.mask) in.require_dtype(spec_.mask->input, DType::f32);
    const auto require_number = [&](std::size_t input, DType dtype) {
      in.require_dtype(input, dtype);
      require_one_value(in, input);
    };
    for (const std::size_t factor : spec_.factors) require_number(factor, DType::f32);
    if (spec_.first_hidden) require_number(*spec_.first_hidden, DType::i64);
    if (!spec_.condition) return;
    in.require_dtype(spec_.condition->input, DType::boolean);
    require_number(spec_.fill, DType::f32);
  }

  static Sources read(const AttentionViews& views, const Call& call) {
    const auto floats = [&](const View& view) { return reinterpret_cast<const float*>(view.read(call)); };
    return {floats(views.q),
            floats(views.k),
            floats(views.v),
            views.mask ? views.mask->read(call) : nullptr,
            views.condition ? views.condition->read(call) : nullptr,
            call.out()};
  }

  AttentionHead head(const AttentionViews& views, const AttentionOutput& output, const Sources& sources,
                     Index i) const {
    const auto bytes = [&](Index elements) {
      return static_cast<Index>(byte_size(output.type.dtype, elements));
    };
    const Index offset = strided_offset(i, output.batch, output.strides);
    return {{sources.q + views.q.offset_of_matrix(i), views.q.stride(-2)},
            {sources.k + views.k.offset_of_matrix(i), views.k.stride(-1), views.k.stride(-2)},
            {sources.v + views.v.offset_of_matrix(i), views.v.stride(-1), views.v.stride(-2)},
            mask_rows(views.mask, sources.mask, DType::f32, i),
            mask_rows(views.condition, sources.condition, DType::boolean, i),
            {sources.output + bytes(offset), bytes(output.row_stride)},
            offset % split_width(spec_.split_depth) == 0};
  }

  AttentionSettings options(const Call& call) const {
    AttentionSettings result{.scale = spec_.scale,
                             .zero_nan_rows = spec_.zero_nan_rows,
                             .keeps_where_true = spec_.keeps_where_true,
                             .selects_first = spec_.selects_first,
                             .code_scaling = spec_.output_scaling,
                             .split_depth = spec_.split_depth};
    for (const std::size_t factor : spec_.factors) result.scale *= *call.in<float>(factor);
    if (spec_.first_hidden) result.causal_offset = *call.in<Index>(*spec_.first_hidden) - 1;
    if (spec_.condition) result.fill = *call.in<float>(spec_.fill);
    return result;
  }

  AttentionSpec spec_;
  MatrixEngine engine_;
  Format narrow_;
  const GemmKernel& kernel_;
};

}  // namespace

std::unique_ptr<Op> make_attention(Attributes& attributes) { return make<AttentionOp>(attributes); }

bool rounds_its_operands(const Format& narrow) {
  return NarrowProducts::choose_kernel(narrow).lane != Lane::f32;
}

}  // namespace bitwright
