#include "mori/net/fabric/domain.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>

#include <cstring>

#include "absl/strings/escaping.h"
#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/device/gpu_driver.h"
#include "mori/net/op.h"
#include "mori/verbs/internal/library.h"

namespace mori::net::fabric {
namespace {

// What a provider does not know keeps the value `otherwise`.
template <class T>
T OptionOf(const Endpoint& endpoint, int name, T otherwise) {
  T value{};
  size_t bytes = sizeof(value);
  const int result = fi_getopt(&endpoint.get()->fid, FI_OPT_ENDPOINT, name, &value, &bytes);
  return result == 0 ? value : otherwise;
}

bool Forbid(const Endpoint& endpoint, int name) {
  const bool permitted = false;
  return fi_setopt(&endpoint.get()->fid, FI_OPT_ENDPOINT, name, &permitted, sizeof(permitted)) == 0;
}

uint64_t RightsOf(RdmaAccess access) {
  // EFA lets its NIC write locally only with FI_RECV.
  constexpr uint64_t kSource = FI_WRITE | FI_SEND;
  constexpr uint64_t kLocal = kSource | FI_READ | FI_RECV;
  if (access == RdmaAccess::kReadOnly) return kSource | FI_REMOTE_READ;
  return access == RdmaAccess::kLocal ? kLocal : kLocal | FI_REMOTE_READ | FI_REMOTE_WRITE;
}

// AWS's plug-in for NCCL gives the first three generations of EFA no dma-buf.
bool PrefersPeerMemory(const fi_info& info) {
  const fi_device_attr* const device = info.nic == nullptr ? nullptr : info.nic->device_attr;
  const absl::string_view id = device && device->device_id ? device->device_id : "";
  return id == "0xefa0" || id == "0xefa1" || id == "0xefa2";
}

// A provider asks CUDA about the memory that it registers, which fails unless a GPU is current.
std::unique_ptr<gpu::Scope> MakeCurrent(const Device& device) {
  if (device.info().kind != DeviceKind::kCuda) return nullptr;
  gpu::Context context{gpu::DriverApi::Get(DeviceKind::kCuda).value_or(nullptr),
                       device.info().ordinal};
  if (context.driver == nullptr ||
      context.driver->cuda_retain_context(&context.cuda_context, context.ordinal) != 0) {
    return nullptr;
  }
  return std::make_unique<gpu::Scope>(context);
}

bool SpansSegments(Device& gpu, const Pinned& memory) {
  const absl::StatusOr<SegmentList> first = gpu.ExportSegments(memory.data, 1);
  return first.ok() && first->offset + memory.key.bytes > first->segment_bytes;
}

}  // namespace

absl::StatusOr<fi_addr_t> Endpoint::Meet(const std::string& name) {
  Peer& peer = peers_[name];
  if (peer.uses == 0 &&
      fi_av_insert(addresses_.get(), name.data(), 1, &peer.address, 0, nullptr) != 1) {
    peers_.erase(name);
    return absl::UnavailableError("libfabric refuses the peer's address");
  }
  ++peer.uses;
  return peer.address;
}

void Endpoint::Forget(const std::string& name) {
  const auto peer = peers_.find(name);
  if (peer == peers_.end() || --peer->second.uses > 0) return;
  fi_av_remove(addresses_.get(), &peer->second.address, 1, 0);
  peers_.erase(peer);
}

absl::StatusOr<std::unique_ptr<SharedDomain>> SharedDomain::Open(Port port) {
  if (port.provider == Provider::kEfa) {
    // Without that, the provider aborts a process that forks under an older kernel.
    if (const auto rdma_core = verbs::Library::Get(); rdma_core.ok())
      verbs::PrepareForFork(**rdma_core);
  }
  std::unique_ptr<SharedDomain> domain(new SharedDomain(std::move(port)));
  MORI_RETURN_IF_ERROR(domain->OpenQueues());
  MORI_RETURN_IF_ERROR(domain->Examine());
  return domain;
}

absl::Status SharedDomain::OpenQueues() {
  fi_info* const info = port_.info.get();
  MORI_RETURN_IF_ERROR(library().Make(fabric_, "opening a fabric", [&](fid_fabric** made) {
    return library().fabric(info->fabric_attr, made, nullptr);
  }));
  MORI_RETURN_IF_ERROR(library().Make(domain_, "opening a domain", [&](fid_domain** made) {
    return fi_domain(fabric_.get(), info, made, nullptr);
  }));
  // EFA's provider aborts if it has no such queue for an error.
  if (port_.provider == Provider::kEfa) {
    MORI_RETURN_IF_ERROR(library().Make(events_, "opening an event queue", [&](fid_eq** made) {
      fi_eq_attr attributes{};
      return fi_eq_open(fabric_.get(), &attributes, made, nullptr);
    }));
  }
  const auto open_queue = [&](fi_wait_obj waiting) {
    return library().Make(queue_, "opening a completion queue", [&](fid_cq** made) {
      fi_cq_attr attributes{};
      attributes.format = FI_CQ_FORMAT_CONTEXT;
      attributes.wait_obj = waiting;
      return fi_cq_open(domain_.get(), &attributes, made, nullptr);
    });
  };
  // Only the latest versions of efa and cxi have a descriptor, and a NIC's RDMA hardly needs one.
  if (port_.provider != Provider::kOther || !open_queue(FI_WAIT_FD).ok())
    return open_queue(FI_WAIT_NONE);
  if (fi_control(&queue_->fid, FI_GETWAIT, &wait_fd_) != 0) wait_fd_ = -1;
  return absl::OkStatus();
}

absl::Status SharedDomain::Examine() {
  MORI_ASSIGN_OR_RETURN(target_, NewEndpoint(avoids_cuda_));
  const size_t most = OptionOf(*target_, FI_OPT_MAX_RMA_SIZE, port_.info->ep_attr->max_msg_size);
  if (most < size_t{kMaxOpBytes})
    return absl::UnimplementedError(absl::StrCat("its puts have at most ", most, " bytes"));
  is_emulated_ = port_.provider == Provider::kEfa
                     ? OptionOf(*target_, FI_OPT_EFA_EMULATED_WRITE, true)
                     : port_.provider == Provider::kOther;
  if (is_emulated_) target_.reset();
  return absl::OkStatus();
}

bool SharedDomain::MaySleep() const {
  fid* queue = &queue_->fid;
  return fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN;
}

void SharedDomain::LogEvents() const {
  for (fi_eq_err_entry event{}; events_ && fi_eq_readerr(events_.get(), &event, 0) > 0;
       event = {}) {
    Log(LogLevel::kInfo,
        absl::StrCat(port_.place.device, " reports: ", library().strerror(std::abs(event.err)),
                     " (the provider's error ", event.prov_errno, ")"));
  }
}

absl::StatusOr<std::unique_ptr<Endpoint>> SharedDomain::NewEndpoint() const {
  bool avoids_cuda = false;
  return NewEndpoint(avoids_cuda);
}

absl::StatusOr<std::unique_ptr<Endpoint>> SharedDomain::NewEndpoint(bool& avoids_cuda) const {
  constexpr absl::string_view kDoing = "opening an endpoint";
  std::unique_ptr<Endpoint> endpoint(new Endpoint);
  MORI_RETURN_IF_ERROR(library().Make(endpoint->addresses_, kDoing, [&](fid_av** made) {
    fi_av_attr attributes{};
    attributes.type = FI_AV_TABLE;
    return fi_av_open(domain_.get(), &attributes, made, nullptr);
  }));
  MORI_RETURN_IF_ERROR(library().Make(endpoint->endpoint_, kDoing, [&](fid_ep** made) {
    return fi_endpoint(domain_.get(), port_.info.get(), made, nullptr);
  }));
  fid_ep* const made = endpoint->get();
  // A call to CUDA can wait for a kernel that waits for the network. Shared memory makes such
  // calls. cxi makes them only for a put to a key under 100, and to forbid them it needs GDRCopy.
  avoids_cuda = port_.provider == Provider::kCxi ||
                ((port_.info->caps & FI_HMEM) != 0 && Forbid(*endpoint, FI_OPT_CUDA_API_PERMITTED));
  Forbid(*endpoint, FI_OPT_SHARED_MEMORY_PERMITTED);
  std::string name(FI_PATH_MAX, '\0');
  size_t bytes = name.size();
  int result = fi_ep_bind(made, &queue_->fid, FI_TRANSMIT | FI_RECV);
  if (result == 0) result = fi_ep_bind(made, &endpoint->addresses_->fid, 0);
  if (result == 0 && events_) result = fi_ep_bind(made, &events_->fid, 0);
  if (result == 0) result = fi_enable(made);
  if (result == 0) result = fi_getname(&made->fid, name.data(), &bytes);
  MORI_RETURN_IF_ERROR(library().Check(result, kDoing));
  endpoint->handle_ = {port_.network, name.substr(0, bytes)};
  return endpoint;
}

absl::StatusOr<uint64_t> SharedDomain::RandomKey() const {
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  uint64_t key = 0;
  std::memcpy(&key, absl::HexStringToBytes(token).data(),
              std::min(port_.info->domain_attr->mr_key_size, sizeof(key)));
  return key;
}

absl::Status SharedDomain::Pin(const fi_mr_attr& attributes, uint64_t flags, Pinned& pinned) const {
  const fi_domain_attr& domain = *port_.info->domain_attr;
  const std::string doing =
      absl::StrCat("registering ", pinned.key.bytes, " bytes with ", port_.place.device);
  fid_mr* made = nullptr;
  MORI_RETURN_IF_ERROR(
      library().Check(fi_mr_regattr(domain_.get(), &attributes, flags, &made), doing));
  Owned<fid_mr> registration(made);
  if (binds_memory()) {
    MORI_RETURN_IF_ERROR(library().Check(fi_mr_bind(made, &target_->get()->fid, 0), doing));
    MORI_RETURN_IF_ERROR(library().Check(fi_mr_enable(made), doing));
  }
  pinned.key.key = fi_mr_key(made);
  if (domain.mr_mode & FI_MR_VIRT_ADDR) pinned.key.start = reinterpret_cast<uintptr_t>(pinned.data);
  pinned.registration = std::move(registration);
  return absl::OkStatus();
}

absl::Status SharedDomain::PinGpuMemory(fi_mr_attr attributes, Device& gpu, Pinned& pinned) const {
  const auto refuse = [&](absl::string_view why) {
    return absl::UnimplementedError(
        absl::StrCat(port_.place.device, " cannot reach the memory of ", gpu.name(), ": ", why));
  };
  const bool is_cuda = gpu.info().kind == DeviceKind::kCuda;
  if ((port_.info->caps & FI_HMEM) == 0)
    return refuse(absl::StrCat("this libfabric's ", port_.network, " takes no GPU's memory"));
  if (is_cuda && !avoids_cuda_) return refuse("libfabric lacks CUDA or GPUDirect RDMA");
  const std::unique_ptr<gpu::Scope> current = MakeCurrent(gpu);
  attributes.iface = is_cuda ? FI_HMEM_CUDA : FI_HMEM_ROCR;
  attributes.device.cuda = gpu.info().ordinal;
  const auto by_address = [&] { return Pin(attributes, 0, pinned); };
  // cxi exports a dma-buf by itself, of the segment that has the first byte. Older versions ignore
  // FI_MR_DMABUF, and take its struct for an iovec, which can register no bytes without an error.
  if (port_.provider == Provider::kCxi) {
    return SpansSegments(gpu, pinned)
               ? refuse("it spans several segments, as with PyTorch's expandable_segments")
               : by_address();
  }
  const auto by_dma_buf = [&]() -> absl::Status {
    MORI_ASSIGN_OR_RETURN(const DmaBuf buffer, gpu.ExportDmaBuf(pinned.data, pinned.key.bytes));
    const fi_mr_dmabuf range{buffer.fd.get(), static_cast<uint64_t>(buffer.offset),
                             static_cast<size_t>(pinned.key.bytes), pinned.data - buffer.offset};
    fi_mr_attr exported = attributes;
    exported.dmabuf = &range;
    return Pin(exported, FI_MR_DMABUF, pinned);
  };
  const bool address_first = PrefersPeerMemory(*port_.info);
  const absl::Status first = address_first ? by_address() : by_dma_buf();
  if (first.ok()) return absl::OkStatus();
  const absl::Status second = address_first ? by_dma_buf() : by_address();
  if (second.ok()) return absl::OkStatus();
  return refuse(absl::StrCat(first.message(), "; ", second.message()));
}

absl::Status SharedDomain::Register(std::span<char> memory, Device* gpu, RdmaAccess access,
                                    uint64_t key, Pinned& pinned) const {
  pinned.data = memory.data();
  pinned.key.bytes = std::ssize(memory);
  const iovec range{memory.data(), memory.size()};
  fi_mr_attr attributes{};
  attributes.mr_iov = &range;
  attributes.iov_count = 1;
  attributes.access = RightsOf(access);
  if ((port_.info->domain_attr->mr_mode & FI_MR_PROV_KEY) == 0) attributes.requested_key = key;
  const bool on_gpu = gpu != nullptr && gpu->info().kind != DeviceKind::kCpu;
  return on_gpu ? PinGpuMemory(attributes, *gpu, pinned) : Pin(attributes, 0, pinned);
}

}  // namespace mori::net::fabric
