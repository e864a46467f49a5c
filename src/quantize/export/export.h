// The last steps before a converted model is written or run.
#pragma once

#include "quantize/plan/annotate.h"

namespace bitwright {

inline const std::string kPlanKey = "bitwright.plan";

/// Makes a converted model a valid file: its functions, opsets, metadata, and each constant stored once.
void prepare_for_export(Model& model, const Plan& plan);

/// Quantizes a loaded model for running, exactly as if it had been written and loaded again.
/// The plan must need no data.
/// Returns the plan's warnings. `applied`, if given, gets what became of each layer.
std::vector<std::string> apply_plan(Model& model, const Plan& plan, Annotations* applied = nullptr);

/// What the user must know about running the written file elsewhere.
std::vector<std::string> file_warnings(const Annotations& annotations);

/// Throws if some layer is to be calibrated. `advice` ends the message.
void require_no_calibration(const Annotations& annotations, const Plan& plan, std::string_view advice);

}  // namespace bitwright
