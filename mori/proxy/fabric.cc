#include "mori/proxy/fabric.h"

#include "mori/base/log.h"
#include "mori/base/status.h"
#include "mori/verbs/context.h"

namespace mori::proxy {

absl::StatusOr<Fabric> Fabric::Open(Device& device, absl::Duration timeout) {
  MORI_ASSIGN_OR_RETURN(RdmaContext rdma, RdmaContext::Create());
  MORI_ASSIGN_OR_RETURN(const auto ports, rdma.GetActivePortsNear(device.info()));
  MORI_ASSIGN_OR_RETURN(RdmaDeviceContext nic, ports.front().device.CreateRdmaDeviceContext());
  return Fabric(device, std::move(nic),
                {.port = ports.front().port.number, .pieces = 1, .timeout = timeout});
}

Fabric::Pin Fabric::Register(std::span<char> memory) const {
  if (memory.empty()) return nullptr;
  absl::StatusOr<RdmaMemoryRegion> region =
      nic_.RegisterRdmaMemoryRegion(memory.data(), std::ssize(memory), {.device = device_});
  if (region.ok()) return std::make_shared<Area>(memory, *std::move(region));
  Log(LogLevel::kWarning,
      absl::StrCat("the proxy must copy an allocation's bytes: ", region.status().message()));
  return nullptr;
}

void Fabric::Add(uint64_t key, const Pin& area) {
  by_key_[key] = by_start_[area->memory.data()] = area;
  ++changes_;
}

void Fabric::Remove(uint64_t key) {
  const auto entry = by_key_.extract(key);
  if (entry.empty()) return;
  by_start_.erase(entry.mapped()->memory.data());
  ++changes_;
}

const Fabric::Pin* Fabric::Holding(std::span<const char> memory) const {
  const auto after = by_start_.upper_bound(memory.data());
  if (after == by_start_.begin()) return nullptr;
  const auto& [start, area] = *std::prev(after);
  const size_t offset =
      reinterpret_cast<uintptr_t>(memory.data()) - reinterpret_cast<uintptr_t>(start);
  return Fits(offset, memory.size(), area->memory.size()) ? &area : nullptr;
}

}  // namespace mori::proxy
