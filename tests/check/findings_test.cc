// The schedule, the findings and the tables, on made-up clusters of GPUs and NICs.
#include "tools/check/findings.h"

#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "tools/check/output.h"
#include "tools/check/schedule.h"
#include "tools/check/steps.h"
#include "tools/check/system_files.h"

namespace mori::check {
namespace {

using ::testing::HasSubstr;

// Hosts of eight GPUs with nothing wrong, whose speeds vary by half.
Report Cluster(int hosts) {
  Report report = EmptyReport(8 * hosts);
  for (int rank = 0; rank < report.size; ++rank) {
    report.ranks.push_back({.version = "1",
                            .host = absl::StrCat("host", rank / 8),
                            .machine = absl::StrCat(rank / 8, "/"),
                            .cpus = "0-7,16-23",
                            .transport = "auto",
                            .kind = "cuda",
                            .device = absl::StrCat("cuda:", rank % 8),
                            .model = "H100",
                            .bus_id = absl::StrCat("bus", rank % 8),
                            .driver = "570",
                            .visible_gpus = 8,
                            .rdma_devices = 8,
                            .nic = "mlx5_0:1",
                            .nic_megabits = 400'000,
                            .node = rank / 8,
                            .network = hosts > 1 ? "verbs" : ""});
    std::vector<Speed>& row = report.speeds.emplace_back();
    for (int peer = 0; peer < report.size; ++peer) {
      const float noise = 1 + static_cast<float>((rank + peer) % 6) / 10;
      row.push_back(peer / 8 == rank / 8 ? Speed{noise, 350 / noise, 300 / noise}
                                         : Speed{8 * noise, 45 / noise, 20 / noise});
    }
  }
  return report;
}

// Each finding's kind and ranks.
std::string Kinds(const Report& report) {
  std::vector<std::string> kinds;
  for (const Finding& finding : Diagnose(report))
    kinds.push_back(absl::StrCat(finding.kind, " ", absl::StrJoin(finding.ranks, ",")));
  return absl::StrJoin(kinds, "; ");
}

// Kinds() for two hosts, after `change` has been made to the ranks from `first` to `last`.
std::string After(int first, int last, void (*change)(Facts&)) {
  Report report = Cluster(2);
  report.speeds.clear();
  for (int rank = first; rank <= last; ++rank) change(report.ranks[rank]);
  return Kinds(report);
}

TEST(ScheduleTest, EveryPairMeetsOnceAndNoRankIsInTwoPairsOfARound) {
  for (const int ranks : {1, 2, 3, 8, 9, 255, 256}) {
    std::set<std::pair<int, int>> met;
    EXPECT_LE(RoundCount(ranks), ranks);
    for (int round = 0; round < RoundCount(ranks); ++round) {
      for (int rank = 0; rank < ranks; ++rank) {
        const std::optional<int> peer = PartnerIn(round, rank, ranks);
        if (!peer) continue;
        ASSERT_TRUE(*peer >= 0 && *peer < ranks && *peer != rank);
        ASSERT_EQ(PartnerIn(round, *peer, ranks), rank);
        ASSERT_TRUE(met.emplace(rank, *peer).second);
      }
    }
    EXPECT_EQ(std::ssize(met), ranks * (ranks - 1));
  }
}

TEST(FindingsTest, ASoundClusterHasNone) {
  for (const int hosts : {1, 2, 32}) EXPECT_EQ(Kinds(Cluster(hosts)), "");
}

TEST(FindingsTest, NamesTheRanksOfEachMisconfiguration) {
  EXPECT_EQ(After(0, 0, [](Facts& f) { f.version = "2"; }), "different-versions 0");
  EXPECT_EQ(After(3, 4, [](Facts& f) { f.driver = "535"; }), "different-versions 3,4");
  EXPECT_EQ(After(9, 9, [](Facts& f) { f.connections = 2; }), "different-settings 9");
  EXPECT_EQ(After(9, 9, [](Facts& f) { f.kind = "cpu"; }), "different-devices 9");
  EXPECT_EQ(After(9, 9, [](Facts& f) { f.model = "A100"; }), "different-gpus 9");
  EXPECT_EQ(After(9, 9, [](Facts& f) { f.nic_megabits = 100'000; }), "different-nics 9");
  EXPECT_EQ(After(9, 9, [](Facts& f) { f.bus_id = "bus0"; }), "shared-gpu 8,9");
  EXPECT_EQ(After(1, 2, [](Facts& f) { f.peer_access_problem = "no"; }), "no-peer-access 1,2");
  EXPECT_EQ(After(1, 2, [](Facts& f) { f.lacks_atomics = 1; }), "no-atomics 1,2");
  EXPECT_EQ(After(5, 5, [](Facts& f) { f.registration_problem = "no"; }), "staged-memory 5");
  EXPECT_EQ(After(5, 5, [](Facts& f) { f.max_locked_bytes = 8 << 20; }), "locked-memory-limit 5");
  EXPECT_EQ(After(5, 5, [](Facts& f) { f.max_open_files = 150; }), "open-files-limit 5");
  EXPECT_EQ(After(0, 7, [](Facts& f) { f.cpus = "0-14"; }), "too-few-cores 0,1,2,3,4,5,6,7");
}

TEST(FindingsTest, AThousandFilesSufficeForTheLargestJobsGatewaysButNotForAllOfItsRanks) {
  std::vector<Facts> ranks = Cluster(128).ranks;
  const auto problem = [&](int64_t limit) {
    ranks[0].max_open_files = limit;
    const std::vector<Finding> findings = FindInSetUp(ranks);
    const auto found = std::ranges::find(findings, "open-files-limit", &Finding::kind);
    return found == findings.end() ? "" : found->problem;
  };
  EXPECT_THAT(problem(1024), HasSubstr("need 2201 for SHMEM, or 423 for MoE"));
  EXPECT_EQ(problem(2201), "");
  ranks[0].network = "tcp";
  EXPECT_THAT(problem(1024), HasSubstr("need 1185 for SHMEM, or 296 for MoE"));
}

TEST(FindingsTest, MigInstancesOfOneGpuAreNotShared) {
  EXPECT_EQ(After(0, 7, [](Facts& f) { f.uuid = std::exchange(f.bus_id, "bus"); }), "");
}

TEST(FindingsTest, TcpBlamesTheRankWithoutAPortUnlessNoHostHasANic) {
  Report report = Cluster(2);
  for (Facts& facts : report.ranks) facts.network = "tcp";
  report.ranks[11].nic_problem = "no port is active";
  EXPECT_EQ(Kinds(report), "tcp-despite-rdma 11");
  for (Facts& facts : report.ranks) facts.rdma_devices = 0;
  EXPECT_EQ(Kinds(report), "");
}

TEST(FindingsTest, APairIsSlowOnlyBesideItsLike) {
  Report report = Cluster(2);
  report.speeds[5][2].put_gb_s = 45;  // what is usual between hosts
  EXPECT_EQ(Kinds(report), "slow-pair 2,5");
  report = Cluster(2);
  report.speeds[2][13].latency_us = 60;
  EXPECT_EQ(Kinds(report), "slow-pair 2,13");
  report.speeds[13][2].crowded = true;
  EXPECT_EQ(Kinds(report), "");
}

TEST(FindingsTest, OneSlowHostOfThreeIsNamed) {
  Report report = Cluster(3);
  for (int rank = 8; rank < 16; ++rank) {
    for (int peer = 0; peer < report.size; ++peer) {
      if (peer / 8 != 1) report.speeds[rank][peer].put_gb_s = 5;
    }
  }
  const std::vector<Finding> findings = Diagnose(report);
  ASSERT_EQ(findings.size(), 1U);
  EXPECT_THAT(findings[0].problem, HasSubstr("All involve the host 'host1'"));
}

TEST(FindingsTest, ProcessesThatTakeTurnsOnAGpuAreNoSlowPair) {
  Report report = Cluster(1);
  for (Facts& facts : report.ranks) {
    facts.bus_id = "bus0";
    facts.visible_gpus = 1;
  }
  EXPECT_EQ(Kinds(report), "");
  report.speeds[0][1] = {9000, 1, 1};
  EXPECT_EQ(Kinds(report), "gpu-turns 0,1");
}

TEST(TextTest, EightRanksHaveARowForEachPair) {
  const std::string text = AsText(Cluster(1), {}, /*passed=*/true);
  for (int low = 0; low < 8; ++low) {
    for (int high = low + 1; high < 8; ++high)
      EXPECT_THAT(text, HasSubstr(absl::StrCat("\n", low, "-", high, "   peer-to-peer")));
  }
}

TEST(TextTest, HundredsOfRanksFitOnAPageThatNamesTheSlowHost) {
  Report report = Cluster(48);
  for (int rank = 8 * 17; rank < 8 * 18; ++rank) {
    for (int peer = 0; peer < report.size; ++peer) {
      if (peer / 8 != 17) report.speeds[rank][peer].put_gb_s = 5;
    }
  }
  const std::vector<Finding> findings = Diagnose(report);
  ASSERT_EQ(findings.size(), 1U);
  EXPECT_THAT(findings[0].problem, HasSubstr("All involve the host 'host17'"));
  const std::string text = AsText(report, findings, /*passed=*/true);
  EXPECT_THAT(text, HasSubstr("worst\nhost17 "));
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  EXPECT_LE(lines.size(), 70U) << text;
  for (const std::string& line : lines) EXPECT_LE(line.size(), 100U) << line;
}

TEST(SystemFilesTest, FindsGpusThatHaveNoDriver) {
  const std::string directory = ::testing::TempDir() + "/pci";
  const auto install = [&](const char* slot, const char* vendor, const char* pci_class) {
    const std::string path = absl::StrCat(directory, "/", slot);
    std::filesystem::create_directories(path);
    std::ofstream(path + "/vendor") << vendor << "\n";
    std::ofstream(path + "/class") << pci_class << "\n";
    return InstalledGpuKind(directory);
  };
  EXPECT_EQ(install("0", "0x1002", "0x030000"), "");  // desktop graphics
  EXPECT_EQ(install("1", "0x10de", "0x068000"), "");  // an NVSwitch
  EXPECT_EQ(install("2", "0x1002", "0x120000"), "hip");
  EXPECT_EQ(install("2", "0x10de", "0x030200"), "cuda");
}

}  // namespace
}  // namespace mori::check
