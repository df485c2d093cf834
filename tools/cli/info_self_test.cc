#include "tools/cli/info_self_test.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "mori/base/settings.h"
#include "mori/device/device.h"
#include "mori/queue/context.h"

namespace mori::cli {
namespace {

std::vector<std::string> DeviceNames() {
  std::vector<std::string> names = {"cpu"};
  for (const DeviceKind kind : {DeviceKind::kCuda, DeviceKind::kHip}) {
    for (int ordinal = 0; ordinal < Device::Count(kind).value_or(0); ++ordinal)
      names.push_back(absl::StrCat(DeviceKindName(kind), ":", ordinal));
  }
  return names;
}

// Returns false for a failure.
bool Report(std::ostream& out, absl::string_view heading, const absl::Status& result,
            bool required = true) {
  const bool excused = !required && absl::IsUnimplemented(result);
  const char* const verdict = result.ok() ? "passed" : excused ? "unavailable: " : "FAILED: ";
  out << "self-test " << heading << verdict << result.message() << '\n' << std::flush;
  return result.ok() || excused;
}

bool TestDevice(std::ostream& out, const std::string& name, bool needs_direct) {
  const absl::StatusOr<Device*> device = Device::Open(name);
  const absl::StatusOr<QueueContext> context =
      device.ok() ? QueueContext::CreateNear(**device) : device.status();
  if (!context.ok()) return Report(out, name + ": ", context.status());
  const std::string on_nic = context->nic() ? " on " + context->nic()->info().name : "";
  const bool proxy_passes = Report(out, absl::StrCat(name, ", proxy on ", context->link(), ": "),
                                   context->SelfTest({.on_gpu = *device, .direct = false}));
  return Report(out, absl::StrCat(name, ", direct", on_nic, ": "),
                context->SelfTest({.on_gpu = *device, .direct = true}), needs_direct) &&
         proxy_passes;
}

}  // namespace

bool TestQueues(std::ostream& out) {
  const absl::StatusOr<Settings> settings = ReadSettings();
  if (!settings.ok()) return Report(out, "", settings.status());
  bool passed = true;
  for (const std::string& name : DeviceNames())
    passed &= TestDevice(out, name, settings->direct_queues);
  return passed;
}

}  // namespace mori::cli
