// The queues' suite through all three providers, on every device. Software NICs run the two direct
// formats, and the proxy also runs over rails that reorder, as libfabric's do.
#include "mori/queue/tests/fixture.h"
#include "tests/support/soft_network.h"

namespace mori::testing {
namespace {

std::unique_ptr<EndpointFactory> NewRailsFactory() {
  const SoftNetwork network({.shuffles = true});
  return NewProxyFactory({network.Open(0)}, {network.Open(1)});
}

std::vector<Setting> AllSettings() {
#ifdef MORI_SANITIZER
  // The sanitizers cannot follow the simulator from one fiber's stack to another.
  const std::vector<std::string> devices = {"cpu"};
#else
  const std::vector<std::string> devices = {"cpu", "lanes32", "lanes64", "cuda", "hip"};
#endif
  std::vector<Setting> settings;
  for (const std::string& device : devices) {
    settings.push_back(
        {device, "proxy",
         [] { return NewFactoryOf(QueueContext::WithoutNic(), QueueContext::WithoutNic()); }});
    if (device == "cpu" || device == "lanes32")
      settings.push_back({device, "rails", NewRailsFactory});
    settings.push_back({device, "mlx5", [] { return NewSoftFactory(ProviderType::kMlx5); }});
    settings.push_back({device, "bnxt", [] { return NewSoftFactory(ProviderType::kBnxt); }});
  }
  return settings;
}

INSTANTIATE_TEST_SUITE_P(, QueueTest, ::testing::ValuesIn(AllSettings()), SettingName);

}  // namespace
}  // namespace mori::testing
