// Finds a device by its name.
#include "absl/strings/numbers.h"
#include "mori/base/keyword.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"
#include "mori/device/cpu_device.h"
#include "mori/device/device.h"
#include "mori/device/gpu_device.h"

namespace mori {
namespace {

constexpr Keyword<DeviceKind> kKinds[] = {
    {"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}, {"hip", DeviceKind::kHip}};

absl::StatusOr<Device*> OpenNamed(absl::string_view name, std::optional<int> local_rank) {
  const size_t colon = name.find(':');
  MORI_ASSIGN_OR_RETURN(const DeviceKind kind,
                        ParseKeyword<DeviceKind>("the device", name.substr(0, colon), kKinds));
  std::optional<int> ordinal;
  if (colon != absl::string_view::npos &&
      (!absl::SimpleAtoi(name.substr(colon + 1), &ordinal.emplace()) || *ordinal < 0)) {
    return InvalidArgument("the device is ", Quoted(name), ", but a number must follow the colon");
  }
  MORI_ASSIGN_OR_RETURN(const int count, Device::Count(kind));
  if (ordinal >= count) {
    return InvalidArgument("the device is ", Quoted(name), ", but the last one is number ",
                           count - 1);
  }
  if (kind == DeviceKind::kCpu) return &CpuDevice::Instance();
  if (!ordinal && local_rank) ordinal = *local_rank % count;
  return OpenGpu(kind, ordinal);
}

}  // namespace

absl::string_view DeviceKindName(DeviceKind kind) { return kKinds[static_cast<int>(kind)].name; }

absl::StatusOr<Device*> Device::Open(absl::string_view name) { return OpenNamed(name, {}); }

absl::StatusOr<Device*> Device::OpenForRank(absl::string_view name, int local_rank) {
  MORI_RETURN_IF_ERROR(CheckRange("local_rank", local_rank, 0, kMaxRanks - 1));
  return OpenNamed(name, local_rank);
}

absl::StatusOr<int> Device::Count(DeviceKind kind) {
  return kind == DeviceKind::kCpu ? 1 : CountGpus(kind);
}

std::string Device::name() const {
  if (info_.kind == DeviceKind::kCpu) return "cpu";
  return absl::StrCat(DeviceKindName(info_.kind), ":", info_.ordinal);
}

}  // namespace mori
