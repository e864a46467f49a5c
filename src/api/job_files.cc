#include "api/job_files.h"

#include <algorithm>

#include "base/staging.h"
#include "bitwright/detail/files.h"
#include "io/data_source.h"
#include "io/onnx.h"
#include "quantize/plan/plan.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

bool are_one_file(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

bool name_one_place(const fs::path& a, const fs::path& b) {
  std::error_code unknown;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(a), unknown);
  return !unknown && resolved == fs::weakly_canonical(fs::absolute(b), unknown);
}

[[noreturn]] void refuse_output(const JobFiles::File& output, const JobFiles::File& other) {
  fail("{}: this is {}; name another file for {}", output.path.string(), other.part, output.part);
}

// Whether the paths differ only in a number, and the first has the longer one, as 10.npz and 2.npz do.
bool are_against_their_numbers(std::string_view first, std::string_view second) {
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t shared = std::ranges::mismatch(first, second).in1 - first.begin();
  const std::size_t start = first.substr(0, shared).find_last_not_of(kDigits) + 1;
  const std::size_t first_end = std::min(first.find_first_not_of(kDigits, start), first.size());
  const std::size_t second_end = std::min(second.find_first_not_of(kDigits, start), second.size());
  return first_end > second_end && second_end > start && first.substr(first_end) == second.substr(second_end);
}

}  // namespace

void JobFiles::add(std::string_view part, const fs::path& path) {
  if (!path.empty()) files_.push_back({part, path});
}

void JobFiles::add_model(std::string_view part, const fs::path& model) {
  add(part, model);
  for (const fs::path& file : with_context(model.string(), [&] { return external_data_files(model); }))
    add("a model's external data", file);
}

void JobFiles::add_plan(const std::string& plan) {
  if (plan.empty()) return;
  for (const fs::path& file : load_plan(plan).files) add("the plan to apply", file);
}

void JobFiles::add_data(std::string_view part, const Data& data) {
  for (const fs::path& file : Data::Source::of(data).files()) add(part, file);
}

void require_apart(const JobFiles& outputs, FunctionRef<void(JobFiles&)> list_inputs) {
  std::vector<JobFiles::File> existing;
  for (std::size_t i = 0; i < outputs.files().size(); ++i) {
    const JobFiles::File& output = outputs.files()[i];
    for (const JobFiles::File& other : std::span(outputs.files()).first(i)) {
      if (are_one_file(output.path, other.path) || name_one_place(output.path, other.path))
        refuse_output(output, other);
    }
    if (std::error_code absent; fs::exists(output.path, absent)) existing.push_back(output);
  }
  if (existing.empty()) return;
  JobFiles inputs;
  list_inputs(inputs);
  for (const JobFiles::File& output : existing) {
    for (const JobFiles::File& input : inputs.files()) {
      if (are_one_file(output.path, input.path)) refuse_output(output, input);
    }
  }
}

void require_writable(const fs::path& path) {
  with_context(path.string(), [&] {
    const StagingFolder folder(path);
    const OutputFile file(folder.file());  // its name may be too long
  });
}

void detail::check_run_output(const fs::path& output, const fs::path& model, const std::string& plan,
                              const Data& data) {
  JobFiles outputs;
  outputs.add("the results", output);
  require_apart(outputs, [&](JobFiles& inputs) {
    inputs.add_model("the model to run", model);
    inputs.add_plan(plan);
    inputs.add_data("also an input", data);
  });
  require_writable(output);
}

std::vector<std::string> detail::run_data_warnings(const Data& data, const std::vector<ValueInfo>& inputs) {
  std::vector<std::string> warnings = Data::Source::of(data).warnings(inputs);
  // The results would not line up with labels that are in numeric order.
  const std::vector<fs::path> files = Data::Source::of(data).files();
  const auto found = std::ranges::adjacent_find(files, are_against_their_numbers, &fs::path::native);
  if (found != files.end()) {
    warnings.push_back(
        text("results are in name order, with {} before {}; pad the numbers with zeros for numeric order",
             found[0].string(), found[1].string()));
  }
  return warnings;
}

void detail::replace_file(const fs::path& path, std::string_view contents) {
  with_context(path.string(), [&] {
    const StagingFolder staging(path);
    OutputFile(staging.file()).write(contents);
    staging.commit();
  });
}

}  // namespace bitwright
