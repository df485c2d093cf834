// A halo exchange inside a stencil's kernel, on memory that the program allocated itself. The host
// only launches the steps, and then checks them against the whole plate.
#include <algorithm>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "examples/halo_kernels.h"
#include "examples/launch.h"
#include "mori/device/kernel_source.h"
#include "mori/shmem/shmem.h"

namespace example {

extern const mori::KernelImages kImages;

namespace {

constexpr int kSteps = 100;

// A plate of random temperatures. Its first and last rows never change.
std::vector<float> NewPlate(int ranks) {
  std::minstd_rand random(1);
  std::vector<float> plate((ranks * kRows + 2) * kColumns);
  for (float& cell : plate) cell = static_cast<float>(random() % 1000);
  return plate;
}

std::vector<float> SpreadAlone(std::vector<float> last) {
  std::vector<float> next = last;
  for (int step = 0; step < kSteps; ++step) {
    for (int64_t at = kColumns; at < std::ssize(last) - kColumns; ++at)
      next[at] = Spread(last.data(), at);
    last.swap(next);
  }
  return last;
}

absl::Status Run(mori::Communicator& comm) {
  constexpr int64_t kBandBytes = kBandCells * sizeof(float);
  mori::Device& device = comm.device();
  const std::vector<float> plate = NewPlate(comm.size());
  const int64_t first = comm.rank() * kRows * kColumns;
  MORI_ASSIGN_OR_RETURN(const mori::Memory own, device.Allocate(2 * kBandBytes));
  for (const int64_t offset : {int64_t{0}, kBandBytes})
    MORI_RETURN_IF_ERROR(device.Copy(own.get() + offset, &plate[first], kBandBytes, nullptr));
  MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));

  MORI_ASSIGN_OR_RETURN(mori::Shmem shmem, mori::Shmem::Create(comm));
  MORI_ASSIGN_OR_RETURN(mori::SymmetricMemory bands, comm.Register(own.get(), 2 * kBandBytes));
  MORI_ASSIGN_OR_RETURN(const mori::SymmetricMemory signals, comm.Allocate(2 * sizeof(uint64_t)));
  MORI_ASSIGN_OR_RETURN(const mori::Kernel kernel,
                        device.Load(mori::SourceOf<StepKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(const auto launcher, device.NewLauncher(1));
  StepKernel::Args args{shmem.context(), bands.At<float>(), bands.At<float>(kBandBytes),
                        signals.At<uint64_t>()};
  for (args.step = 1; args.step <= kSteps; ++args.step) {
    MORI_RETURN_IF_ERROR(launcher->Launch(kernel, {}, &args, nullptr));
    std::swap(args.last, args.next);
  }
  std::vector<float> band(kBandCells);
  MORI_RETURN_IF_ERROR(device.Copy(band.data(), args.last.local(), kBandBytes, nullptr));
  MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));
  MORI_RETURN_IF_ERROR(comm.Check());

  if (!std::equal(band.begin(), band.end(), SpreadAlone(plate).begin() + first))
    return absl::DataLossError(absl::StrCat("rank ", comm.rank(), "'s band is wrong"));
  MORI_RETURN_IF_ERROR(comm.Free(bands));
  if (comm.rank() == 0)
    absl::PrintF("OK: %d ranks agree with one plate after %d steps\n", comm.size(), kSteps);
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return example::RunOnRanks(argc, argv, "A halo exchange, from a kernel.", example::Run);
}
