#include "ranks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "mpi_cluster.h"

namespace bitwright::cli {
namespace {

std::unique_ptr<MpiCluster> joined_cluster;
std::string cause_of_failure;  // on a rank other than 0, which prints nothing itself

std::string_view environment(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no thread has started
  return value != nullptr ? value : "";
}

// As Open MPI's, MPICH's and Slurm's launchers tell it. Slurm sets its own only under srun.
long launched_ranks() {
  if (environment("BITWRIGHT_MPI") == "off") return 1;
  for (const char* const name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const std::string value(environment(name));
    if (!value.empty()) return std::strtol(value.c_str(), nullptr, 10);
  }
  return 1;
}

[[noreturn]] void refuse_to_run_apart(long launched, std::string_view why, std::string_view cure) {
  throw Error(fmt::format(
      "this is one of {} ranks, but {}, so each would do all the work and write the same file; {}. "
      "If the ranks have separate jobs, set BITWRIGHT_MPI=off",
      launched, why, cure));
}

std::unique_ptr<MpiCluster> join_launched_ranks(long launched) {
  std::unique_ptr<MpiCluster> cluster = MpiCluster::start();
  if (!cluster) {
    refuse_to_run_apart(launched, "this executable was built without MPI",
                        "install libopenmpi-dev and build from source, or start one process");
  }
  if (cluster->size() == 1) {
    cluster->finish();
    refuse_to_run_apart(launched, "MPI cannot see the others",
                        "use the mpirun of the MPI that bitwright was built with, or `srun --mpi=pmix`");
  }
  return cluster;
}

}  // namespace

void quantize_on_ranks(const Arguments& arguments) {
  const long launched = launched_ranks();
  if (launched < 2) return quantize_command(arguments);
  joined_cluster = join_launched_ranks(launched);
  Arguments shared = arguments;
  shared.cluster = joined_cluster.get();
  if (shared.threads == 0) shared.threads = std::max(get_threads() / joined_cluster->neighbours(), 1);
  if (joined_cluster->rank() == 0) return quantize_command(shared);
  try {
    quantize_command(shared);
  } catch (const std::bad_alloc&) {
    cause_of_failure = "out of memory";
  } catch (const std::exception& error) {
    cause_of_failure = error.what();
  }
}

int settle_with_ranks(int status) {
  if (!joined_cluster) return status;
  std::fflush(nullptr);
  return joined_cluster->give_up(status, cause_of_failure.empty() ? "it was interrupted" : cause_of_failure);
}

}  // namespace bitwright::cli
