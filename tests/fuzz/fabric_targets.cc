// What peers tell each other about libfabric's endpoints and registrations.
#include "mori/net/fabric/format.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

constexpr int64_t kRegionBytes = 4096;

net::fabric::Handle OwnHandle() { return {"efa", "12345678"}; }

bool ReadFabricHandle(const std::string& input) {
  const auto handle = net::fabric::Handle::Parse(input, OwnHandle());
  if (!Accepted(handle)) return false;
  Require(handle->name.size() == OwnHandle().name.size(), "libfabric reads no further than a name");
  Require(handle->Serialize() == input, "it is read as it is written");
  return true;
}

bool ReadFabricKey(const std::string& input) {
  const auto key = net::fabric::Key::Parse(input, kRegionBytes);
  if (!Accepted(key)) return false;
  Require(key->start + kRegionBytes > key->start, "a region's addresses do not wrap");
  Require(key->Serialize() == input, "it is read as it is written");
  return true;
}

std::vector<std::string> FabricKeys() {
  net::fabric::Key key;
  key.key = UINT64_MAX - 5;
  key.start = 1 << 20;
  key.bytes = kRegionBytes;
  return {key.Serialize()};
}

const bool kAdded = AddFuzzTargets(
    {{"fabric_handle", {ReadFabricHandle, [] { return std::vector{OwnHandle().Serialize()}; }}},
     {"fabric_key", {ReadFabricKey, FabricKeys}}});

}  // namespace
}  // namespace mori::testing
