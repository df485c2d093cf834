// Agents over libfabric's real `tcp` provider, on loopback.
#include <dlfcn.h>

#include "tests/transfers/agents.h"

namespace mori::testing {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started.
std::vector<AgentCase> AgentCases() {
  setenv("FI_PROVIDER", "tcp", 1);
  setenv("MORI_SOCKET_IFNAME", "lo", 1);
  dlopen(MORI_LIBFABRIC_PATH, RTLD_NOW);  // once it is loaded, mori finds it by its name
  const AgentOptions options{.link = LinkChoice::kLibfabric};
  return {{"libfabric", LinkKind::kLibfabric, options, options}};
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace mori::testing
