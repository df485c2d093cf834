#include "tests/support/sent.h"

#include "mori/comm/state.h"
#include "mori/proxy/proxy.h"
#include "tests/support/matchers.h"

namespace mori::testing {

proxy::Sent SentBy(Rank& rank, absl::FunctionRef<void()> calls) {
  const auto so_far = [&] {
    EXPECT_OK(rank.Finish());
    const CommunicatorState& state = *rank.comm().state();
    return state.all_mapped() ? proxy::Sent{std::vector<proxy::SentCounts>(rank.size())}
                              : state.proxy().CountSent();
  };
  const proxy::Sent before = so_far();
  calls();
  return so_far().Since(before);
}

}  // namespace mori::testing
