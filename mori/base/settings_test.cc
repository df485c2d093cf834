#include "mori/base/settings.h"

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

}  // namespace
}  // namespace mori::testing
