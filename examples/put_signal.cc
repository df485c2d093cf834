// Each rank's kernel puts a message into the next rank's memory, with a signal that it has come.
#include "absl/strings/str_format.h"
#include "examples/launch.h"
#include "examples/put_signal_kernel.h"
#include "mori/device/kernel_source.h"
#include "mori/shmem/shmem.h"

namespace example {

extern const mori::KernelImages kImages;

namespace {

absl::Status Run(mori::Communicator& comm) {
  mori::Device& device = comm.device();
  MORI_ASSIGN_OR_RETURN(mori::Shmem shmem, mori::Shmem::Create(comm));
  // Peers write to symmetric memory, which starts as zeros. What is sent can be anywhere.
  MORI_ASSIGN_OR_RETURN(const mori::SymmetricMemory inbox, comm.Allocate(kWords * sizeof(int32_t)));
  MORI_ASSIGN_OR_RETURN(const mori::SymmetricMemory signal, comm.Allocate(sizeof(uint64_t)));
  MORI_ASSIGN_OR_RETURN(const mori::Memory own, device.Allocate((kWords + 1) * sizeof(int32_t)));
  auto* const words = reinterpret_cast<int32_t*>(own.get());
  const GreetKernel::Args args{shmem.context(), inbox.At<int32_t>(), signal.At<uint64_t>(), words,
                               words + kWords};

  MORI_ASSIGN_OR_RETURN(const mori::Kernel kernel,
                        device.Load(mori::SourceOf<GreetKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(const auto launcher, device.NewLauncher(1));
  MORI_RETURN_IF_ERROR(launcher->Launch(kernel, {}, &args, nullptr));
  int32_t sum = 0;
  MORI_RETURN_IF_ERROR(device.Copy(&sum, args.sum, sizeof(sum), nullptr));
  MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));
  MORI_RETURN_IF_ERROR(comm.Check());

  const int sender = (comm.rank() + comm.size() - 1) % comm.size();
  if (sum != sender * kWords * kWords + kWords * (kWords - 1) / 2)
    return absl::DataLossError(absl::StrCat("rank ", comm.rank(), " got the sum ", sum));
  MORI_RETURN_IF_ERROR(shmem.Barrier());
  if (comm.rank() == 0) absl::PrintF("OK: %d ranks each got %d words\n", comm.size(), kWords);
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return example::RunOnRanks(argc, argv, "A put with a signal, from a kernel.", example::Run);
}
