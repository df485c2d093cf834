#include "mori/queue/mlx5/devx_backend.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "mori/queue/host/direct_backend.h"
#include "mori/queue/mlx5/commands.h"
#include "mori/queue/mlx5/format.h"

namespace mori::queue {
namespace {

constexpr uint32_t kSendBytes = Format<ProviderType::kMlx5>::kRequestBytes;
constexpr uint32_t kCompletionBytes = Format<ProviderType::kMlx5>::kCompletionBytes;
constexpr uint32_t kReceiveBytes = sizeof(mlx5_wqe_data_seg);
constexpr uint32_t kRecordBytes = 64;

struct DevxLibrary {
  static absl::StatusOr<DevxLibrary> Of(const verbs::Domain& domain) {
    const char* missing = nullptr;
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function =
          reinterpret_cast<Function*>(domain.library.find_in_provider(*domain.context, name));
      if (function == nullptr && missing == nullptr) missing = name;
    };
    DevxLibrary table;
    find(table.register_pages, "mlx5dv_devx_umem_reg_ex");
    find(table.deregister_pages, "mlx5dv_devx_umem_dereg");
    find(table.take_doorbell, "mlx5dv_devx_alloc_uar");
    find(table.free_doorbell, "mlx5dv_devx_free_uar");
    find(table.find_event_queue, "mlx5dv_devx_query_eqn");
    find(table.create, "mlx5dv_devx_obj_create");
    find(table.modify, "mlx5dv_devx_obj_modify");
    find(table.destroy, "mlx5dv_devx_obj_destroy");
    if (missing == nullptr) return table;
    return absl::UnimplementedError(absl::StrCat("this libmlx5 has no ", missing));
  }

  decltype(&mlx5dv_devx_umem_reg_ex) register_pages = nullptr;
  decltype(&mlx5dv_devx_umem_dereg) deregister_pages = nullptr;
  decltype(&mlx5dv_devx_alloc_uar) take_doorbell = nullptr;
  decltype(&mlx5dv_devx_free_uar) free_doorbell = nullptr;
  decltype(&mlx5dv_devx_query_eqn) find_event_queue = nullptr;
  decltype(&mlx5dv_devx_obj_create) create = nullptr;
  decltype(&mlx5dv_devx_obj_modify) modify = nullptr;
  decltype(&mlx5dv_devx_obj_destroy) destroy = nullptr;
};

// Registered memory for a ring and its doorbell record.
struct DevxMemory {
  uint32_t* record() const { return reinterpret_cast<uint32_t*>(data + for_nic.record_offset); }

  char* data;
  mlx5::RingMemory for_nic;
  std::shared_ptr<mlx5dv_devx_umem> registration;
};

// A completion queue or a queue pair. It keeps all that it was made of.
struct DevxQueue {
  std::shared_ptr<mlx5dv_devx_obj> object;
  uint32_t number;
  DevxMemory memory;
};

// A DEVX pair in the form that verbs::QueuePair takes, which reads only its number.
struct DevxPair : ibv_qp {
  int Modify(const ibv_qp_attr& to) {
    if (to.qp_state == IBV_QPS_INIT) {
      initial = to;
      return Run(mlx5::ToInit(qp_num, to));
    }
    if (to.qp_state == IBV_QPS_RTS) return Run(mlx5::ToReadyToSend(qp_num, to));
    if (to.qp_state != IBV_QPS_RTR) return Run(mlx5::ToError(qp_num));
    std::optional<mlx5_wqe_av> resolved;
    if (const int error = is_ethernet ? Resolve(to.ah_attr, resolved.emplace()) : 0) return error;
    return Run(mlx5::ToReadyToReceive(qp_num, to, initial, resolved));
  }

  int Run(const mlx5::Command& command) const {
    mlx5::Answer answer;
    return library.modify(object.get(), command.data(), command.size(), answer.bytes.data(),
                          answer.bytes.size());
  }

  // The firmware needs the next hop's MAC address, which the kernel finds for an address handle.
  int Resolve(ibv_ah_attr path, mlx5_wqe_av& resolved) const {
    const verbs::Library& verbs = domain->library;
    errno = EINVAL;
    ibv_ah* const handle = verbs.create_ah(domain->pd.get(), &path);
    if (handle == nullptr) return errno;
    mlx5dv_ah exposed{};
    mlx5dv_obj question{.ah = {handle, &exposed}};
    const int error = verbs.expose_mlx5(&question, MLX5DV_OBJ_AH);
    if (error == 0) resolved = *exposed.av;
    verbs.destroy_ah(handle);
    return error;
  }

