// Two endpoints in one process. A kernel posts a write on each, rings the doorbell and polls, and
// then posts a send and a receive.
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_format.h"
#include "examples/interchange.h"
#include "mori/base/status.h"

ABSL_FLAG(std::string, device, "cpu", "cpu, cuda or hip");

namespace example {
namespace {

absl::Status Run() {
  MORI_ASSIGN_OR_RETURN(mori::Device * device, mori::Device::Open(absl::GetFlag(FLAGS_device)));
  MORI_ASSIGN_OR_RETURN(Party one, Party::Create(0, {.on_gpu = device}));
  MORI_ASSIGN_OR_RETURN(Party other, Party::Create(1, {.on_gpu = device}));
  MORI_RETURN_IF_ERROR(one.Connect(other.ConnectionInfo()));
  MORI_RETURN_IF_ERROR(other.Connect(one.ConnectionInfo()));
  const Party both[] = {one, other};
  MORI_RETURN_IF_ERROR(Interchange(*device, both));
  absl::PrintF("OK: 2 endpoints each got a write and a message, through %s\n", one.link);
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("A kernel drives two endpoints. [--device cpu|cuda|hip]");
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  const absl::Status status =
      others.size() > 1 ? mori::InvalidArgument("unexpected argument ", mori::Quoted(others[1]))
                        : example::Run();
  if (!status.ok()) absl::FPrintF(stderr, "gpu_interchange: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
