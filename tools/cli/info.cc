#include "tools/cli/info.h"

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/device/device.h"
#include "mori/ops/moe/host/images.h"
#include "tools/cli/rdma_info.h"

namespace mori::cli {
namespace {

std::string Line(absl::string_view name, absl::string_view text) {
  return absl::StrFormat("%-9s %s\n", name, text);
}

std::string DescribeDevice(const std::string& name) {
  const absl::StatusOr<Device*> device = Device::Open(name);
  if (!device.ok()) return Line(name, absl::StrCat("unavailable: ", device.status().message()));
  const DeviceInfo& info = (*device)->info();
  std::string text = absl::StrFormat("%s, %.1f GiB", info.model,
                                     static_cast<double>(info.memory_bytes) / (1 << 30));
  if (info.kind != DeviceKind::kCpu) {
    absl::StrAppend(&text, ", ", info.resident_blocks, " multiprocessors, at ", info.bus_id);
  }
  const absl::Status shares = (*device)->NewSegment(info.segment_alignment).status();
  if (!shares.ok()) absl::StrAppend(&text, "; cannot share memory: ", shares.message());
  return Line((*device)->name(), text);
}

std::string DescribeVendor(DeviceKind kind, const KernelImage& image) {
  const absl::string_view name = DeviceKindName(kind);
  const absl::StatusOr<int> count = Device::Count(kind);
  std::string text;
  if (!count.ok())
    text = Line(name, absl::StripPrefix(count.status().message(), absl::StrCat(name, " is ")));
  for (int i = 0; i < count.value_or(0); ++i) text += DescribeDevice(absl::StrCat(name, ":", i));
  if (image.empty()) {
    text += Line("", absl::StrCat("this build has no ", name,
                                  " kernels; install with MORI_BUILD_GPUS=", name,
                                  ", or build with --config=", name));
  }
  return text;
}

}  // namespace

std::string DescribeMachine() {
  std::string text = DescribeDevice("cpu") + DescribeVendor(DeviceKind::kCuda, moe::kImages.cuda) +
                     DescribeVendor(DeviceKind::kHip, moe::kImages.hip);
  for (const auto& [heading, line] : DescribeRdma()) text += Line(heading, line);
  for (const auto& [heading, line] : DescribeLibfabric()) text += Line(heading, line);
  text += Line("links", "mapped memory within a node, and verbs, libfabric or TCP between nodes");
  const absl::StatusOr<Settings> settings = ReadSettings();
  text += settings.ok() ? Line("timeout", absl::FormatDuration(settings->timeout))
                        : Line("problem", settings.status().message());
  const absl::StatusOr<std::optional<JobSettings>> launched = ReadJobSettings();
  if (!launched.ok()) return text + Line("problem", launched.status().message());
  if (const std::optional<JobSettings>& job = *launched) {
    text += Line("job", absl::StrCat("rank ", job->rank, " of ", job->size));
  }
  return text;
}

}  // namespace mori::cli
