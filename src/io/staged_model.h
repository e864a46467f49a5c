// Replacing a model and its external data, which are two files, as if in one step.
#pragma once

#include "base/staging.h"

namespace bitwright {

/// Where `write_onnx` puts the weights that do not fit in `model`.
std::filesystem::path external_data_path(const std::filesystem::path& model);

/// Commits what `write_onnx` wrote to `staging.file()`. At every moment, the destination is the old model
/// with its weights or the new one with its own.
void commit_model(const StagingFolder& staging);

}  // namespace bitwright
