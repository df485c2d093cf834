// gpu_interchange between processes, which exchange their endpoints over MPI. Ranks pair up: 0 with
// 1, 2 with 3, and so on.
//
//   mpirun -n 2 mpi_interchange [--device cpu|cuda|hip] [--listen 0.0.0.0]
#include <mpi.h>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_format.h"
#include "examples/interchange.h"
#include "mori/base/settings.h"
#include "mori/bootstrap/mpi_bootstrap.h"

ABSL_FLAG(std::string, device, "cpu", "cpu, cuda or hip");
ABSL_FLAG(std::string, listen, "127.0.0.1", "Between machines without RDMA, give 0.0.0.0");

namespace example {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(120);

absl::Status Run() {
  MORI_ASSIGN_OR_RETURN(const auto mpi, mori::MpiBootstrap(MPI_COMM_WORLD));
  if (mpi->size() % 2 != 0)
    return mori::InvalidArgument("it takes an even number of ranks, not ", mpi->size());
  MORI_ASSIGN_OR_RETURN(const std::optional<mori::JobSettings> job, mori::ReadJobSettings());
  MORI_ASSIGN_OR_RETURN(
      mori::Device * device,
      mori::Device::OpenForRank(absl::GetFlag(FLAGS_device), job ? job->local_rank : 0));
  MORI_ASSIGN_OR_RETURN(
      Party party,
      Party::Create(mpi->rank() % 2, {.on_gpu = device, .listen = absl::GetFlag(FLAGS_listen)}));

  MORI_ASSIGN_OR_RETURN(const auto infos, mpi->AllGather(party.ConnectionInfo(), kPatience));
  MORI_RETURN_IF_ERROR(party.Connect(infos[mpi->rank() ^ 1]));
  MORI_RETURN_IF_ERROR(mpi->Barrier(kPatience));  // both sides connect before either posts
  MORI_RETURN_IF_ERROR(Interchange(*device, {&party, 1}));
  MORI_RETURN_IF_ERROR(mpi->Barrier(kPatience));  // and neither leaves while the other polls
  if (mpi->rank() == 0) {
    absl::PrintF("OK: %d ranks each got a write and a message, through %s\n", mpi->size(),
                 party.link);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "Kernels drive endpoints between MPI ranks. [--device cpu|cuda|hip] [--listen HOST]");
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  // mori has threads of its own, which make no MPI call.
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  const absl::Status status =
      others.size() > 1 ? mori::InvalidArgument("unexpected argument ", mori::Quoted(others[1]))
                        : example::Run();
  if (!status.ok()) {
    absl::FPrintF(stderr, "mpi_interchange: %s\n", status.message());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
