#include "mori/base/wire.h"

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

TEST(WireTest, OnlyTheWholeMessageIsAccepted) {
  const std::string text("a\0b", 3);
  const std::string whole =
      WireWriter().Int(-7).String(text).Error({absl::StatusCode::kAborted, 3, "rank 3"}).Take();
  const std::string longer = whole + 'x';
  for (size_t size = 0; size <= longer.size(); ++size) {
    WireReader reader(absl::string_view(longer).substr(0, size));
    const int64_t number = reader.Int();
    const std::string string = reader.String();
    const RankError error = reader.Error();
    ASSERT_EQ(reader.Finish("it").ok(), size == whole.size());
    if (size != whole.size()) continue;
    EXPECT_EQ(number, -7);
    EXPECT_EQ(string, text);
    EXPECT_TRUE(Blames(error.ToStatus(), absl::StatusCode::kAborted, 3));
  }
}

TEST(WireTest, ANumberOutOfRangeIsNeverReturned) {
  const std::string bytes = WireWriter().Int(int64_t{1} << 32).Take();
  WireReader reader(bytes);
  EXPECT_EQ(reader.Int(2, 5), 2);
  EXPECT_TRUE(Refused(reader.Finish("it"), "malformed"));
}

}  // namespace
}  // namespace mori::testing
