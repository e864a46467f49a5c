#include "bitwright/session.h"

#include <algorithm>

#include "base/cpu.h"
#include "base/float_mode.h"
#include "quantize/card_report.h"
#include "quantize/export.h"
#include "runtime/engine.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

Engine make_engine(const std::filesystem::path& path, const SessionOptions& options, ThreadPool& pool,
                   std::vector<std::string>& warnings) {
  const FloatScope standard_floats;
  const std::optional<Plan> plan =
      options.plan.empty() ? std::nullopt : std::optional(load_plan(options.plan));
  Model model = load_model(path);
  return with_context(path.string(), [&] {
    warnings = engine_warnings(model.graph);
    if (plan) std::ranges::move(apply_plan(model, *plan), std::back_inserter(warnings));
    return Engine(std::move(model.graph), pool);
  });
}

}  // namespace

struct Session::State {
  State(const std::filesystem::path& path, const SessionOptions& options)
      : file(path.string()), pool(options.threads), engine(make_engine(path, options, pool, warnings)) {}

  std::string file;
  ThreadPool pool;
  std::vector<std::string> warnings;
  Engine engine;
};

Session::Session(const std::filesystem::path& model, const SessionOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

const std::vector<ValueInfo>& Session::get_inputs() const { return state_->engine.inputs(); }
const std::vector<ValueInfo>& Session::get_outputs() const { return state_->engine.outputs(); }
int Session::threads() const { return state_->pool.threads(); }
const std::vector<std::string>& Session::warnings() const { return state_->warnings; }

std::vector<Tensor> Session::run(const std::vector<std::string>& output_names,
                                 const TensorMap& inputs) const {
  std::vector<std::string> all_names;
  for (const ValueInfo& output : get_outputs()) all_names.push_back(output.name);
  for (const std::string& name : output_names) {
    if (std::ranges::count(all_names, name) == 0) {
      fail("{}: the model has no output \"{}\"; it gives {}", state_->file, name, join(all_names));
    }
  }
  TensorMap outputs;
  run_into(inputs, outputs);
  std::vector<Tensor> results;
  for (const std::string& name : output_names.empty() ? all_names : output_names) {
    results.push_back(outputs.at(name));
  }
  return results;
}

void Session::run_into(const TensorMap& inputs, TensorMap& outputs) const {
  with_context(state_->file, [&] { state_->engine.run(inputs, outputs); });
}

std::vector<StepTime> Session::profile(const TensorMap& inputs, int runs) const {
  return with_context(state_->file, [&] { return state_->engine.profile(inputs, runs); });
}

std::string instruction_set() { return std::string(isa_name(active_isa())); }

std::string version() { return BITWRIGHT_VERSION; }

}  // namespace bitwright
