#include "mori/base/log.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "mori/base/choice_log.h"
#include "mori/base/system.h"
#include "mori/base/tests/surroundings.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::ExitedWithCode;
using ::testing::MatchesRegex;

TEST(LogDeathTest, AForkedChildLogsToStandardErrorWithItsLaunchersRank) {
  const CapturedLog parents;
  Log(LogLevel::kWarning, "before the fork");
  const auto child = [] {
    const ScopedVariables set{{"MORI_LOG", "info"}, {"MORI_RANK", "5"}, {"MORI_WORLD_SIZE", "8"}};
    Log(LogLevel::kInfo, "one");
    Log(LogLevel::kWarning, {.rank = 0, .device = "hip:1"}, "two");
    _exit(0);
  };
  EXPECT_EXIT(
      child(), ExitedWithCode(0),
      "^mori: [^ ]+ info [^ ]+ rank 5: one\nmori: [^ ]+ warning [^ ]+ rank 0 hip:1: two\n$");
}

TEST(LogTest, ALineHasTheTimeHostProcessRankAndDevice) {
  CapturedLog log(LogLevel::kInfo);
  const absl::Time before = absl::Now();
  Log(LogLevel::kInfo, {.rank = 3, .device = "cuda:3"}, "hello");
  Log(LogLevel::kWarning, "alone");
  ASSERT_EQ(log.records.size(), 2);
  const LogRecord& record = log.records[0];
  EXPECT_GE(record.time, before);
  EXPECT_EQ(std::tuple(record.level, record.rank, record.device, record.message),
            std::tuple(LogLevel::kInfo, 3, "cuda:3", "hello"));
  EXPECT_THAT(record.line, MatchesRegex("mori: [0-9-]{10}T[0-9:]{8}\\.[0-9]{3}Z info .*"));
  const std::string process = absl::StrCat(HostName(), ":", getpid());
  EXPECT_THAT(record.line, EndsWith(" " + process + " rank 3 cuda:3: hello"));
  EXPECT_THAT(log.records[1].line, EndsWith("Z warning " + process + ": alone"));
}

TEST(LogTest, ALevelHasThoseBeforeIt) {
  for (const LogLevel level : {LogLevel::kOff, LogLevel::kWarning, LogLevel::kInfo}) {
    const CapturedLog log(level);
    Log(LogLevel::kWarning, "a");
    Log(LogLevel::kInfo, "b");
    EXPECT_EQ(log.records.size(), static_cast<size_t>(level));
    const ChoiceLog choices;
    EXPECT_EQ(choices.IsNew(63), level == LogLevel::kInfo);
    EXPECT_FALSE(choices.IsNew(63));
    EXPECT_EQ(choices.IsNew(0), level == LogLevel::kInfo);
  }
}

TEST(LogTest, TextStaysText) {
  using namespace std::string_literals;
  CapturedLog log;
  Log(LogLevel::kWarning, {.device = "a\rb"}, "100%s\n\x1b[2J\x7f\0."s);
  EXPECT_EQ(log.records.at(0).device, "a\\x0db");
  Log(LogLevel::kWarning, "gr\u00fc\u00df \u4e16 \U0001f600");
  // A C1 control, a line separator, an overlong newline, a surrogate, and a character cut short.
  Log(LogLevel::kWarning, "\xc2\x9b \xe2\x80\xa8 \xc0\x8a \xed\xa0\x80 \xff \xe4\xb8");
  Log(LogLevel::kWarning, std::string(1 << 20, 'x'));
  EXPECT_THAT(log.Take(),
              ElementsAre("100%s\\x0a\\x1b[2J\\x7f\\x00.", "gr\u00fc\u00df \u4e16 \U0001f600",
                          R"(\xc2\x9b \xe2\x80\xa8 \xc0\x8a \xed\xa0\x80 \xff \xe4\xb8)",
                          std::string(8192, 'x') + "..."));
}

TEST(LogTest, AWarningIsGivenOnceAndOnlySoManyAreRemembered) {
  {
    const CapturedLog off(LogLevel::kOff);
    WarnOnce("slow");
  }
  CapturedLog log;
  for (const int rank : {0, 1}) WarnOnce({.rank = rank}, "slow");
  WarnOnce("slower");
  WarnOnce("slow");
  EXPECT_THAT(log.Take(), ElementsAre("slow", "slower"));
  for (int i = 0; i < 4095; ++i) WarnOnce(absl::StrCat("peer ", i));
  EXPECT_EQ(log.Take().size(), 4095);
  WarnOnce("slower");
  WarnOnce("slow");
  EXPECT_THAT(log.Take(), ElementsAre("slow"));
}

TEST(LogTest, ACallbackThatCallsBackDoesNotHang) {
  absl::Status nested;
  ASSERT_OK(SetLogCallback([&](const LogRecord&) {
    Log(LogLevel::kWarning, "inner");
    nested = SetLogCallback(nullptr);
  }));
  ::testing::internal::CaptureStderr();
  Log(LogLevel::kWarning, "outer");
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), EndsWith(": inner\n"));
  EXPECT_TRUE(Fails(nested, absl::StatusCode::kFailedPrecondition, "callback"));
  ASSERT_OK(SetLogCallback(nullptr));
}

TEST(LogTest, ACallbackRunsAloneAndNotAfterItIsReplaced) {
  std::atomic<int> current = 0;
  std::atomic<int> running = 0;
  std::atomic<int> calls = 0;
  const auto install = [&](int number) {
    ASSERT_OK(SetLogCallback([&, number](const LogRecord&) {
      EXPECT_EQ(++running, 1);
      std::this_thread::yield();
      EXPECT_GE(number, current);
      --running;
      ++calls;
    }));
    current = number;
  };
  install(0);
  {
    const auto write = [] {
      for (int i = 0; i < 300; ++i) Log(LogLevel::kWarning, "busy");
    };
    const std::jthread writers[] = {std::jthread(write), std::jthread(write)};
    for (int number = 1; calls < 600; ++number) {
      install(number);
      std::this_thread::yield();
    }
  }
  ASSERT_OK(SetLogCallback(nullptr));
}

}  // namespace
}  // namespace mori::testing
