#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>

namespace bitwright {
namespace {

using Path = std::filesystem::path;

// Empty if there is no such file.
std::string first_line_of(const Path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

bool is_listed(const std::string& name, const std::string& list) {
  return ("," + list + ",").find("," + name + ",") != std::string::npos;
}

// Lines read "NUMBER:CONTROLLERS:PATH". Version 2 lists no controllers.
std::optional<Path> own_cgroup(const Path& root, bool is_v2) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(file, number, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (is_v2 ? controllers.empty() : is_listed("cpu", controllers)) return path;
  }
  return std::nullopt;
}

// For no limit, version 2 gives the quota as "max" and version 1 as -1.
std::optional<double> quota_of_cgroup(const Path& folder, bool is_v2) {
  std::istringstream numbers(is_v2 ? first_line_of(folder / "cpu.max")
                                   : first_line_of(folder / "cpu.cfs_quota_us") + " " +
                                         first_line_of(folder / "cpu.cfs_period_us"));
  long quota = 0;
  long period = 0;
  if (!(numbers >> quota >> period) || quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

struct CgroupMount {
  Path cgroup;  // the one that is mounted; in a container, its own
  Path folder;
  bool is_v2;
};

// Lines read "ID PARENT DEVICE ROOT FOLDER ... - TYPE SOURCE OPTIONS".
std::vector<CgroupMount> cpu_cgroup_mounts(const Path& root) {
  std::vector<CgroupMount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    std::string skipped;
    std::string cgroup;
    std::string folder;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> cgroup >> folder;
    std::istringstream(line.substr(dash)) >> skipped >> type >> skipped >> options;
    if (type == "cgroup2" || is_listed("cpu", options)) {
      mounts.push_back({cgroup, root / Path(folder).relative_path(), type == "cgroup2"});
    }
  }
  return mounts;
}

// A mask is hexadecimal, with commas. One that is missing counts as one CPU.
std::size_t cpus_in_mask(const Path& file) {
  std::istringstream words(first_line_of(file));
  int count = 0;
  for (std::string word; std::getline(words, word, ',');) {
    count += std::popcount(std::strtoul(word.c_str(), nullptr, 16));
  }
  return std::max(count, 1);
}

}  // namespace

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 8> allowed{};  // of 1024 CPUs each
  const bool is_known = sched_getaffinity(0, sizeof allowed, allowed.data()) == 0;
  const long count =
      is_known ? CPU_COUNT_S(sizeof allowed, allowed.data()) : std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L);
  std::vector<int> cpus;
  for (int cpu = 0; std::ssize(cpus) < count; ++cpu) {
    if (!is_known || CPU_ISSET_S(cpu, sizeof allowed, allowed.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::optional<double> cpu_quota(const Path& root) {
  std::optional<double> tightest;
  for (const CgroupMount& mount : cpu_cgroup_mounts(root)) {
    const auto consider = [&](const Path& folder) {
      const std::optional<double> quota = quota_of_cgroup(folder, mount.is_v2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
    };
    Path folder = mount.folder;
    consider(folder);
    for (const Path& name : own_cgroup(root, mount.is_v2).value_or("").lexically_relative(mount.cgroup)) {
      if (name == "." || name == "..") break;  // ours is the mounted one, or lies outside it
      consider(folder /= name);
    }
  }
  return tightest;
}

CacheSizes described_caches(int cpu, const Path& root) {
  const Path folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
  const std::size_t threads_of_core = cpus_in_mask(folder / "topology/thread_siblings");
  CacheSizes sizes{};
  for (int index = 0;; ++index) {
    const Path cache = folder / "cache" / ("index" + std::to_string(index));
    const std::string level = first_line_of(cache / "level");
    if (level.empty()) return sizes;
    if (first_line_of(cache / "type") == "Instruction") continue;
    const std::size_t bytes = std::strtoul(first_line_of(cache / "size").c_str(), nullptr, 10)
                              << 10;  // "32K"
    if (level == "1") sizes.l1 = bytes;
    if (level == "2") {
      sizes.l2 = bytes / std::max<std::size_t>(cpus_in_mask(cache / "shared_cpu_map") / threads_of_core, 1);
    }
    if (level == "3") sizes.l3 = bytes;
  }
}

}  // namespace bitwright
