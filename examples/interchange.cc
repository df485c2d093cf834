#include "examples/interchange.h"

#include "mori/base/status.h"
#include "mori/base/wire.h"
#include "mori/device/kernel_source.h"

namespace example {

extern const mori::KernelImages kImages;

absl::StatusOr<Party> Party::Create(int number, const mori::QueueEndpointOptions& options) {
  mori::Device& device = *options.on_gpu;
  // The context takes the nearest NIC, and TCP where there is none.
  MORI_ASSIGN_OR_RETURN(const mori::QueueContext context, mori::QueueContext::CreateNear(device));
  MORI_ASSIGN_OR_RETURN(mori::Memory mailbox, device.Allocate(sizeof(Mailbox)));
  MORI_ASSIGN_OR_RETURN(mori::QueueRegion region,
                        context.Register(mailbox.get(), sizeof(Mailbox), {.device = &device}));
  MORI_ASSIGN_OR_RETURN(mori::QueueEndpoint endpoint, context.CreateEndpoint(options));
  const bool direct = endpoint.view().provider != mori::ProviderType::kProxy;
  std::string link = absl::StrCat(direct ? "direct queues on " : "the proxy on ",
                                  context.nic() ? context.nic()->info().name : "TCP");
  return Party{number, std::move(link), std::move(mailbox), std::move(region), std::move(endpoint)};
}

std::string Party::ConnectionInfo() const {
  mori::WireWriter info;
  info.String(endpoint.Handle()).Int(static_cast<int64_t>(region.remote.address));
  return info.Int(region.remote.key).Take();
}

absl::Status Party::Connect(absl::string_view peers_info) {
  mori::WireReader info(peers_info);
  const std::string handle = info.String();
  peers_mailbox = {static_cast<uint64_t>(info.Int()), info.Int<uint32_t>(0, UINT32_MAX)};
  MORI_RETURN_IF_ERROR(info.Finish("the peer's connection info"));
  return endpoint.Connect(handle);
}

absl::Status Interchange(mori::Device& device, std::span<const Party> parties) {
  const int count = static_cast<int>(parties.size());
  InterchangeKernel::Args args{};
  for (int i = 0; i < count; ++i) {
    const Party& party = parties[i];
    args.sides[i] = {party.number, party.endpoint.view(),
                     reinterpret_cast<Mailbox*>(party.mailbox.get()), party.region.local,
                     party.peers_mailbox};
  }
  MORI_ASSIGN_OR_RETURN(const mori::Kernel kernel,
                        device.Load(mori::SourceOf<InterchangeKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(const auto launcher, device.NewLauncher(count));
  MORI_ASSIGN_OR_RETURN(const mori::Stream stream, device.NewStream());
  MORI_RETURN_IF_ERROR(launcher->Launch(kernel, {.blocks = count}, &args, stream.get()));
  MORI_RETURN_IF_ERROR(device.Synchronize(stream.get()));

  for (const Party& party : parties) {
    MORI_RETURN_IF_ERROR(party.endpoint.status());
    Mailbox got{};
    MORI_RETURN_IF_ERROR(device.Copy(&got, party.mailbox.get(), sizeof(got), stream.get()));
    MORI_RETURN_IF_ERROR(device.Synchronize(stream.get()));
    const int peer = 1 - party.number;
    for (int i = 0; i < Mailbox::kWords; ++i) {
      if (got.written[i] != InterchangeKernel::Word(peer, 0, i) ||
          got.received[i] != InterchangeKernel::Word(peer, 1, i))
        return absl::DataLossError(absl::StrCat("word ", i, " from side ", peer, " is wrong"));
    }
  }
  return absl::OkStatus();
}

}  // namespace example
