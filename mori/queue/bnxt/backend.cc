#include "mori/queue/bnxt/backend.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "mori/queue/bnxt/format.h"
#include "mori/queue/bnxt/library.h"
#include "mori/queue/host/direct_backend.h"
#include "mori/verbs/internal/registration.h"

namespace mori::queue {
namespace {

using BnxtFormat = Format<ProviderType::kBnxt>;
using PairSizes = BnxtLibrary::PairSizes;

constexpr uint32_t kBroadcom = 0x14e4;
constexpr uint32_t kSlotBytes = 16;
constexpr uint32_t kMsnBytes = 8;
constexpr uint32_t kPsnBytes = 16;
// The library keeps one entry of a ring free, and on some chips 128 more of a send ring.
constexpr uint32_t kMostKeptFree = 129;
constexpr uint32_t kSmallestSendRing = 256;

// Whole pages, zeroed and registered with the NIC.
struct Pages {
  char* data;
  int64_t bytes;
  bool on_gpu;
  std::shared_ptr<void> registration;
};

struct Completions {
  Pages pages;
  std::shared_ptr<ibv_cq> cq;
  uint32_t size;
  uint32_t number;
};

struct PairLayout {
  uint32_t sends() const { return sizes.send_slots * kSlotBytes / sizes.send_stride; }
  uint32_t receives() const { return sizes.receive_slots * kSlotBytes / sizes.receive_stride; }

  ibv_qp_init_attr attributes;
  PairSizes sizes;
};

// Whether the encoding can drive rings of these `sizes`, with `size` requests in the send ring. The
// static mode has a longer stride, and the driver's direct verbs size its rings wrongly. Chips with
// Broadcom's third format of requests have a shorter stride for receives.
bool Drivable(const PairSizes& sizes, uint32_t size) {
  const bool by_message = sizes.table_stride == kMsnBytes;
  const uint32_t entries = by_message ? size * BnxtFormat::kMessagesPerRequest : sizes.send_slots;
  const uint32_t receive_bytes = sizes.receive_slots * kSlotBytes;
  return sizes.send_stride == BnxtFormat::kRequestBytes &&
         sizes.send_slots * kSlotBytes == size * sizes.send_stride &&
         (by_message || sizes.table_stride == kPsnBytes) && sizes.table_entries == entries &&
         sizes.send_bytes >= size * sizes.send_stride + entries * sizes.table_stride &&
         sizes.receive_stride >= BnxtFormat::kRequestBytes &&
         receive_bytes % sizes.receive_stride == 0 && receive_bytes > sizes.receive_stride &&
         std::has_single_bit(receive_bytes / sizes.receive_stride) &&
         sizes.receive_bytes >= receive_bytes;
}

class Builder {
 public:
  Builder(const BnxtLibrary& library, std::shared_ptr<const verbs::Domain> domain)
      : library_(library), domain_(std::move(domain)) {}

  // The library does not say how many entries it keeps free, whether it rounds up, or how many it
  // allows. So this asks it about depths until they give rings whose sizes are powers of two.
  absl::StatusOr<PairLayout> LayOut(uint32_t send_depth, uint32_t receive_depth) const {
    const auto ring = [](uint32_t least) {
      return std::min<uint32_t>(std::bit_ceil(least), kMaxDepth);
    };
    for (uint32_t sends = ring(send_depth + kMostKeptFree); sends >= kSmallestSendRing;
         sends /= 2) {
      for (uint32_t receives = ring(receive_depth + 1); receives > 1; receives /= 2) {
        for (const uint32_t kept_free : {kMostKeptFree, 1U}) {
          PairLayout layout{.attributes = {.cap = {.max_send_wr = sends - kept_free,
                                                   .max_recv_wr = receives - 1,
                                                   .max_send_sge = 1,
                                                   .max_recv_sge = 1,
                                                   .max_inline_data = kSlotBytes},
                                           .qp_type = IBV_QPT_RC}};
          if (library_.measure_pair(domain_->pd.get(), &layout.attributes, &layout.sizes) == 0 &&
              Drivable(layout.sizes, sends))
            return layout;
        }
      }
    }
    return absl::UnimplementedError(
        "bnxt makes queues of a shape that mori does not know; they must be in the variable mode");
  }