  DevxLibrary library;
  std::shared_ptr<const verbs::Domain> domain;
  std::shared_ptr<mlx5dv_devx_obj> object;
  bool is_ethernet;
  ibv_qp_attr initial = {};
};

class DevxBuilder {
 public:
  DevxBuilder(const DevxLibrary& library, std::shared_ptr<const verbs::Domain> domain,
              Device& device, GpuRings& rings)
      : library_(library), domain_(std::move(domain)), device_(device), rings_(rings) {}

  // A register that combines no writes is shared by the context's queues. Old kernels have none.
  absl::Status TakeDoorbell() {
    mlx5dv_devx_uar* taken = library_.take_doorbell(context(), MLX5DV_UAR_ALLOC_TYPE_NC);
    if (taken == nullptr) taken = library_.take_doorbell(context(), MLX5DV_UAR_ALLOC_TYPE_BF);
    MORI_ASSIGN_OR_RETURN(doorbell_, verbs::Own(taken, library_.free_doorbell,
                                                "asking DEVX for a doorbell", domain_));
    return absl::OkStatus();
  }
  void* doorbell() const { return doorbell_->reg_addr; }

  absl::StatusOr<DevxQueue> NewCompletions(uint32_t entries) const {
    // All ones make an entry that the NIC has not written.
    const std::vector<uint8_t> unwritten(size_t{entries} * kCompletionBytes, 0xff);
    MORI_ASSIGN_OR_RETURN(const DevxMemory memory, NewMemory(std::ssize(unwritten)));
    MORI_RETURN_IF_ERROR(
        device_.Copy(memory.data, unwritten.data(), std::ssize(unwritten), nullptr));
    MORI_RETURN_IF_ERROR(device_.Synchronize(nullptr));
    mlx5::CompletionShape shape{memory.for_nic, entries, doorbell_->page_id};
    if (const int error = library_.find_event_queue(context(), 0, &shape.event_queue))
      return verbs::VerbsError("asking DEVX for an event queue", error);
    return Create(mlx5::CreateCompletions(shape), "making a completion queue", memory);
  }

  absl::StatusOr<DevxQueue> NewPair(uint32_t sends, uint32_t receives, const DevxQueue& sent,
                                    const DevxQueue& received) const {
    mlx5dv_pd exposed{};
    mlx5dv_obj question{.pd = {domain_->pd.get(), &exposed}};
    if (const int error = domain_->library.expose_mlx5(&question, MLX5DV_OBJ_PD))
      return verbs::VerbsError("asking mlx5 for its protection domain", error);
    MORI_ASSIGN_OR_RETURN(const DevxMemory memory, NewMemory(int64_t{receives} * kReceiveBytes +
                                                             int64_t{sends} * kSendBytes));
    mlx5::PairShape shape{memory.for_nic, receives,          sends, received.number, sent.number,
                          exposed.pdn,    doorbell_->page_id};
    const auto create = [&] {
      return Create(mlx5::CreatePair(shape), "making an endpoint", memory, sent, received);
    };
    if (absl::StatusOr<DevxQueue> pair = create(); pair.ok()) return pair;
    shape.default_timestamps = false;
    return create();
  }

  absl::StatusOr<verbs::QueuePair> Adopt(const DevxQueue& made,
                                         const RdmaEndpointOptions& options) const {
    MORI_ASSIGN_OR_RETURN(const RdmaPortInfo port, domain_->ActivePort(options.port));
    const auto modify = [](ibv_qp* pair, ibv_qp_attr* to, int /*mask*/) {
      return static_cast<DevxPair*>(pair)->Modify(*to);
    };
    const DevxPair pair{{.qp_num = made.number}, library_, domain_, made.object, port.ethernet};
    return verbs::QueuePair::Adopt(*domain_, std::make_shared<DevxPair>(pair), modify, options);
  }

 private:
  ibv_context* context() const { return domain_->context.get(); }

