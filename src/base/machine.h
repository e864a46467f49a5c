// What Linux tells of the cores, their caches, and this process's share of them.
//
// `root` stands for "/", so that tests can describe other machines.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/cpu.h"

namespace bitwright {

/// The numbers of the CPUs that the calling thread may run on. Never empty.
std::vector<int> allowed_cpus();

/// How many cores' worth of time the process may use: the tightest limit of its cgroup and of those above it,
/// in version 1 or 2.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// A size that the system does not give is 0.
CacheSizes described_caches(int cpu, const std::filesystem::path& root = "/");

}  // namespace bitwright
