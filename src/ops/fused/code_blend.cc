#include "ops/fused/code_blend.h"

#include <numeric>

#include "ops/operands.h"
#include "ops/strided.h"

namespace bitwright {
namespace {

// Whether the operand has at most one value for each image and channel of `output`.
bool varies_by_channel_only(const Shape& operand, const Shape& output) {
  const Index missing = rank_of(output) - rank_of(operand);
  for (Index axis = std::max<Index>(missing, 1); axis + 1 < rank_of(output); ++axis) {
    if (operand[axis - missing] != 1) return false;
  }
  return rank_of(output) > 2;
}

// The output, as images that are cut into runs. A run is a few whole pixels that fill whole vectors, so that
// one copy of a gate for each channel serves all the runs of an image.
struct BlendRuns {
  explicit BlendRuns(const Shape& output) : image_size(element_count(output)) {
    constexpr Index kVectorCodes = 64;
    if (rank_of(output) <= 2 || image_size == 0) return;
    images = output[0];
    image_size /= images;
    const Index channels = output.back();
    pixels = round_up(ceil_div(size, channels), kVectorCodes / std::gcd(channels, kVectorCodes));
    pixels = std::min(pixels, image_size / channels);
    size = pixels * channels;
  }

  Index images = 1;
  Index image_size;
  Index pixels = 0;
  Index size = 1024;
};

// An operand that is smaller than the output is first repeated in scratch memory.
class BlendOperand {
 public:
  BlendOperand(const TensorType& type, const Shape& output, const BlendRuns& runs, ScratchLayout& layout)
      : element_bytes_(static_cast<Index>(byte_size(type.dtype, 1))), image_stride_(runs.image_size) {
    if (element_count(type.shape) == element_count(output) || runs.image_size == 0) return;
    Shape shape = output;
    Shape strides = broadcast_strides(type.shape, output);
    repeats_ = varies_by_channel_only(type.shape, output);
    if (repeats_) {
      shape = {runs.images, runs.pixels, output.back()};
      strides = {strides[0], 0, strides.back()};
      image_stride_ = runs.size;
    }
    copy_.emplace(type.dtype, shape, StridedCopy::Layout{strides});
    copied_ = layout.add<std::byte>(element_count(shape) * element_bytes_);
  }

  const std::byte* make(const Call& call, std::size_t input) const {
    if (!copy_) return call.in(input);
    copy_->run(call.pool, call.in(input), copied_.in(call));
    return copied_.in(call);
  }

  /// In bytes, for the run that starts at element `first` of an image.
  Index offset(Index image, Index first) const {
    return (image * image_stride_ + (repeats_ ? 0 : first)) * element_bytes_;
  }

 private:
  Index element_bytes_;
  Index image_stride_;
  bool repeats_ = false;
  std::optional<StridedCopy> copy_;
  ScratchLayout::Part<std::byte> copied_;
};

class CodeBlend final : public Op {
 public:
  explicit CodeBlend(Attributes& attributes)
      : blend_(std::any_cast<Blend>(attributes.require<Payload>("blend").value)) {}

  Prepared prepare(Inputs& in) const override {
    in.require_dtype(0, blend_.a ? DType::u8 : DType::f32);
    in.require_dtype(1, blend_.b ? DType::u8 : DType::f32);
    const Shape output = broadcast_shapes(in.shape(0), in.shape(1));
    const BlendRuns runs(output);
    ScratchLayout layout;
    const BlendOperand a(in.type(0), output, runs, layout);
    const BlendOperand b(in.type(1), output, runs, layout);
    const auto run = [=, this](const Call& call) {
      const std::byte* const a_values = a.make(call, 0);
      const std::byte* const b_values = b.make(call, 1);
      const Index in_image = ceil_div(runs.image_size, runs.size);
      call.pool.run_ranges(runs.images * in_image, grain_for(runs.size), [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          const Index image = i / in_image;
          const Index first = i % in_image * runs.size;
          code_kernels().blend(blend_, a_values + a.offset(image, first), b_values + b.offset(image, first),
                               call.out<std::uint8_t>() + image * runs.image_size + first,
                               std::min(runs.size, runs.image_size - first));
        }
      });
    };
    return {{{DType::u8, output}}, run, layout.bytes()};
  }

 private:
  Blend blend_;
};

}  // namespace

std::unique_ptr<Op> make_code_blend(Attributes& attributes) { return make<CodeBlend>(attributes); }

}  // namespace bitwright