  // Without `gpu_rings`, the pages are the host's.
  absl::StatusOr<Pages> NewPages(int64_t least, GpuRings* gpu_rings) const {
    const auto bytes = RoundUp<int64_t>(least, getpagesize());
    MORI_ASSIGN_OR_RETURN(const Memory memory, gpu_rings != nullptr ? gpu_rings->Take(bytes)
                                                                    : verbs::AllocatePages(bytes));
    BnxtLibrary::Pages pages{memory.get(), static_cast<size_t>(bytes), IBV_ACCESS_LOCAL_WRITE};
    MORI_ASSIGN_OR_RETURN(auto registration, verbs::Own(library_.register_pages(context(), &pages),
                                                        library_.deregister_pages,
                                                        "registering a ring", memory, domain_));
    return Pages{memory.get(), bytes, gpu_rings != nullptr, std::move(registration)};
  }

  absl::StatusOr<Completions> NewCompletions(uint32_t depth, GpuRings* gpu_rings) const {
    const uint32_t size = std::bit_ceil(depth + 1);
    MORI_ASSIGN_OR_RETURN(const Pages pages,
                          NewPages(int64_t{size} * BnxtFormat::kCompletionBytes, gpu_rings));
    BnxtLibrary::CompletionSizes sizes;
    // This call maps entries of its own and never unmaps them, so it is asked for only one. The
    // queue gets the entries of `shape`.
    void* const prepared = library_.prepare_completions(context(), /*entries=*/1, &sizes);
    if (prepared == nullptr) return verbs::VerbsError("making a completion queue", errno);
    BnxtLibrary::CompletionShape shape{.prepared = reinterpret_cast<uintptr_t>(prepared),
                                       .pages = pages.registration.get(),
                                       .entries = size};
    MORI_ASSIGN_OR_RETURN(
        auto cq, verbs::Own(library_.create_completions(context(), &shape),
                            library_.destroy_completions, "making a completion queue", pages));
    BnxtLibrary::CompletionFacts facts;
    BnxtLibrary::Question question{.completions = cq.get(), .answer = &facts};
    if (library_.ask(&question, BnxtLibrary::kAboutCompletions) != 0 ||
        sizes.entry_bytes != BnxtFormat::kCompletionBytes)
      return absl::UnimplementedError(
          "bnxt has made completions of a shape that mori does not know");
    return Completions{pages, std::move(cq), size, facts.number};
  }

  absl::StatusOr<verbs::QueuePair> NewPair(PairLayout layout, const Pages& sends,
                                           const Pages& receives,
                                           const RdmaEndpointOptions& options) const {
    PairSizes prepared;
    if (const int error = library_.prepare_pair(domain_->pd.get(), &layout.attributes, &prepared))
      return verbs::VerbsError("making an endpoint", std::abs(error));
    const PairSizes& sizes = layout.sizes;
    BnxtLibrary::PairShape shape{.capacity = layout.attributes.cap,
                                 .send_completions = layout.attributes.send_cq,
                                 .receive_completions = layout.attributes.recv_cq,
                                 .prepared = prepared.prepared,
                                 .send_pages = sends.registration.get(),
                                 .send_bytes = sizes.send_bytes,
                                 .send_slots = sizes.send_slots,
                                 .receive_pages = receives.registration.get(),
                                 .send_stride = sizes.send_stride,
                                 .table_stride = sizes.table_stride,
                                 .table_entries = sizes.table_entries,
                                 .receive_bytes = sizes.receive_bytes,
                                 .receive_slots = sizes.receive_slots,
                                 .receive_stride = sizes.receive_stride};
    MORI_ASSIGN_OR_RETURN(
        auto qp, verbs::Own(library_.create_pair(domain_->pd.get(), &shape), library_.destroy_pair,
                            "making an endpoint", sends, receives));
    const auto modify = [call = library_.modify_pair](ibv_qp* pair, ibv_qp_attr* to, int mask) {
      return std::abs(call(pair, to, mask, 0, 0));
    };
    return verbs::QueuePair::Adopt(*domain_, std::move(qp), modify, options);
  }

  // One register takes the doorbells of all the context's queues.
  absl::StatusOr<uint64_t*> MapDoorbell(DirectBackend& backend) const {
    BnxtLibrary::DoorbellRegion region;
    if (const int error = library_.find_doorbell(context(), &region))
      return verbs::VerbsError("asking bnxt for its doorbell", std::abs(error));
    return backend.Map<uint64_t>(region.doorbell, sizeof(uint64_t), HostMemoryKind::kRegisters);
  }

 private:
  ibv_context* context() const { return domain_->context.get(); }

