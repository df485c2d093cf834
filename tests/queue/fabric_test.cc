// The queues' suite through the proxy over libfabric's real `tcp` provider, on loopback.
#include <dlfcn.h>

#include "mori/base/tests/surroundings.h"
#include "mori/queue/tests/fixture.h"

namespace mori::testing {
namespace {

const ScopedVariables kVariables({{"MORI_TRANSPORT", "libfabric"},
                                  {"MORI_SOCKET_IFNAME", "lo"},
                                  {"FI_PROVIDER", "tcp"}});

QueueContext OpenLoopback() {
  // Once it is loaded, mori finds it by its name.
  EXPECT_NE(dlopen(MORI_LIBFABRIC_PATH, RTLD_NOW), nullptr);
  QueueContext context = QueueContext::CreateNear(**Device::Open("cpu")).value();
  EXPECT_EQ(context.link(), "libfabric");
  return context;
}

std::unique_ptr<EndpointFactory> NewFabricFactory() {
  return NewFactoryOf(OpenLoopback(), OpenLoopback());
}

INSTANTIATE_TEST_SUITE_P(, QueueTest,
                         ::testing::Values(Setting{"cpu", "libfabric", NewFabricFactory}),
                         SettingName);

}  // namespace
}  // namespace mori::testing
