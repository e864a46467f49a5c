// Which settings of a rule can be honoured, and on which layers.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

/// Whether QuantizeLinear and DequantizeLinear can spell the format: integers of 8 or 16 bits under float32
/// scales, with no blocks. Only these are calibrated.
bool is_plain_integer(const Format& format);

/// Whether activations in this format are rounded with no calibrated scale.
bool is_rounded_at_run_time(const Format& format);

/// Whether only a call can spell this way of summing.
bool needs_call(const Arithmetic& arithmetic);

/// For outputs that name no packer: a Tenstorrent device packs its own results.
void use_device_packer(const Arithmetic& arithmetic, Format& outputs);

struct SettingProblem {
  std::string key;  ///< of the rule's setting that is at fault
  std::string message;
};

/// The first of the rule's formats, or its arithmetic, that no layer could honour beside the others.
std::optional<SettingProblem> find_setting_problem(const Rule& rule);

/// Turns back to float, with the reason, what this one layer cannot have.
void drop_what_cannot_be_honoured(Annotation& annotation);

}  // namespace bitwright
