#include <algorithm>
#include <iterator>

#include "bitwright/detail/files.h"
#include "commands.h"
#include "json.h"
#include "progress.h"
#include "session.h"
#include "text.h"

namespace bitwright::cli {
namespace {

/// One output's result for each batch.
struct Results {
  std::vector<Tensor> parts;
  bool follows_rows = true;  ///< each part's first axis is its batch's
};

/// Joins the parts along the batch axis or, if they have none, along a new first axis.
/// Gives nothing if their shapes differ otherwise.
std::optional<Tensor> join(const Results& results) {
  const Tensor& first = results.parts.front();
  if (results.parts.size() == 1) return first;
  const auto as_rows = [&](const Tensor& part) {
    Shape shape = part.shape();
    if (!results.follows_rows) shape.insert(shape.begin(), 1);
    return shape;
  };
  Shape shape = as_rows(first);
  shape[0] = 0;
  for (const Tensor& part : results.parts) {
    const Shape rows = as_rows(part);
    const bool whole_bytes = part.size() * dtype_bits(part.dtype()) % 8 == 0;
    if (!whole_bytes || !std::equal(rows.begin() + 1, rows.end(), shape.begin() + 1, shape.end()))
      return std::nullopt;
    shape[0] += rows[0];
  }
  Tensor joined(first.dtype(), shape);
  std::byte* end = joined.bytes();
  for (const Tensor& part : results.parts) end = std::copy_n(part.bytes(), part.byte_size(), end);
  return joined;
}

TensorMap join_all(std::map<std::string, Results> outputs, std::vector<std::string>& warnings) {
  TensorMap arrays;
  for (auto& [name, results] : outputs) {
    if (std::optional<Tensor> joined = join(results)) {
      arrays[name] = std::move(*joined);
    } else {
      for (std::size_t i = 0; i < results.parts.size(); ++i)
        arrays[fmt::format("{}/{}", name, i)] = results.parts[i];
      warnings.push_back(
          fmt::format(R"(the batches' results for "{0}" cannot be joined, so they are "{0}/0" to "{0}/{1}")",
                      name, results.parts.size() - 1));
    }
    results.parts.clear();
  }
  return arrays;
}

/// A line for each output, however many arrays it took.
void print_outputs(const std::vector<ValueInfo>& outputs, const TensorMap& arrays, std::int64_t batches) {
  Table table("ll");
  for (const ValueInfo& output : outputs) {
    if (const auto joined = arrays.find(output.name); joined != arrays.end()) {
      table.add({output.name, type_text(joined->second)});
    } else if (const auto first = arrays.find(output.name + "/0"); first != arrays.end()) {
      table.add({fmt::format("{0}/0 to {0}/{1}", output.name, batches - 1),
                 type_text(first->second) + " and other shapes"});
    }
  }
  table.print();
}

}  // namespace

void run_command(const Arguments& arguments) {
  Session session = open_session(arguments);
  const Data data = Data::from_path(arguments.input, arguments.images);
  detail::check_run_output(arguments.output, arguments.model, arguments.plan, data);
  const std::int64_t total = data.count(session.get_inputs(), Stacks::whole).value_or(0);

  ProgressLine progress;
  std::map<std::string, Results> outputs;
  std::int64_t batches = 0;
  const auto run_batch = [&](const Batch& batch) {
    progress.update("running", batches++, total);
    TensorMap results;
    try {
      session.run_into(batch.arrays, results);
    } catch (const Error& error) {
      if (!session.is_loaded()) throw;  // the fault is the model's, or the memory limit's
      throw Error(batch.origin + ": " + error.what());
    }
    for (const auto& [name, tensor] : results) {
      outputs[name].parts.push_back(tensor);
      outputs[name].follows_rows &=
          batch.rows > 0 && !tensor.shape().empty() && tensor.shape()[0] == batch.rows;
    }
  };
  data.for_each(session.get_inputs(), run_batch, Stacks::whole);
  progress.erase();
  session.unload();  // which leaves room to join the results

  std::vector<std::string> warnings = session.warnings();
  std::ranges::move(detail::run_data_warnings(data, session.get_inputs()), std::back_inserter(warnings));
  const TensorMap arrays = join_all(std::move(outputs), warnings);
  defer_signals();
  save_npz(arguments.output, arrays);

  warn_if_over_limit(session.memory_stats(), warnings);
  print_warnings(warnings);
  if (arguments.json) {
    return Json::object({{"output", arguments.output},
                         {"batches", batches},
                         {"arrays", arrays},
                         {"warnings", warnings}})
        .print();
  }
  fmt::print("Wrote {} from {}\n", arguments.output, counted(batches, "batch", "batches"));
  print_outputs(session.get_outputs(), arrays, batches);
}

}  // namespace bitwright::cli
