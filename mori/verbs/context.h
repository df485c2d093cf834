// This machine's RDMA devices, and which to use. docs/verbs.md is the guide.
#pragma once

#include <string>
#include <vector>

#include "mori/verbs/device_context.h"

namespace mori {

struct DeviceInfo;
namespace verbs {
struct Library;
}

enum class RdmaBackendType : uint8_t { kIbVerbs = 1 };

// One RDMA device. Thread-safe. Copies share it.
class RdmaDevice {
 public:
  explicit RdmaDevice(std::shared_ptr<const verbs::Domain> domain) : domain_(std::move(domain)) {}

  const RdmaDeviceInfo& info() const;
  // Returns the port's present state.
  absl::StatusOr<RdmaPortInfo> QueryPort(int number) const;

  // Opens the device. Each context has its own protection domain and events.
  absl::StatusOr<RdmaDeviceContext> CreateRdmaDeviceContext() const;

 private:
  friend class RdmaContext;

  std::shared_ptr<const verbs::Domain> domain_;
};

struct RdmaActivePort {
  RdmaDevice device;
  RdmaPortInfo port;
  // From GetActivePortsNear(): zero for the ports that are best for the GPU, and equally good. It
  // is one more for each group of ports that is worse.
  int distance = 0;
};

// The devices that were there when the context was made. Thread-safe.
class RdmaContext {
 public:
  // Where there is no device, it fails with kFailedPrecondition, and says why.
  static absl::StatusOr<RdmaContext> Create(RdmaBackendType type = RdmaBackendType::kIbVerbs);

  // All devices that this process can open, sorted by name.
  const std::vector<RdmaDevice>& GetRdmaDeviceList() const { return devices_; }
  absl::StatusOr<RdmaDevice> FindRdmaDevice(absl::string_view name) const;

  // Puts `list` in the place of MORI_RDMA_DEVICES.
  void Allow(std::string list) { allowed_ = std::move(list); }

  // The ports that are up and that MORI_RDMA_DEVICES, or else NCCL_IB_HCA, allows. Fails if there
  // is none.
  absl::StatusOr<std::vector<RdmaActivePort>> GetActivePorts() const;
  // The ports of GetActivePorts(), with the best one for `gpu` first. For the CPU, the fastest are
  // best.
  absl::StatusOr<std::vector<RdmaActivePort>> GetActivePortsNear(const DeviceInfo& gpu) const;

  // Create() on another table of functions and another /sys, for mori's tests.
  static absl::StatusOr<RdmaContext> CreateOn(const verbs::Library& library, std::string sysfs);

 private:
  RdmaContext() = default;

  std::vector<RdmaDevice> devices_;
  std::string allowed_;
  std::string allowed_by_nccl_;
  std::string sysfs_;
};

}  // namespace mori
