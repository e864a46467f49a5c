// Every layer that is not in the Q/DQ form: calls of the functions in the domain "bitwright", lookups in
// tables of codes, and weights that are decoded as the file loads (docs/file-format.md).
#pragma once

#include <set>

#include "quantize/layers/weights.h"
#include "quantize/plan/annotate.h"

namespace bitwright {

class Calls {
 public:
  /// `store` must outlive it.
  explicit Calls(WeightStore& store) : store_(store) {}

  /// Whether the layer's weights, and all that is rounded without calibration, are written here.
  static bool takes(const Annotation& annotation);

  /// Decides the layer's codes, before any graph is edited. If its weights cannot be quantized, the
  /// annotation is turned to float. It must stay where it is.
  void add(Annotation& annotation);

  /// Whether some layer reads these codes, which it does with their rows first.
  bool reads(const QuantizedWeight& weight) const { return read_.contains(&weight); }

  /// Rewrites a layer that was added.
  void convert(Editor& editor, const Annotation& annotation) const;

  /// A weight or a bias, in one of two forms.
  struct Operand {
    const QuantizedWeight* plain = nullptr;
    const PackedMatrix* packed = nullptr;

    explicit operator bool() const { return plain != nullptr || packed != nullptr; }
  };

  struct Operands {
    std::vector<Operand> weights;
    Operand bias;  ///< if it has a format
  };

 private:
  Operand store_weight(const Annotation& annotation, const Weight& weight);
  Operand store_bias(const Annotation& annotation, const Weight& bias, const Format& format);

  WeightStore& store_;
  std::unordered_map<const Annotation*, Operands> operands_;
  std::set<const QuantizedWeight*> read_;
};

/// Adds the standard operators that give the whole weight in float, in its own shape, and names their result.
std::string decode_weight(Editor& editor, const Weight& weight, const QuantizedWeight& quantized);

}  // namespace bitwright
