#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bitwright/data.h"
#include "bitwright/search.h"
#include "bitwright/tenstorrent.h"

namespace bitwright {

/// Told of each unit of work. `total` is 0 where it is not known. An exception from it cancels the job.
using Progress = std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)>;

/// How near one tensor is to its reference, over all samples.
struct Accuracy {
  std::string name;
  double sqnr = 0;  ///< dB; infinite where the two are equal
  double cosine = 0;
  double pcc = 0;
  double gain = 1;  ///< the multiple of the reference that fits best; PCC and cosine are blind to it
  double max_error = 0;
  std::optional<double> top1;  ///< agreement of the largest entry, for outputs of shape [samples, classes]
};

/// What a plan does with one layer.
struct LayerPlan {
  std::string name;  ///< the PyTorch module path, where the file allows
  std::string pattern;
  std::string rule;  ///< the claiming rule's plan and line, such as "int8:12"; empty if none matched
  std::string weights = "f32";
  std::string activations = "f32";
  std::string outputs = "f32";
  std::int64_t weight_count = 0;
  std::string reason;  ///< why the weights stay float, or a part that the rule asked to quantize
};

struct QuantizeOptions {
  std::string plan;           ///< a built-in plan's name, or a plan file; with no budget, empty is "int8"
  std::optional<Data> calib;  ///< samples that set the activations' scales
  std::optional<Data> eval;   ///< samples on which to measure accuracy
  /// If there is any, the cheapest plan that meets them all is searched for. Give no `plan` then.
  std::vector<Budget> budget;
  std::string minimize;  ///< "latency" or "size"; empty for the target's usual one
  /// What a search is for, by name or file (docs/targets.md); empty for "cpu". With a plan, the device to
  /// estimate for; empty for the plan's own.
  std::string target;
  std::filesystem::path save_plan;   ///< where to write the plan that was used
  std::filesystem::path report;      ///< an HTML file to write; empty for none
  std::filesystem::path checkpoint;  ///< records the work as it is done; the same job resumes from it
  int threads = 0;                   ///< 0 uses every core that the process may run on
  std::uint64_t memory_limit = 0;    ///< on the process's resident bytes (docs/memory.md); 0 for none
  Progress progress;
};

/// The result of `quantize`. Accuracy comes from loading the written file and running it.
struct Report {
  std::string plan;
  std::uint64_t source_bytes = 0;  ///< external data included
  std::uint64_t output_bytes = 0;
  std::int64_t calibration_samples = 0;
  std::int64_t evaluation_samples = 0;
  /// "evaluation samples", "held-out samples", "calibration samples" or "made-up inputs".
  std::string measured_on;
  std::vector<Accuracy> outputs;
  std::vector<LayerPlan> layers;
  std::optional<SearchReport> search;            ///< if there was a budget
  std::optional<TenstorrentReport> tenstorrent;  ///< if the plan uses that arithmetic
  std::vector<std::string> warnings;
};

/// Applies a plan to `model`, or searches for one, and writes `output`. A failure leaves existing files as
/// they were.
Report quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                const QuantizeOptions& options = {});

/// These are as for `quantize`.
struct CompareOptions {
  std::filesystem::path report;
  int threads = 0;
  std::uint64_t memory_limit = 0;
  Progress progress;
};

struct Comparison {
  std::int64_t samples = 0;
  std::vector<Accuracy> outputs;
  std::vector<Accuracy> layers;  ///< at the result of each layer that both models have, in order
  std::vector<std::string> warnings;
};

/// Runs both models on `data`, with `reference` as the truth.
Comparison compare(const std::filesystem::path& reference, const std::filesystem::path& other,
                   const Data& data, const CompareOptions& options = {});

}  // namespace bitwright
