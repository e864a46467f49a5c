// Running whole plans on the selection samples, as they would be written.
#pragma once

#include "quantize/search/job.h"

namespace bitwright {

struct WholeRun {
  std::vector<Evidence> evidence;  ///< by criterion
  Index samples = 0;
  bool is_float = false;  ///< the plan quantizes nothing
};

/// Of building a plan's engine.
double building_work(const SearchJob& job);

/// Runs each plan, given as TOML, on the first `batches`. `batch_work` is that of one of them.
std::vector<WholeRun> run_whole_plans(const SearchJob& job, std::string_view stage,
                                      const std::vector<std::string>& plans, Index batches,
                                      double batch_work);

/// Each plan's seconds for the typical batch, on rank 0. They must have been run before.
std::vector<double> time_whole_plans(const SearchJob& job, const std::vector<std::string>& plans);

}  // namespace bitwright
