#include "mori/base/memory_claims.h"

#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr int64_t kMiB = 1 << 20;

class MemoryLimitsTest : public ::testing::Test {
 protected:
  MemoryLimitsTest() {
    std::filesystem::remove_all(root_);
    Write("/proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   700 kB\nSwapFree: 100 kB\n");
  }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + name).parent_path());
    std::ofstream(root_ + name) << text;
  }
  std::vector<int64_t> FreeBytes() const {
    std::vector<int64_t> all;
    for (const MemoryLimit& limit : ReadMemoryLimits(root_)) all.push_back(limit.free_bytes);
    return all;
  }

  std::string root_ = ::testing::TempDir() + "root";
};

TEST_F(MemoryLimitsTest, EveryAncestorOfVersion2CountsWithItsCaches) {
  Write("/proc/self/cgroup", "0::/job/step/task\n");
  Write("/sys/fs/cgroup/job/memory.max", "5000\n");
  Write("/sys/fs/cgroup/job/memory.current", "4000\n");
  Write("/sys/fs/cgroup/job/memory.stat", "shmem 999\nactive_file 200\ninactive_file 30\n");
  Write("/sys/fs/cgroup/job/step/memory.max", "max\n");
  Write("/sys/fs/cgroup/job/step/task/memory.max", "3000\n");
  Write("/sys/fs/cgroup/job/step/task/memory.current", "3100\n");
  EXPECT_THAT(FreeBytes(), ::testing::ElementsAre(800 << 10, 1230, 0));
}

TEST_F(MemoryLimitsTest, AContainerOfVersion1HasItsCgroupAtTheTop) {
  Write("/proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  Write("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 30\n");
  EXPECT_THAT(FreeBytes(), ::testing::ElementsAre(800 << 10, 1030));
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_THAT(FreeBytes(), ::testing::ElementsAre(800 << 10));
}

TEST_F(MemoryLimitsTest, AnyTextGivesSaneLimits) {
  const std::string words[] = {"0::",
                               "4:memory:",
                               "/",
                               "..",
                               ":",
                               "\n",
                               " ",
                               "max",
                               "-1",
                               "7",
                               "9223372036854775807",
                               "active_file ",
                               "MemAvailable: ",
                               "SwapFree: "};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    for (const char* name : {"/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup/memory.max",
                             "/sys/fs/cgroup/memory.current", "/sys/fs/cgroup/memory.stat"}) {
      std::string text;
      while (random() % 6 != 0) text += words[random() % std::size(words)];
      Write(name, text);
    }
    ASSERT_THAT(FreeBytes(), ::testing::Each(::testing::Ge(0))) << "round " << round;
  }
}

std::shared_ptr<char> Map(int64_t bytes) {
  void* const pages =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return {static_cast<char*>(pages), [bytes](char* data) { munmap(data, bytes); }};
}

absl::StatusOr<std::shared_ptr<char>> Claim(int64_t bytes, int64_t free_bytes) {
  const std::shared_ptr<char> memory = Map(bytes);
  return ClaimMemory(memory, {{memory.get(), bytes}}, {{"a", "the box", free_bytes}});
}

TEST(MemoryClaimsTest, UntouchedPagesCountUntilTheyAreTouchedOrDropped) {
  ASSERT_OK_AND_ASSIGN(std::shared_ptr<char> first, Claim(8 * kMiB, 10 * kMiB));
  EXPECT_TRUE(Fails(Claim(4 * kMiB, 10 * kMiB), absl::StatusCode::kResourceExhausted,
                    "the box has 10485760 free, and earlier allocations may yet touch 8388608"));
  // What has been touched has left the free bytes, and must not count twice.
  std::memset(first.get(), 1, 6 * kMiB);
  EXPECT_OK(Claim(2 * kMiB, 4 * kMiB));
  EXPECT_FALSE(Claim(3 * kMiB, 4 * kMiB).ok());
  first = nullptr;
  EXPECT_OK(Claim(10 * kMiB, 10 * kMiB));
}

TEST(MemoryClaimsTest, ALimitCountsOnlyTheRanksThatAreUnderIt) {
  const auto claim = [](int64_t machine, int64_t cgroup) {
    return ClaimMemory(nullptr, {{nullptr, 10, {"m", "c"}}, {nullptr, 10, {"m", "other"}}},
                       {{"m", "the machine", machine}, {"c", "the cgroup", cgroup}});
  };
  EXPECT_OK(claim(20, 10));
  EXPECT_TRUE(Fails(claim(19, 10), absl::StatusCode::kResourceExhausted, "20 in all: the machine"));
  EXPECT_TRUE(Fails(claim(20, 9), absl::StatusCode::kResourceExhausted, "10 bytes: the cgroup"));
}

}  // namespace
}  // namespace mori::testing