  absl::StatusOr<DevxMemory> NewMemory(int64_t ring_bytes) const {
    const auto bytes = RoundUp<int64_t>(ring_bytes + kRecordBytes, getpagesize());
    MORI_ASSIGN_OR_RETURN(const Memory pages, rings_.Take(bytes));
    char* const data = pages.get();
    mlx5dv_devx_umem_in what{.addr = data,
                             .size = static_cast<size_t>(bytes),
                             .access = IBV_ACCESS_LOCAL_WRITE,
                             .pgsz_bitmap = static_cast<uint64_t>(getpagesize())};
    DmaBuf exported;
    if (rings_.way() == GpuRings::Way::kDmaBuf) {
      MORI_ASSIGN_OR_RETURN(exported, device_.ExportDmaBuf(data, bytes));
      what.addr = reinterpret_cast<void*>(exported.offset);
      what.comp_mask = MLX5DV_UMEM_MASK_DMABUF;
      what.dmabuf_fd = exported.fd.get();
    }
    MORI_ASSIGN_OR_RETURN(
        const auto registration,
        verbs::Own(library_.register_pages(context(), &what), library_.deregister_pages,
                   "registering a ring", pages, domain_));
    return DevxMemory{
        data, {registration->umem_id, static_cast<uint64_t>(ring_bytes)}, registration};
  }

  template <class... Parents>
  absl::StatusOr<DevxQueue> Create(const mlx5::Command& command, const char* doing,
                                   const DevxMemory& memory, const Parents&... parents) const {
    mlx5::Answer answer;
    const auto object = verbs::Own(library_.create(context(), command.data(), command.size(),
                                                   answer.bytes.data(), answer.bytes.size()),
                                   library_.destroy, doing, doorbell_, memory, parents...);
    if (object.ok()) return DevxQueue{*object, answer.number(), memory};
    if (answer.syndrome() == 0) return object.status();
    return Annotate(object.status(),
                    absl::StrCat("the firmware's syndrome 0x", absl::Hex(answer.syndrome())));
  }

  DevxLibrary library_;
  std::shared_ptr<const verbs::Domain> domain_;
  Device& device_;
  GpuRings& rings_;
  std::shared_ptr<mlx5dv_devx_uar> doorbell_;
};

EntryRing RingOf(const DevxQueue& completions, uint32_t entries) {
  return {completions.memory.data, entries, kCompletionBytes, completions.number,
          completions.memory.record()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenMlx5OnGpu(Device& device, const RdmaDeviceContext& nic,
                                                       const RdmaEndpointOptions& options,
                                                       GpuRings& rings) {
  MORI_ASSIGN_OR_RETURN(const DevxLibrary library, DevxLibrary::Of(*nic.domain()));
  DevxBuilder builder(library, nic.domain(), device, rings);
  MORI_RETURN_IF_ERROR(builder.TakeDoorbell());
  const uint32_t most = std::bit_floor<uint32_t>(nic.info().max_depth);
  const uint32_t send_depth = std::min<uint32_t>(options.send_depth, most);
  const uint32_t receive_depth = std::min<uint32_t>(options.receive_depth, most);
  const uint32_t sends = std::bit_ceil(send_depth);
  // The sends follow the receives, and each must be aligned to its 64 bytes.
  const uint32_t receives = std::max(std::bit_ceil(receive_depth), kSendBytes / kReceiveBytes);

  MORI_ASSIGN_OR_RETURN(const DevxQueue sent, builder.NewCompletions(2 * sends));
  MORI_ASSIGN_OR_RETURN(const DevxQueue received, builder.NewCompletions(2 * receives));
  MORI_ASSIGN_OR_RETURN(const DevxQueue made, builder.NewPair(sends, receives, sent, received));
  MORI_ASSIGN_OR_RETURN(verbs::QueuePair pair, builder.Adopt(made, options));
  auto backend = std::make_unique<DirectBackend>(device, std::move(pair), DirectBackend::Parents{});
  MORI_ASSIGN_OR_RETURN(
      uint64_t* const doorbell,
      backend->Map<uint64_t>(builder.doorbell(), sizeof(uint64_t), HostMemoryKind::kRegisters));

  const DevxMemory& work = made.memory;
  QueueView view{.provider = ProviderType::kMlx5,
                 .sends = {.depth = send_depth},
                 .receives = {.depth = receive_depth}};
  view.sends.rings = {.work = {work.data + size_t{receives} * kReceiveBytes, sends, kSendBytes,
                               made.number, work.record() + MLX5_SND_DBR, doorbell},
                      .completions = RingOf(sent, 2 * sends)};
  view.receives.rings = {
      .work = {work.data, receives, kReceiveBytes, made.number, work.record() + MLX5_RCV_DBR},
      .completions = RingOf(received, 2 * receives),
      .receives = true};
  MORI_RETURN_IF_ERROR(backend->Finish(view, *options.timeout));
  return backend;
}

}  // namespace mori::queue
