#include "api/evaluation.h"

#include <algorithm>
#include <cmath>

#include "quantize/calibrate/calibrate.h"

namespace bitwright {
namespace {

// Below this, in dB, an output keeps little of the float model's.
constexpr double kPoorSqnr = 10;

bool holds_nan(const TensorMap& outputs) {
  return std::ranges::any_of(outputs, [](const auto& named) {
    const Tensor& output = named.second;
    return output.dtype() == DType::f32 &&
           std::ranges::any_of(output.values<float>(), [](float x) { return !std::isfinite(x); });
  });
}

// A decoder has an output for each cache, so of many only the worst is named.
void warn_of_poor_outputs(std::vector<Accuracy> poor, Report& report) {
  constexpr std::size_t kMostNamed = 3;
  std::string others;
  if (poor.size() > kMostNamed) {
    others = text(", and {} more are under {} dB", poor.size() - 1, kPoorSqnr);
    poor = {std::ranges::min(poor, {}, &Accuracy::sqnr)};
  }
  for (const Accuracy& output : poor) {
    report.warnings.push_back(
        text("output \"{}\" is at only {:.1f} dB on the {}{}; `compare` shows which layers lose most, "
             "and a search with a budget spares them",
             output.name, output.sqnr, report.measured_on, others));
  }
}

}  // namespace

void Evaluation::run_reference(const Batch& batch) {
  const std::optional<std::string> suspicion = check_sample(batch);
  with_context(batch.origin, [&] { reference_.run(batch, expected_); });
  if (suspicion && holds_nan(expected_)) throw Error(*suspicion);
}

void Evaluation::run_written(const Batch& batch) {
  with_context(batch.origin + ": the quantized model fails", [&] { written_.run(batch, found_); });
  for (std::size_t i = 0; i < meters_.size(); ++i) {
    const std::string& name = source_.outputs[i].name;
    meters_[i].add(expected_.at(name), found_.at(name));
  }
  samples_ += sample_count(source_.inputs, batch);
}

void Evaluation::fill(Report& report) const {
  report.evaluation_samples = samples_;
  std::vector<Accuracy> poor;
  for (std::size_t i = 0; i < meters_.size() && !meters_[i].is_empty(); ++i) {
    const Accuracy& output = report.outputs.emplace_back(meters_[i].result(source_.outputs[i].name));
    if (meters_[i].shapes_differed()) {
      report.warnings.push_back(text("output \"{}\" differs in shape from the float model's", output.name));
    } else if (output.sqnr < kPoorSqnr) {
      poor.push_back(output);
    }
  }
  warn_of_poor_outputs(poor, report);
}

}  // namespace bitwright
