#include "tests/support/rank.h"

#include "mori/comm/state.h"
#include "mori/device/kernel_source.h"
#include "mori/proxy/direct_links.h"
#include "mori/proxy/proxy.h"
#include "mori/proxy/settle_kernel.h"
#include "mori/queue/tests/endpoint_factory.h"
#include "tests/support/jitter.h"
#include "tests/support/lane_device.h"
#include "tests/support/matchers.h"
#include "tests/support/nodes.h"
#include "tests/support/own_gpu.h"
#include "tests/support/probes.h"
#include "tests/support/soft_network.h"

namespace mori::testing {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(40);

const bool kAdded = AddLaneKernels<SlowCopyKernel, RowsKernel, RingKernel, proxy::SettleKernel>();

proxy::DirectNic NewSoftNic() {
  const std::shared_ptr<EndpointFactory> factory =
      NewSoftFactory(TheFlags().nic == "mlx5" ? ProviderType::kMlx5 : ProviderType::kBnxt);
  return {std::bind_front(&EndpointFactory::Register, factory, 0),
          [factory](QueueEndpointOptions options) {
            options.send_depth = 8;  // so that rings fill and wrap
            return factory->CreateEndpoint(0, options);
          }};
}

std::function<net::Nics(int)>& ChosenNics() {
  static auto* const kChosen = new std::function<net::Nics(int)>;
  return *kChosen;
}

const SoftNetwork& TheSoftNetwork() {
  static const auto* const kNetwork =
      new SoftNetwork({.shuffles = TheFlags().rails == "shuffling"});
  if (TheFlags().rails == "failing") kNetwork->FailRailsEvery(500);
  return *kNetwork;
}

// Null unless a flag or the test changes the network.
absl::StatusOr<std::shared_ptr<const proxy::Hooks>> HooksOf(int rank, int node) {
  const Flags& flags = TheFlags();
  proxy::Hooks hooks;
  if (flags.nic == "mlx5" || flags.nic == "bnxt") {
    hooks.open_direct_nic = NewSoftNic;
  } else if (!flags.nic.empty()) {
    return InvalidArgument("--nic is ", Quoted(flags.nic));
  }
  if (ChosenNics()) {
    hooks.open_nics = [rank] { return ChosenNics()(rank); };
  } else if (flags.rails == "delaying" || flags.rails == "shuffling" || flags.rails == "failing") {
    hooks.open_nics = [node] { return TheSoftNetwork().Open(node); };
  } else if (!flags.rails.empty()) {
    return InvalidArgument("--rails is ", Quoted(flags.rails));
  }
  if (flags.jitter) {
    hooks.wrap_socket = [seed = 1000U * rank](Fd fd) mutable {
      return std::make_unique<Jitter>(std::move(fd), ++seed);
    };
  }
  if (hooks.open_direct_nic == nullptr && !hooks.open_nics && !hooks.wrap_socket) return nullptr;
  return std::make_shared<const proxy::Hooks>(std::move(hooks));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Create(Bootstrap& bootstrap, Device& device,
                                                   int64_t arena_bytes) {
  MORI_ASSIGN_OR_RETURN(Device* const own, AsOwnGpu(device, bootstrap.rank(), bootstrap.size()));
  std::unique_ptr<Rank> rank(new Rank(bootstrap, *own, device));
  for (int i = 0; i < 2; ++i) {
    MORI_ASSIGN_OR_RETURN(rank->streams_.emplace_back(), device.NewStream());
    MORI_ASSIGN_OR_RETURN(rank->launchers_.emplace_back(), device.NewLauncher(1));
  }
  for (const KernelSource& source :
       {SourceOf<SlowCopyKernel>(kProbeImages), SourceOf<RowsKernel>(kProbeImages),
        SourceOf<RingKernel>(kProbeImages)}) {
    MORI_ASSIGN_OR_RETURN(rank->kernels_[source.name], device.Load(source));
  }
  if (device.info().kind != DeviceKind::kCpu) {
    MORI_ASSIGN_OR_RETURN(rank->arena_, device.Allocate(arena_bytes));
    rank->arena_bytes_ = arena_bytes;
  }
  MORI_RETURN_IF_ERROR(rank->Reconnect());
  return rank;
}

absl::Status Rank::Reconnect(Device* device) {
  comm_.reset();
  const int node = NodeOfRank(bootstrap_.rank(), bootstrap_.size());
  if (node < 0) return InvalidArgument("--nodes is ", Quoted(TheFlags().nodes));
  MORI_ASSIGN_OR_RETURN(const auto hooks, HooksOf(bootstrap_.rank(), node));
  MORI_ASSIGN_OR_RETURN(
      comm_,
      Communicator::Create(bootstrap_, {device != nullptr ? device : &device_, kTimeout,
                                        absl::StrCat(node), TheFlags().jitter ? 4 : 1, hooks}));
  return absl::OkStatus();
}

void Rank::SetNics(std::function<net::Nics(int rank)> open) { ChosenNics() = std::move(open); }

absl::StatusOr<Communicator> Rank::OnOneNode() {
  return Communicator::Create(bootstrap_, {&real_device_, kTimeout});
}

absl::StatusOr<std::vector<int>> Rank::Shrink() {
  MORI_ASSIGN_OR_RETURN(Communicator::Survivors left, comm_->Shrink());
  comm_ = std::move(left.communicator);
  MORI_RETURN_IF_ERROR(comm_->SetTimeout(kTimeout));
  return std::move(left.old_ranks);
}

const ChannelContext& Rank::context() const { return comm_.value().state()->context(); }

std::vector<int> Rank::nodes() const {
  std::vector<int> nodes(size());
  for (int i = 0; i < size(); ++i) nodes[i] = comm_.value().state()->group().nodes().NodeOf(i);
  return nodes;
}

bool Rank::spans_nodes() const { return context().network != nullptr; }

void Rank::Meet() { EXPECT_OK(bootstrap_.Barrier(kTimeout)); }

char* Rank::Allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (arena_ == nullptr) return allocations_.emplace_back(device_.Allocate(bytes).value()).get();
  char* data = arena_.get() + used_;
  used_ += RoundUp<int64_t>(bytes, 256);
  EXPECT_LE(used_, arena_bytes_) << "the test needs a larger arena";
  return used_ <= arena_bytes_ ? data : nullptr;
}

void Rank::FreeAll() {
  allocations_.clear();
  used_ = 0;
}

void Rank::Write(void* to, const Bytes& bytes) {
  EXPECT_OK(device_.Synchronize(stream()));
  EXPECT_OK(device_.Copy(to, bytes.data(), std::ssize(bytes), stream()));
  EXPECT_OK(device_.Synchronize(stream()));
}

Bytes Rank::Read(const void* from, int64_t bytes) {
  Bytes contents(bytes);
  EXPECT_OK(device_.Synchronize(stream()));
  EXPECT_OK(device_.Copy(contents.data(), from, bytes, stream()));
  EXPECT_OK(device_.Synchronize(stream()));
  return contents;
}

char* Rank::Upload(const Bytes& bytes) {
  char* data = Allocate(std::ssize(bytes));
  Write(data, bytes);
  return data;
}

absl::Status Rank::Finish() {
  for (const Stream& stream : streams_) MORI_RETURN_IF_ERROR(device_.Synchronize(stream.get()));
  return comm_ ? comm_->Check() : absl::OkStatus();
}

absl::Status Rank::SlowCopy(void* to, const void* from, int64_t bytes, absl::Duration delay,
                            int stream_index) {
  const double ticks =
      absl::ToDoubleSeconds(delay) * static_cast<double>(device_.info().ticks_per_second);
  return Launch<SlowCopyKernel>({to, from, bytes, static_cast<uint64_t>(ticks)}, 1, stream_index);
}

}  // namespace mori::testing
