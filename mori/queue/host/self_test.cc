#include "mori/queue/host/self_test.h"

#include "mori/base/status.h"
#include "mori/device/kernel_source.h"

namespace mori::queue {

extern const KernelImages kImages;

absl::Status RunSelfTest(Device& device, const SelfTestKernel::Args& args) {
  MORI_ASSIGN_OR_RETURN(const Kernel kernel, device.Load(SourceOf<SelfTestKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(const auto launcher, device.NewLauncher(1));
  MORI_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
  uint64_t failed = 0;
  MORI_RETURN_IF_ERROR(launcher->Launch(kernel, {.workers = 1}, &args, stream.get()));
  absl::Status status = device.Copy(&failed, &args.words->failed, sizeof(failed), stream.get());
  status.Update(device.Synchronize(stream.get()));
  if (!status.ok() || failed == 0) return status;
  constexpr const char* kSteps[] = {"a write and a read", "an inline write", "the atomics",
                                    "a send"};
  return absl::DataLossError(absl::StrCat(kSteps[failed - 1], " gave wrong bytes"));
}

}  // namespace mori::queue
