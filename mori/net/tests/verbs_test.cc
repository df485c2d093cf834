// Connections over Soft-RoCE, in the guest.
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

}  // namespace
}  // namespace mori::testing
