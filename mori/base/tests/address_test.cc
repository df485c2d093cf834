#include "mori/base/address.h"

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

TEST(AddressTest, ReadsWhatPeopleType) {
  const std::pair<const char*, const char*> cases[] = {{"localhost:0", "localhost:0"},
                                                       {" node-1:29400\r\n", "node-1:29400"},
                                                       {"node-1", "node-1:0"},
                                                       {"::1", "[::1]:0"},
                                                       {"[::1]:9000", "[::1]:9000"},
                                                       {"[::1]", "[::1]:0"},
                                                       {"TCP://127.0.0.1:65535", "127.0.0.1:65535"},
                                                       {"node : 80", "node:80"}};
  for (const auto& [typed, meant] : cases) {
    ASSERT_OK_AND_ASSIGN(const Address address, Address::Parse(typed));
    EXPECT_EQ(address.ToString(), meant);
  }
}

TEST(AddressTest, SaysWhatIsWrong) {
  EXPECT_TRUE(Refused(Address::Parse(""), "host is missing"));
  EXPECT_TRUE(Refused(Address::Parse(":80"), "host is missing"));
  for (const char* text : {"a:65536", "a:-1", "a:", "a:http"})
    EXPECT_TRUE(Refused(Address::Parse(text), "0 to 65535"));
  EXPECT_TRUE(Refused(Address::Parse("[::1:80"), "] is missing"));
  for (const char* text : {"::1]:80", "[[a]:80", "http://a:80"})
    EXPECT_TRUE(Refused(Address::Parse(text), "a bracket or a slash"));
  EXPECT_TRUE(Refused(Address::Parse("[::1]80"), "only :PORT"));
  EXPECT_TRUE(Refused(Address::Parse("a\033b:1"), "'a\\x1b\\x62:1' is not an address"));
}

}  // namespace
}  // namespace mori::testing
