// A rank of a job whose link is cut. Each rank counts up a word of the next rank, until that fails.
// Usage: cut_link COMMAND, which rank 0 runs once the ranks are under way.
#include <cstdlib>
#include <iostream>
#include <thread>

#include "mori/shmem/shmem.h"

namespace mori {
namespace {

constexpr uint64_t kRoundsBeforeCut = 20;

absl::Status Run(const char* command) {
  MORI_ASSIGN_OR_RETURN(Communicator comm, Communicator::FromEnvironment());
  MORI_ASSIGN_OR_RETURN(Shmem shmem, Shmem::Create(comm));
  MORI_ASSIGN_OR_RETURN(const SymmetricMemory word, comm.Allocate(8));
  MORI_RETURN_IF_ERROR(comm.HostBarrier());
  MORI_RETURN_IF_ERROR(shmem.Barrier());
  MORI_RETURN_IF_ERROR(comm.SetTimeout(absl::Seconds(3)));
  std::jthread cutter;
  uint64_t rounds = 0;
  for (absl::Status status; status.ok(); status = shmem.Barrier()) {
    const absl::StatusOr<uint64_t> before =
        shmem.Atomic(AtomicOp::kAdd, word.At<uint64_t>(), 1, (comm.rank() + 1) % comm.size());
    if (!before.ok()) break;
    if (*before != rounds) return absl::DataLossError("an atomic was lost or repeated");
    if (++rounds == kRoundsBeforeCut && comm.rank() == 0) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe, bugprone-command-processor): the test's own, run once
      cutter = std::jthread([command] { std::cout << "cut: " << std::system(command) << '\n'; });
    }
  }
  const absl::Status failure = comm.Check();
  if (rounds < kRoundsBeforeCut || !BlamedRank(failure))
    return Annotate(failure, "not for the cut");
  // The rank before this one is at most one round away.
  if (*word.At<uint64_t>().local() > rounds + 1)
    return absl::DataLossError("an atomic was repeated");
  std::cout << absl::StrCat("rank ", comm.rank(), " blames rank ", BlamedRank(failure).value_or(-1),
                            ": ", failure.message(), "\n");
  return absl::OkStatus();
}

}  // namespace
}  // namespace mori

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const absl::Status status = mori::Run(argv[1]);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
