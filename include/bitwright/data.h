#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bitwright/tensor.h"

namespace bitwright {

/// How the files of an image folder become a model's input: resize, crop the centre, scale to 0..1,
/// normalize.
struct ImageOptions {
  int resize = 0;                ///< the shorter side, in pixels; 0 uses the crop's size
  int crop = 0;                  ///< the side of the square; 0 takes height and width from the model
  std::vector<float> mean;       ///< one value, or one for each channel; empty is 0
  std::vector<float> deviation;  ///< one value, or one for each channel; empty is 1
};

/// One run's worth of a model's inputs.
struct Batch {
  TensorMap arrays;
  std::string origin;  ///< for messages, such as "calib/03.npz" or "data.npz, sample 7"
  /// The size of the first axis, along which results join those of other batches. It is 0 if there is no
  /// such axis, as for a batch that was cut from an extra one.
  std::int64_t rows = 0;
};

/// What becomes of stacked samples that the model could take all at once.
enum class Stacks : std::uint8_t {
  split,  ///< one sample at a time, if the first axis is plainly a batch; memory does not grow with the stack
  whole,
};

/// A stream of batches for a model. Only one batch is held in memory at a time.
class Data {
 public:
  /// An .npz, .safetensors or .npy file; a folder of them, in name order; a folder of ONNX's
  /// test_data_set_* folders; or a folder of images.
  static Data from_path(const std::filesystem::path& path, const ImageOptions& images = {});
  static Data from_batches(std::vector<TensorMap> batches);
  /// Calls `next` until it returns nothing. It is read once, so it may be a generator.
  static Data from_function(std::function<std::optional<TensorMap>()> next);
  /// Seeded random inputs, for when there is no data.
  static Data made_up(int batches = 1);

  /// Visits each batch, converted to the types of `inputs` and split along a first axis that does not fit.
  /// Throws if there is none.
  void for_each(const std::vector<ValueInfo>& inputs, const std::function<void(const Batch&)>& visit,
                Stacks stacks = Stacks::split) const;

  /// The first batch that `for_each` would visit.
  Batch first(const std::vector<ValueInfo>& inputs, Stacks stacks = Stacks::split) const;

  /// How many batches `for_each` will visit, where that can be told cheaply.
  std::optional<std::int64_t> count(const std::vector<ValueInfo>& inputs,
                                    Stacks stacks = Stacks::split) const;

  class Source;  ///< not for users

 private:
  explicit Data(std::shared_ptr<Source> source) : source_(std::move(source)) {}
  std::shared_ptr<Source> source_;
};

/// Writes an .npz file. Types that NumPy lacks are widened to float32, int8 or uint8.
/// A failure leaves an existing file as it was.
void save_npz(const std::filesystem::path& path, const TensorMap& arrays);

}  // namespace bitwright
