// Connections over Soft-RoCE, in the guest.
#include <filesystem>

#include "mori/net/tests/conformance.h"

namespace mori::testing {
namespace {

TransportCase Verbs(const std::string& name, const std::string& own, const std::string& peers,
                    bool relaxed_ordering) {
  return {name, [=] {
            Settings settings{.transport = Transport::kVerbs};
            settings.rdma.relaxed_ordering = relaxed_ordering;
            settings.rdma_devices = own;
            net::Nics first = net::OpenNics(settings).value();
            settings.rdma_devices = peers;
            return std::pair(std::move(first), net::OpenNics(settings).value());
          }};
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::ValuesIn(WithAndWithoutGpu({Verbs(
                             "two_rails", "rxe0,rxe2", "rxe1,rxe3", /*relaxed_ordering=*/true)})),
                         CaseName);

TEST(VerbsTest, ARailTakesNoDescriptor) {
  const auto count = [] {
    const std::filesystem::directory_iterator entries("/proc/self/fd");
    return std::distance(begin(entries), end(entries));
  };
  ASSERT_OK_AND_ASSIGN(const net::Nics nics, net::OpenNics({.transport = Transport::kVerbs}));
  const int64_t before = count();
  std::vector<std::unique_ptr<net::Rail>> rails;
  for (int i = 0; i < 10; ++i) {
    ASSERT_OK_AND_ASSIGN(rails.emplace_back(), nics[0]->NewRail({.passive = i % 2 == 0}));
  }
  EXPECT_EQ(count(), before);
}

}  // namespace
}  // namespace mori::testing