  BnxtLibrary library_;
  std::shared_ptr<const verbs::Domain> domain_;
};

// The caller has filled in the size, stride and doorbell of `work`.
absl::StatusOr<Rings> MapRings(DirectBackend& backend, EntryRing work, const Pages& pages,
                               const Completions& completions) {
  work.number = backend.pair().handle().number;
  const auto reach = [&](const Pages& ring) -> absl::StatusOr<char*> {
    return ring.on_gpu ? ring.data : backend.Map<char>(ring.data, ring.bytes);
  };
  MORI_ASSIGN_OR_RETURN(work.entries, reach(pages));
  MORI_ASSIGN_OR_RETURN(char* const entries, reach(completions.pages));
  return Rings{.work = work,
               .completions = {entries, completions.size, BnxtFormat::kCompletionBytes,
                               completions.number, nullptr, work.doorbell}};
}

RetransmissionTable TableAfter(const EntryRing& sends, const PairSizes& sizes,
                               const RdmaEndpointHandle& own) {
  return {.entries = reinterpret_cast<uint64_t*>(sends.entries + size_t{sends.size} * sends.stride),
          .by_message = sizes.table_stride == kMsnBytes,
          .mtu_shift = static_cast<uint8_t>(std::countr_zero(static_cast<unsigned>(own.mtu))),
          .first_packet = own.first_packet};
}

}  // namespace

bool IsBnxt(const RdmaDeviceContext& nic) { return nic.info().vendor == kBroadcom; }

absl::StatusOr<std::unique_ptr<Backend>> OpenBnxt(Device& device, const RdmaDeviceContext& nic,
                                                  const RdmaEndpointOptions& options,
                                                  GpuRings* gpu_rings) {
  if (gpu_rings != nullptr && gpu_rings->way() == GpuRings::Way::kDmaBuf)
    return absl::UnimplementedError("bnxt takes rings only by their addresses");
  MORI_ASSIGN_OR_RETURN(const BnxtLibrary library, BnxtLibrary::Of(*nic.domain()));
  const Builder builder(library, nic.domain());
  MORI_ASSIGN_OR_RETURN(PairLayout layout,
                        builder.LayOut(options.send_depth, options.receive_depth));
  QueueView view{
      .provider = ProviderType::kBnxt,
      .sends = {.depth = std::min<uint32_t>(options.send_depth, layout.attributes.cap.max_send_wr)},
      .receives = {.depth = std::min<uint32_t>(options.receive_depth, layout.receives() - 1)}};

  MORI_ASSIGN_OR_RETURN(const Pages sends, builder.NewPages(layout.sizes.send_bytes, gpu_rings));
  MORI_ASSIGN_OR_RETURN(const Pages receives,
                        builder.NewPages(layout.sizes.receive_bytes, gpu_rings));
  // When it destroys a pair, the library reads and writes the completions with the host's
  // processor.
  GpuRings* const for_completions = HostReaches(sends.data) ? gpu_rings : nullptr;
  MORI_ASSIGN_OR_RETURN(const Completions sent,
                        builder.NewCompletions(view.sends.depth, for_completions));
  MORI_ASSIGN_OR_RETURN(const Completions received,
                        builder.NewCompletions(view.receives.depth, for_completions));
  layout.attributes.send_cq = sent.cq.get();
  layout.attributes.recv_cq = received.cq.get();
  MORI_ASSIGN_OR_RETURN(verbs::QueuePair pair, builder.NewPair(layout, sends, receives, options));
  auto backend = std::make_unique<DirectBackend>(device, std::move(pair),
                                                 DirectBackend::Parents{sent.cq, received.cq});

  MORI_ASSIGN_OR_RETURN(uint64_t* const doorbell, builder.MapDoorbell(*backend));
  const EntryRing send_ring{
      .size = layout.sends(), .stride = layout.sizes.send_stride, .doorbell = doorbell};
  const EntryRing receive_ring{
      .size = layout.receives(), .stride = layout.sizes.receive_stride, .doorbell = doorbell};
  MORI_ASSIGN_OR_RETURN(view.sends.rings, MapRings(*backend, send_ring, sends, sent));
  MORI_ASSIGN_OR_RETURN(view.receives.rings, MapRings(*backend, receive_ring, receives, received));
  view.receives.rings.receives = true;
  view.sends.rings.table =
      TableAfter(view.sends.rings.work, layout.sizes, backend->pair().handle());
  MORI_RETURN_IF_ERROR(backend->Finish(view, *options.timeout));
  return backend;
}

}  // namespace mori::queue
