#include "base/machine.h"

#include <unistd.h>

#include <fstream>

#include "support.h"

namespace bitwright {
namespace {

// A folder that stands for another machine's "/".
class Machine : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  const std::filesystem::path& root() const { return root_; }

  void write(const std::string& file, const std::string& content) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << content << '\n';
  }

  void describe_cache(int index, const std::string& level, const std::string& type, const std::string& size,
                      const std::string& sharers) const {
    const std::string folder = "sys/devices/system/cpu/cpu3/cache/index" + std::to_string(index);
    write(folder + "/level", level);
    write(folder + "/type", type);
    write(folder + "/size", size);
    write(folder + "/shared_cpu_map", sharers);
  }

 private:
  std::filesystem::path root_ = ::testing::TempDir() + "bitwright-machine-" + std::to_string(getpid());
};

TEST_F(Machine, TheTightestQuotaAboveUsCounts) {
  EXPECT_EQ(cpu_quota(root()), std::nullopt);
  write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  write("proc/self/cgroup", "0::/pods/ours");
  write("sys/fs/cgroup/pods/ours/cpu.max", "max 100000");
  write("sys/fs/cgroup/pods/theirs/cpu.max", "10000 100000");
  EXPECT_EQ(cpu_quota(root()), std::nullopt);
  write("sys/fs/cgroup/pods/ours/cpu.max", "400000 100000");
  EXPECT_EQ(cpu_quota(root()), 4);
  write("sys/fs/cgroup/pods/cpu.max", "75000 50000");
  EXPECT_EQ(cpu_quota(root()), 1.5);
}

TEST_F(Machine, AContainerMountsItsOwnCgroupOfVersion1) {
  write("proc/self/mountinfo",
        "35 30 0:30 /box/7 /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "36 30 0:31 /box/7 /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/box/7/inner\n0::/");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cpu_quota(root()), std::nullopt);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(cpu_quota(root()), 2);
  write("sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_quota_us", "50000");
  EXPECT_EQ(cpu_quota(root()), 0.5);
}

TEST_F(Machine, CoresDivideASharedCacheAndTheirThreadsDoNot) {
  EXPECT_EQ(described_caches(3, root()).l2, 0U);
  write("sys/devices/system/cpu/cpu3/topology/thread_siblings", "00000008,00000008");
  describe_cache(0, "1", "Data", "48K", "00000008,00000008");
  describe_cache(1, "1", "Instruction", "64K", "00000008,00000008");
  describe_cache(2, "2", "Unified", "2048K", "0000000f,0000000f");
  describe_cache(3, "3", "Unified", "30720K", "ffffffff,ffffffff");
  const CacheSizes sizes = described_caches(3, root());
  EXPECT_EQ(sizes.l1, 48U << 10);
  EXPECT_EQ(sizes.l2, 512U << 10);
  EXPECT_EQ(sizes.l3, 30U << 20);
}

TEST(Isas, FormATree) {
  EXPECT_TRUE(includes(Isa::avx512_bf16, Isa::avx2));
  EXPECT_TRUE(includes(Isa::avx_vnni, Isa::avx2));
  EXPECT_TRUE(includes(Isa::neon_i8mm, Isa::neon));
  EXPECT_FALSE(includes(Isa::avx512_vnni, Isa::avx_vnni));
  EXPECT_FALSE(includes(Isa::avx2, Isa::neon));
  EXPECT_FALSE(includes(Isa::avx2, Isa::avx512));
}

}  // namespace
}  // namespace bitwright
