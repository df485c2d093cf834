#include "mori/base/settings.h"

#include <unistd.h>

#include <cstdlib>

#include "mori/base/dtype_name.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
void SetOnly(std::initializer_list<std::pair<const char*, const char*>> variables) {
  clearenv();
  for (const auto& [name, value] : variables) setenv(name, value, 1);
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(SettingsTest, TimeoutsAreSecondsOrHaveAUnit) {
  const std::pair<const char*, double> cases[] = {{"", 120},       {" 30 ", 30}, {"0.5", 0.5},
                                                  {"250ms", 0.25}, {"5 M", 300}, {"1e3", 1000},
                                                  {"1m30s", 90}};
  for (const auto& [text, seconds] : cases) {
    SetOnly({{"MORI_TIMEOUT", text}});
    ASSERT_OK_AND_ASSIGN(const Settings settings, ReadSettings());
    EXPECT_EQ(settings.timeout, absl::Seconds(seconds)) << text;
  }
  for (const char* text : {"0", "-1", "inf", "nan", "soon", "1,5"}) {
    SetOnly({{"MORI_TIMEOUT", text}});
    EXPECT_TRUE(Refused(ReadSettings(), "MORI_TIMEOUT")) << text;
  }
}

TEST(SettingsTest, KeywordsIgnoreCaseAndListTheValidOnes) {
  SetOnly({{"MORI_LOG", " Info "}});
  EXPECT_EQ(ReadSettings().value().log, LogLevel::kInfo);
  SetOnly({{"MORI_LOG", "loud"}});
  EXPECT_TRUE(Refused(ReadSettings(), "'loud', but must be one of: off, warning, info"));
  EXPECT_EQ(ParseDType(" BF16").value(), DType::kBFloat16);
  EXPECT_EQ(DTypeName(ParseDType("fp8").value()), "float8_e4m3fn");
}

TEST(SettingsTest, ConnectionsAreFromOneToEight) {
  SetOnly({{"MORI_CONNECTIONS", " 8"}});
  EXPECT_EQ(ReadSettings().value().connections, 8);
  for (const char* text : {"0", "9", "many"}) {
    SetOnly({{"MORI_CONNECTIONS", text}});
    EXPECT_TRUE(Refused(ReadSettings(), "MORI_CONNECTIONS")) << text;
  }
}

TEST(SettingsTest, AJobNeedsAllOfItsVariables) {
  SetOnly({});
  EXPECT_FALSE(ReadJobSettings().value().has_value());
  SetOnly({{"MORI_RANK", "1"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "MORI_WORLD_SIZE is not set"));
  SetOnly({{"MORI_RANK", "2"}, {"MORI_WORLD_SIZE", "2"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "MORI_RANK is 2, but must be from 0 to 1"));
  SetOnly({{"MORI_RANK", "1"}, {"MORI_WORLD_SIZE", "2"}, {"MORI_ADDRESS", "localhost"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "needs a port"));
  SetOnly({{"MORI_RANK", "1"}, {"MORI_WORLD_SIZE", "2"}, {"MORI_ADDRESS", "localhost:1"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "MORI_TOKEN is not set"));
  SetOnly({{"MORI_RANK", " 1"},
           {"MORI_WORLD_SIZE", "02\r"},
           {"MORI_ADDRESS", "localhost:1"},
           {"MORI_TOKEN", "Secret"}});
  const JobSettings job = ReadJobSettings().value().value_or(JobSettings{});
  EXPECT_EQ(std::tuple(job.rank, job.size, job.local_rank, job.token),
            std::tuple(1, 2, 1, "Secret"));
}

std::tuple<int, int, int, std::string> Place() {
  const absl::StatusOr<std::optional<JobSettings>> job = ReadJobSettings();
  EXPECT_OK(job);
  const JobSettings found = job.value_or(std::nullopt).value_or(JobSettings{.size = 0});
  return {found.rank, found.size, found.local_rank, found.local_job};
}

TEST(SettingsTest, TheInnermostLauncherGivesTheJob) {
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
  const auto add = [](std::initializer_list<std::pair<const char*, const char*>> variables) {
    for (const auto& [name, value] : variables) setenv(name, value, 1);
  };
  // NOLINTEND(concurrency-mt-unsafe)
  SetOnly({{"SLURM_JOB_ID", "71"}, {"SLURM_NTASKS", "8"}, {"SLURM_PROCID", "0"}});
  EXPECT_EQ(Place(), std::tuple(0, 0, 0, "")) << "a batch script";
  add({{"SLURM_STEP_ID", "2"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_STEP_NUM_NODES", "1"}});
  EXPECT_EQ(Place(), std::tuple(0, 0, 0, "")) << "a shell";
  add({{"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_PROCID", "5"}, {"SLURM_LOCALID", "5"}});
  EXPECT_EQ(Place(), std::tuple(5, 8, 5, "slurm 71.2"));

  add({{"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_LOCALID", "1"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "MORI_ADDRESS is not set"));
  add({{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}, {"MPI_LOCALNRANKS", "3"}, {"MPI_LOCALRANKID", "2"}});
  EXPECT_EQ(Place(), std::tuple(2, 3, 2, absl::StrCat("hydra ", getppid())));

  add({{"OMPI_COMM_WORLD_RANK", "3"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "the launcher has not set OMPI_COMM_WORLD_SIZE"));
  add({{"OMPI_COMM_WORLD_SIZE", "4"},
       {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
       {"OMPI_COMM_WORLD_LOCAL_RANK", "3"},
       {"PMIX_NAMESPACE", "job@1"}});
  EXPECT_EQ(Place(), std::tuple(3, 4, 3, "open mpi job@1"));
  add({{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "several nodes need the last two"));
  add({{"MORI_ADDRESS", "localhost:1"}, {"MORI_TOKEN", "secret"}});
  EXPECT_EQ(Place(), std::tuple(3, 4, 1, ""));

  add({{"TORCHELASTIC_RUN_ID", "none"},
       {"TORCHELASTIC_RESTART_COUNT", "2"},
       {"RANK", "1"},
       {"WORLD_SIZE", "2"},
       {"LOCAL_WORLD_SIZE", "2"},
       {"MASTER_ADDR", "a"},
       {"MASTER_PORT", "9"},
       {"MORI_ADDRESS", ""}});
  EXPECT_EQ(Place(), std::tuple(1, 2, 1, "torch a:9 2"));

  add({{"MORI_ADDRESS", "localhost:1"}, {"MORI_RANK", "6"}, {"MORI_WORLD_SIZE", "7"}});
  EXPECT_EQ(Place(), std::tuple(6, 7, 6, ""));

  SetOnly({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "9"}});
  EXPECT_EQ(Place(), std::tuple(1, 2, 1, "torch localhost:9 "));
  add({{"LOCAL_WORLD_SIZE", "1"}, {"TORCHELASTIC_RESTART_COUNT", "3"}});
  EXPECT_EQ(Place(), std::tuple(1, 2, 1, "torch localhost:9 ")) << "two agents count apart";
}

TEST(SettingsTest, ALauncherInsideSrunWins) {
  const auto in_srun = [](std::initializer_list<std::pair<const char*, const char*>> variables) {
    SetOnly({{"SLURM_JOB_ID", "7"},
             {"SLURM_STEP_ID", "0"},
             {"SLURM_STEP_NUM_TASKS", "2"},
             {"SLURM_STEP_NUM_NODES", "1"},
             {"SLURM_PROCID", "1"},
             {"SLURM_LOCALID", "1"}});
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
    for (const auto& [name, value] : variables) setenv(name, value, 1);
    return Place();
  };
  EXPECT_EQ(in_srun({{"RANK", "11"},
                     {"WORLD_SIZE", "16"},
                     {"LOCAL_RANK", "3"},
                     {"MORI_ADDRESS", "a:1"},
                     {"MORI_TOKEN", "t"}}),
            std::tuple(11, 16, 3, ""));
  EXPECT_EQ(in_srun({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), std::tuple(1, 2, 1, "slurm 7.0 "));
  EXPECT_EQ(in_srun({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "9"}}),
            std::tuple(0, 2, 0, "slurm 7.0 9"))
      << "each task starts a job";
  EXPECT_EQ(in_srun({{"MV2_COMM_WORLD_RANK", "5"},
                     {"MV2_COMM_WORLD_SIZE", "8"},
                     {"MORI_ADDRESS", "a:1"},
                     {"MORI_TOKEN", "t"}}),
            std::tuple(5, 8, 5, ""));
  EXPECT_EQ(in_srun({{"WORLD_SIZE", "2"}, {"MASTER_PORT", "9"}}), std::tuple(1, 2, 1, "slurm 7.0"));
  EXPECT_EQ(in_srun({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MASTER_PORT", "9"}}),
            std::tuple(1, 2, 1, "slurm 7.0"))
      << "an image's defaults";
}

TEST(SettingsTest, OneOfSeveralNeverRunsAlone) {
  SetOnly({{"RANK", "3"}, {"WORLD_SIZE", "8"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "this is rank 3 of 8: MORI_ADDRESS is not set"));
  const JobPlace place = ReadJobPlace().value().value_or(JobPlace{});
  EXPECT_EQ(std::pair(place.rank, place.size), std::pair(3, 8));
  SetOnly({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}});
  EXPECT_TRUE(Refused(ReadJobSettings(), "this is rank 0 of 2"));
  for (const char* name : {"RANK", "WORLD_SIZE", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID"}) {
    SetOnly({{name, "2"}});
    EXPECT_TRUE(Refused(ReadJobSettings(), absl::StrCat(name, " is '2', but the launcher")));
    EXPECT_FALSE(ReadJobPlace().value().has_value()) << name;
  }
  SetOnly({{"RANK", "0"}, {"WORLD_SIZE", "1"}});
  EXPECT_FALSE(ReadJobSettings().value().has_value());
}

TEST(SettingsTest, TheTraceTakesASwitchOrAFile) {
  const std::pair<const char*, const char*> cases[] = {
      {"0", ""}, {" Off", ""}, {"false", ""}, {"1", "mori-trace.json"}, {"./0", "./0"}};
  for (const auto& [text, file] : cases) {
    SetOnly({{"MORI_TRACE", text}});
    EXPECT_EQ(ReadSettings().value().trace, file) << text;
  }
}

}  // namespace
}  // namespace mori::testing
