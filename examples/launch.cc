#include "examples/launch.h"

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_format.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/bootstrap/local_job.h"

ABSL_FLAG(std::string, device, "cpu", "cpu, cuda or hip");
ABSL_FLAG(int, ranks, 2, "How many processes to start");

namespace example {
namespace {

absl::StatusOr<int> Run(const std::vector<std::string>& arguments,
                        const std::function<absl::Status(mori::Communicator&)>& work) {
  MORI_ASSIGN_OR_RETURN(const std::optional<mori::JobSettings> job, mori::ReadJobSettings());
  MORI_ASSIGN_OR_RETURN(
      mori::Device * device,
      mori::Device::OpenForRank(absl::GetFlag(FLAGS_device), job ? job->local_rank : 0));
  if (!job) return mori::RunLocalJob(mori::ThisProgram(arguments), absl::GetFlag(FLAGS_ranks));
  MORI_ASSIGN_OR_RETURN(mori::Communicator comm,
                        mori::Communicator::FromEnvironment({.device = device}));
  MORI_RETURN_IF_ERROR(work(comm));
  return 0;
}

}  // namespace

int RunOnRanks(int argc, char** argv, const char* usage,
               const std::function<absl::Status(mori::Communicator&)>& work) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  absl::SetProgramUsageMessage(absl::StrCat(usage, " [--device cpu|cuda|hip] [--ranks N]"));
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  const absl::StatusOr<int> code =
      others.size() > 1 ? mori::InvalidArgument("unexpected argument ", mori::Quoted(others[1]))
                        : Run(arguments, work);
  if (!code.ok())
    absl::FPrintF(stderr, "%s: %s\n", program_invocation_short_name, code.status().message());
  return code.value_or(1);
}

}  // namespace example
