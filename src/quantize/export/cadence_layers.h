// What Cadence's integer kernels make of a calibrated layer: its bias, its notes in the file, and the
// warnings for wherever the device would not give what the model means.
#pragma once

#include "quantize/calibrate/calibrate.h"
#include "quantize/layers/weights.h"

namespace bitwright {

struct CadenceLayer {
  std::vector<Calibrated> inputs;
  Calibrated output;
  const QuantizedWeight* weight = nullptr;
  std::vector<std::int32_t> bias;  ///< empty if it has none
  std::string fault;               ///< why it has no integer form, if so

  /// Takes the layer's scalings, and derives its bias. `quantized` is null for a layer with no weights.
  CadenceLayer(const Annotation& annotation, const Scalings& scalings, const QuantizedWeight* quantized);

  /// The scaling of what the first input is multiplied by: the weights, the second input, or else 1.
  Scaling factor() const;
};

/// Marks the layer's first node, and gives it the settings that Cadence's kernel would have.
void mark_cadence_layer(Node& first, const CadenceLayer& layer);

class CadenceWarnings {
 public:
  /// `first` is the layer's first node, as the model has it.
  void check(const Annotation& annotation, const Node& first, const CadenceLayer& layer);
  /// One for each kind of trouble, naming all the layers that have it.
  std::vector<std::string> list() const;

 private:
  void check_sums(const Annotation& annotation, bool sums_in_float, const CadenceLayer& layer);
  void add(const Annotation& annotation, const std::string& trouble);

  std::map<std::string, std::vector<std::string>> layers_;  // by trouble
  bool multiplies_signed_bytes_ = false;
};

}  // namespace bitwright
