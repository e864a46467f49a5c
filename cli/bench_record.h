// A benchmark as `bench --save` keeps it: what was timed, where, and the times of several rounds.
#pragma once

#include "commands.h"

namespace bitwright::cli {

struct BenchRecord {
  /// The times of two benchmarks mean the same only if these agree.
  struct Conditions {
    std::string model;         ///< a digest of its files
    std::string plan;          ///< the same of a plan that was applied on loading, after its name
    std::string inputs;        ///< their names, types and shapes
    std::string input_values;  ///< a digest
    std::string cpu;
    std::string instruction_set;
    std::int64_t threads = 0;
    std::uint64_t memory_limit = 0;
  };

  struct Step {
    std::string name;  ///< unique in the record
    std::string op;
    std::vector<double> ms;
  };

  Conditions conditions;
  std::string bitwright;  ///< the version
  /// Each list of times has the best of every round.
  std::vector<double> ms;
  std::vector<Step> steps;
  /// The float32 peak, before and after the rounds, which tells a slower machine from a slower model.
  std::vector<double> peak_gops;
};

BenchRecord::Conditions bench_conditions(const Arguments& arguments, const Session& session,
                                         const TensorMap& inputs);

/// Times the model and its steps in rounds. `seconds` is about what one run takes.
BenchRecord record_benchmark(BenchRecord::Conditions conditions, const Session& session,
                             const TensorMap& inputs, double seconds);

/// Throws if `path` could not be written, or holds something other than a saved benchmark.
void check_record_path(const std::string& path);
/// A failure leaves an existing file as it was.
void save_record(const BenchRecord& record, const std::string& path);
BenchRecord load_record(const std::string& path);

}  // namespace bitwright::cli
