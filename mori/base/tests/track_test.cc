#include "mori/base/track.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>
#include <sstream>

#include "mori/base/json.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string Contents(const std::string& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

TEST(JsonString, KeepsAnyBytesAsText) {
  EXPECT_EQ(JsonString("a\"}\\\n\x7f"), R"("a\"}\\\u000a\u007f")");
  EXPECT_EQ(JsonString("é森😀"), "\"é森😀\"");
  // Cut short, too long, a surrogate, and past the last character.
  EXPECT_EQ(JsonString("\xe6\xa3"), R"("\\xe6\\xa3")");
  EXPECT_EQ(JsonString("\xc0\xa2"), R"("\\xc0\\xa2")");
  EXPECT_EQ(JsonString("\xed\xa0\x80"), R"("\\xed\\xa0\\x80")");
  EXPECT_EQ(JsonString("\xf4\x90\x80\x80"), R"("\\xf4\\x90\\x80\\x80")");
}

TEST(Track, AddsToATraceAndRefusesAnyOtherFile) {
  const std::string path = ::testing::TempDir() + "added.json";
  for (const char* name : {"first", "second"}) ASSERT_OK(Track::Open(path, name, 0));
  const std::string both = Contents(path);
  EXPECT_THAT(both, ::testing::AllOf(HasSubstr("first"), HasSubstr("second")));
  // Cuts the last event short, as a writer that is killed would.
  std::ofstream(path) << both.substr(0, both.size() - 9);
  ASSERT_OK(Track::Open(path, "third", 0));
  const size_t whole = both.rfind(",\n") + 2;
  EXPECT_THAT(Contents(path),
              ::testing::StartsWith(both.substr(0, whole) + R"({"ph":"M","name":"process_name")"));
  std::ofstream(path) << "[1,\n2\n]\n";
  EXPECT_TRUE(Refused(Track::Open(path, "fourth", 0), "added.json': it holds something other"));
  EXPECT_EQ(Contents(path), "[1,\n2\n]\n");
  EXPECT_TRUE(Refused(Track::Open("/dev/null", "", 0), "not an ordinary file"));
  EXPECT_TRUE(
      Fails(Track::Open(path + ".d/trace", "", 0), absl::StatusCode::kNotFound, "MORI_TRACE is"));
}

TEST(Track, PutsAnOperationThatOverlapsOnAnotherLine) {
  const std::string path = ::testing::TempDir() + "lines.json";
  ASSERT_OK_AND_ASSIGN(const auto track, Track::Open(path, "rank", 0));
  for (const int begin : {0, 10, 15, 30}) track->Add("line", {"call", begin, begin + 10}, "");
  track->Flush();
  EXPECT_THAT(Contents(path), ::testing::AllOf(HasSubstr("line (2)"), Not(HasSubstr("line (3)"))));
}

TEST(Track, KeepsItsEventsWhileAnotherProcessHoldsTheFile) {
  const std::string path = ::testing::TempDir() + "held.json";
  ASSERT_OK_AND_ASSIGN(const auto track, Track::Open(path, "rank", 0));
  Fd other(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  ASSERT_EQ(flock(other.get(), LOCK_EX), 0);
  ASSERT_OK(TraceFile::Open(path));
  track->AddInstant("failure", "the reason");
  track->Flush();
  EXPECT_THAT(Contents(path), Not(HasSubstr("the reason")));
  other = Fd();
  track->Flush();
  EXPECT_THAT(Contents(path), HasSubstr("the reason"));
}

}  // namespace
}  // namespace mori::testing
