// Quantized arrays and their products, as low-precision training uses them. docs/training.md is the manual.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "bitwright/tensor.h"
#include "bitwright/tensor_view.h"

namespace bitwright {

class Quantizer;

/// An array in a number format. Its leading axes are flattened, to give a matrix T[R, C]. The rowwise copy
/// encodes T with blocks along C, and the columnwise copy encodes the transpose with blocks along R. Either
/// may be absent. Copies of this struct share their arrays.
struct QuantizedTensor {
  std::optional<Tensor> data;    ///< packed codes: uint8 [R, bytes of a row]
  std::optional<Tensor> scale;   ///< the blocks' scales or, without blocks, the tensor's or the rows'
  std::optional<Tensor> data_t;  ///< uint8 [C, bytes of a column]
  std::optional<Tensor> scale_t;
  /// float32 [1] or [rows of the copy]: the greatest magnitude, where a scale spans the tensor or a row.
  /// NVFP4's global scale is this over 2688.
  std::optional<Tensor> amax_row;
  std::optional<Tensor> amax_col;
  std::optional<Tensor> zero_point;  ///< int32, as `scale`, for asymmetric integers
  std::optional<Tensor> zero_point_t;

  Shape shape;               ///< of the original
  DType dtype = DType::f32;  ///< of the original: the nominal type
  std::string element_type;  ///< such as "e2m1"
  /// Such as "nvfp4 block=[16,16]". If empty, the quantizer's. If that is empty too, only the quantizer knows
  /// what the arrays mean.
  std::string format;
  std::shared_ptr<Quantizer> quantizer;

  /// The values that one copy stands for, in the original's shape, with any rotation undone. By default they
  /// are the rowwise copy's if there is one, and have the nominal type.
  Tensor dequantize(std::optional<DType> out_dtype = {}, std::optional<bool> columnwise = {}) const;

  /// Drops the copies that are not wanted, and makes a missing one from the other. That is exact only under
  /// scales by tensor or by square tile, and an error otherwise.
  void update_usage(bool rowwise, bool columnwise);

  /// Hands over {data, data_t, scale, scale_t}, and empties those fields.
  std::vector<std::optional<Tensor>> prepare_for_saving();
  /// Takes the first four entries back, and returns the rest.
  std::vector<std::optional<Tensor>> restore_from_saved(std::vector<std::optional<Tensor>> saved);

  /// The rowwise copy as a Tenstorrent card stores it: uint8 [tiles, bytes of a tile].
  Tensor to_tiles() const;
};

/// With X[M, K], W[N, K] and dY[M, N].
enum class GemmType : std::uint8_t {
  fprop,  ///< (X, W) gives Y[M, N], with X's leading axes, from the rowwise copies
  dgrad,  ///< (dY, W) gives dX[M, K], from dY's rowwise copy and W's columnwise one
  wgrad,  ///< (dY, X) gives dW[N, K], from the columnwise copies
};

struct GemmOptions {
  GemmType gemm_type = GemmType::fprop;
  std::optional<Tensor> bias;  ///< [N], for fprop
  std::optional<Tensor> out;   ///< receives the result
  bool accumulate = false;     ///< adds to what `out` holds
  /// The result is rounded to this type. By default it is that of `out`, or the first operand's nominal one.
  std::optional<DType> out_dtype;
  /// Sums restart every 128 terms, and are added to a total. Both are float32.
  bool use_split_accumulator = true;
};

/// Multiplies by the `qgemm` of a's quantizer, or of b's if a has none.
Tensor qgemm(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options = {});

enum class AmaxRule : std::uint8_t { max, most_recent };

/// A tensor's scale comes from the maxima of earlier steps, not from its own.
struct DelayedScaling {
  int history = 1024;  ///< steps
  AmaxRule amax_rule = AmaxRule::max;
  int margin = 0;  ///< powers of two that are left free above the maximum
};

using FormatOption = std::variant<bool, std::int64_t, double, std::string, Shape>;

struct QuantizerOptions {
  bool rowwise = true;
  bool columnwise = true;
  /// The keys of a plan's format table. Here `hadamard` rotates the columnwise copy only.
  std::map<std::string, FormatOption> format;
  std::optional<DelayedScaling> delayed;
};

/// Encodes float32, bfloat16 and float16 arrays. Several threads may quantize at once. Copies of a quantizer
/// share its state.
///
/// A quantizer of your own is a subclass that a `std::shared_ptr` owns. One with a built-in format inherits
/// every method, and its codes must keep that format's meaning. One without defines `quantize`, and `qgemm`
/// or `dequantize`; a method that it needs and lacks throws an error that names the class.
class Quantizer : public std::enable_shared_from_this<Quantizer> {
 public:
  explicit Quantizer(const std::string& format, const QuantizerOptions& options = {});
  virtual ~Quantizer() = default;

  bool rowwise = true;  ///< which copies `quantize` and `make_empty` make
  bool columnwise = true;
  bool frozen = false;  ///< delayed scaling records nothing, as in evaluation

  /// The name, with the options that differ from its own. The constructor takes this spelling too.
  const std::string& format() const;

  virtual QuantizedTensor quantize(const TensorView& x);
  /// Overwrites the copies that `target` has, in place. It must have x's shape and this format.
  virtual void update_quantized(const TensorView& x, QuantizedTensor& target);
  /// Zeros, for `update_quantized` to fill.
  virtual QuantizedTensor make_empty(const Shape& shape, DType dtype = DType::f32);
  /// Records what `quantize` would, and encodes nothing. Only delayed scaling has anything to record.
  virtual void calibrate(const TensorView& x);
  /// Floats, from `data` and `scale`. A subclass without a format is given its columnwise copies as the
  /// rowwise copies of the transpose.
  virtual Tensor dequantize(const QuantizedTensor& tensor) const;
  /// Operands without a built-in format are dequantized, and multiplied in float32.
  virtual Tensor qgemm(const QuantizedTensor& a, const QuantizedTensor& b, const GemmOptions& options) const;

  /// The inverse of `QuantizedTensor::to_tiles`.
  QuantizedTensor from_tiles(std::span<const std::byte> tiles, const Shape& shape);

  /// Ends a step of delayed scaling: the maximum recorded since the last call joins the history, and sets
  /// the scale. With none recorded, nothing changes. No other thread may be using the quantizer.
  void update_scale();

  /// What later results depend on: "draws" for stochastic rounding, and "encode_scale", "amax_history" and
  /// "step_amax" for delayed scaling.
  TensorMap state_dict() const;
  void load_state_dict(const TensorMap& state);

 protected:
  Quantizer() = default;

 private:
  struct State;

  State& require_state(const char* method) const;
  QuantizedTensor describe(const Shape& shape, DType dtype);
  QuantizedTensor allocate(const Shape& shape, DType dtype);
  void fill(const TensorView& x, QuantizedTensor& target);

  std::shared_ptr<State> state_;  // null without a built-in format
};

}  // namespace bitwright
