// Running `quantize` as one of the ranks that mpirun or srun started.
#pragma once

#include "commands.h"

namespace bitwright::cli {

/// `quantize_command`, joined with the other ranks if a launcher started several. Only then is MPI started.
void quantize_on_ranks(const Arguments& arguments);

/// Called once the process's own outcome has been printed. If the job failed, this ends it on every rank, and
/// gives rank 0's exit status in place of `status`.
int settle_with_ranks(int status);

}  // namespace bitwright::cli
