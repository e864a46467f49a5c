// What surrounds one call of `quantize`: its ranks, its checkpoint, and the check that they are of one job.
#pragma once

#include "bitwright/quantize.h"
#include "cluster/trials.h"

namespace bitwright {

/// Refuses files that cannot be written, and ranks or a checkpoint that saw another model, other data or
/// other options. Then calls `work`, which must use the options that it is given, and call `Ranks::disband`
/// before it writes. A rank other than 0 gets an empty report.
Report run_job(detail::Cluster* cluster, const std::filesystem::path& model,
               const std::filesystem::path& output, const QuantizeOptions& options,
               FunctionRef<Report(const QuantizeOptions&, Trials&)> work);

/// Throws unless the job's files can be written, and are not those that it reads. `run_job` calls it; call it
/// again if the model turns out to need `external_data`.
void check_job_files(const std::filesystem::path& model, const std::filesystem::path& output,
                     const QuantizeOptions& options, const std::filesystem::path& external_data = {});

}  // namespace bitwright
