#include "mori/shmem/tests/user.h"

#include "mori/device/gpu_driver.h"
#include "mori/device/kernel_source.h"
#include "mori/shmem/command_kernel.h"
#include "tests/support/lane_device.h"
#include "tests/support/matchers.h"

namespace mori::testing {

extern const KernelImages kShmemProbeImages;

namespace {

constexpr unsigned kBlock[] = {5, 3, 5};

const bool kAdded = AddLaneKernels<shmem::CommandKernel, TransferProbe, MessageProbe, AtomicsProbe,
                                   FaultProbe, PrimitivesProbe>();

}  // namespace

User::User(Rank& rank) : rank_(rank) { EXPECT_OK(SetUp()); }

absl::Status User::SetUp() {
  Device& device = rank_.device();
  const DeviceInfo& info = device.info();
  if (info.kind != DeviceKind::kCpu) {
    width_ = info.kind == DeviceKind::kCuda ? 32 : 64;
    lanes_ = static_cast<int>(kBlock[0] * kBlock[1] * kBlock[2]);
  } else if (info.simt()) {
    width_ = &device == &LaneDevice(32) ? 32 : 64;
    lanes_ = width_ * info.workers_per_block;
  }
  for (const KernelSource& source :
       {SourceOf<TransferProbe>(kShmemProbeImages), SourceOf<MessageProbe>(kShmemProbeImages),
        SourceOf<AtomicsProbe>(kShmemProbeImages), SourceOf<FaultProbe>(kShmemProbeImages),
        SourceOf<PrimitivesProbe>(kShmemProbeImages)}) {
    MORI_ASSIGN_OR_RETURN(kernels_[source.name], device.Load(source));
  }
  MORI_ASSIGN_OR_RETURN(launcher_, device.NewLauncher(1));
  MORI_ASSIGN_OR_RETURN(shmem_, Shmem::Create(rank_.comm()));
  return absl::OkStatus();
}

SymmetricMemory User::NewMemory(MemoryKind kind, int64_t bytes, int alignment) {
  const auto checked = [](const absl::StatusOr<SymmetricMemory>& memory) {
    EXPECT_OK(memory);
    return memory.value_or(SymmetricMemory());
  };
  Communicator& comm = rank_.comm();
  if (kind == MemoryKind::kAllocated) return checked(comm.Allocate(bytes));
  const int64_t all = bytes + 128 + int64_t{alignment} * rank_.size();
  const SymmetricMemory whole =
      kind == MemoryKind::kRegistered ? SymmetricMemory() : checked(comm.Allocate(all));
  char* const first =
      whole.data() == nullptr ? rank_.Upload(Bytes(all)) : static_cast<char*>(whole.data());
  return checked(comm.Register(first + 64 + int64_t{alignment} * (rank_.rank() + 1), bytes));
}

int User::CountOf(ScopeKind scope) const {
  if (scope == ScopeKind::kBlock) return 1;
  return scope == ScopeKind::kThread ? lanes_ : DivideUp(lanes_, width_);
}

absl::Status User::Launch(Kernel kernel, const void* args) {
  const DeviceInfo& info = rank_.device().info();
  if (info.kind == DeviceKind::kCpu) return launcher_->Launch(kernel, {}, args, rank_.stream());
  MORI_ASSIGN_OR_RETURN(const gpu::DriverApi* driver, gpu::DriverApi::Get(info.kind));
  gpu::Context context{driver, info.ordinal};
  if (driver->is_cuda()) driver->cuda_retain_context(&context.cuda_context, info.ordinal);
  void* parameters[] = {const_cast<void*>(args)};
  return driver->Check(
      gpu::Scope(context)->launch(kernel.entry, 1, 1, 1, kBlock[0], kBlock[1], kBlock[2], 0,
                                  rank_.stream(), parameters, nullptr),
      "launching a probe");
}

}  // namespace mori::testing
