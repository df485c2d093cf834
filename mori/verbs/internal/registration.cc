#include "mori/verbs/internal/registration.h"

#include <sys/mman.h>

#include "absl/functional/function_ref.h"
#include "mori/device/device.h"
#include "mori/verbs/internal/address_map.h"

namespace mori::verbs {
namespace {

// Some NICs register less at once than they claim, but all take this much.
constexpr int64_t kSafeChunkBytes = int64_t{1} << 30;

using RegisterChunk = absl::FunctionRef<ibv_mr*(int64_t offset, int64_t bytes)>;
using RegisterWithFlags = absl::FunctionRef<ibv_mr*(int64_t offset, int64_t bytes, int flags)>;

int FlagsOf(RdmaAccess access, const Domain& domain) {
  if (access == RdmaAccess::kReadOnly) return IBV_ACCESS_REMOTE_READ;
  if (access == RdmaAccess::kLocal) return IBV_ACCESS_LOCAL_WRITE;
  return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
         (domain.info.has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

// Registers `block` in chunks of at most `most` bytes. Returns zero, or an errno with nothing
// registered.
int RegisterChunks(Registration& registration, KeyedRange& block, int64_t most,
                   RegisterChunk verb) {
  block.chunk_bytes = std::max<int64_t>(most / KeyedRange::kPageBytes, 1) * KeyedRange::kPageBytes;
  for (int64_t offset = 0; offset < block.bytes;) {
    const int64_t room = block.chunk_bytes - (block.lead() + offset) % block.chunk_bytes;
    const int64_t bytes = std::min(room, block.bytes - offset);
    ibv_mr* const chunk = verb(offset, bytes);
    if (chunk == nullptr) {
      const int error = errno == 0 ? EIO : errno;
      registration.Release().IgnoreError();
      const bool too_large = bytes > kSafeChunkBytes && (error == EINVAL || error == ENOMEM);
      return too_large ? RegisterChunks(registration, block, kSafeChunkBytes, verb) : error;
    }
    registration.chunks.push_back(chunk);
    offset += bytes;
  }
  return 0;
}

class RegionBuilder {
 public:
  RegionBuilder(Registration& registration, KeyedRange& block, const RdmaRegionOptions& options)
      : registration_(registration),
        domain_(*registration.domain),
        block_(block),
        flags_(FlagsOf(options.access, domain_)),
        relaxed_(options.relaxed_ordering) {}

  absl::Status Host() {
    const int error = ByAddress();
    if (error != EFAULT) return error == 0 ? absl::OkStatus() : VerbsError(Doing(), error);
    return InvalidArgument(Doing(),
                           ": they are not all mapped, or are constant and need read-only access, "
                           "or are on a GPU that the options do not name");
  }

  absl::Status Gpu(Device& device) {
    registration_.kind = RdmaMemoryKind::kDmaBuf;
    const absl::Status by_dma_buf = ByDmaBuf(device);
    if (by_dma_buf.ok()) return absl::OkStatus();
    registration_.kind = RdmaMemoryKind::kPeerMemory;
    const int error = ByAddress();
    if (error == 0) return absl::OkStatus();
    const absl::Status by_peer_memory = VerbsError("as peer memory", error);
    if (absl::IsResourceExhausted(by_peer_memory)) return Annotate(by_peer_memory, Doing());
    return absl::UnimplementedError(absl::StrCat(
        domain_.info.name, " cannot reach the memory of ", device.name(),
        ", so stage it through host memory (", by_dma_buf.message(), "; ", by_peer_memory.message(),
        "). A direct path needs a GPU driver with dma-buf, or its peer-memory module"));
  }

 private:
  std::string Doing() const {
    return absl::StrCat("registering ", block_.bytes, " bytes with ", domain_.info.name);
  }

  int Chunks(RegisterWithFlags verb) {
    const auto with = [&](int flags) {
      return RegisterChunks(
          registration_, block_, domain_.info.max_region_bytes,
          [&](int64_t offset, int64_t bytes) { return verb(offset, bytes, flags); });
    };
    // Most providers that lack relaxed ordering ignore the flag, and the others refuse it.
    if (relaxed_ && with(flags_ | IBV_ACCESS_RELAXED_ORDERING) == 0) return 0;
    return with(flags_);
  }

  int ByAddress() {
    return Chunks([&](int64_t offset, int64_t bytes, int flags) {
      const uint64_t address = block_.address + offset;
      void* const data = reinterpret_cast<void*>(address);
      // Optional flags are for ibv_reg_mr_iova2() alone.
      return (flags & IBV_ACCESS_RELAXED_ORDERING) == 0
                 ? domain_.library.reg_mr(domain_.pd.get(), data, bytes, flags)
                 : domain_.library.reg_mr_iova2(domain_.pd.get(), data, bytes, address, flags);
    });
  }

  absl::Status ByDmaBuf(Device& device) {
    if (domain_.library.reg_dmabuf_mr == nullptr)
      return absl::UnimplementedError("this rdma-core takes no dma-buf");
    MORI_ASSIGN_OR_RETURN(
        const DmaBuf buffer,
        device.ExportDmaBuf(reinterpret_cast<void*>(block_.address), block_.bytes));
    const int error = Chunks([&](int64_t offset, int64_t bytes, int flags) {
      return domain_.library.reg_dmabuf_mr(domain_.pd.get(), buffer.offset + offset, bytes,
                                           block_.address + offset, buffer.fd.get(), flags);
    });
    return error == 0 ? absl::OkStatus() : VerbsError("as a dma-buf", error);
  }

  Registration& registration_;
  const Domain& domain_;
  KeyedRange& block_;
  int flags_;
  bool relaxed_;
};

absl::StatusOr<AddressMap::Ptr> MapOf(KeyedRange block, const Registration& registration,
                                      uint32_t ibv_mr::* key, Rights rights, const Domain* domain) {
  for (const ibv_mr* chunk : registration.chunks) block.keys.push_back(chunk->*key);
  const Run whole{.bytes = block.bytes};
  return AddressMap::Make({std::move(block)}, {whole}, 1, rights, domain);
}

}  // namespace

absl::StatusOr<std::shared_ptr<char>> AllocatePages(int64_t bytes) {
  void* const pages =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return SystemError(absl::StrCat("allocating ", bytes, " bytes"));
  // A forked child that did not get the pages may have other memory in their place.
  return LeftToParent(std::shared_ptr<char>(static_cast<char*>(pages),
                                            [bytes](char* data) { munmap(data, bytes); }));
}

absl::StatusOr<RdmaMemoryRegion> Registration::Register(const std::shared_ptr<const Domain>& domain,
                                                        const void* data, int64_t bytes,
                                                        const RdmaRegionOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, int64_t{1} << 56));
  MORI_RETURN_IF_ERROR(CheckRange("access", static_cast<int>(options.access), 0, 2));
  if (data == nullptr && bytes > 0) return InvalidArgument("data is null");
  auto registration = std::make_shared<Registration>();
  registration->domain = domain;
  KeyedRange block{.address = reinterpret_cast<uintptr_t>(data), .bytes = bytes};
  RegionBuilder registrar(*registration, block, options);
  const bool on_gpu = options.device != nullptr && options.device->info().kind != DeviceKind::kCpu;
  MORI_RETURN_IF_ERROR(on_gpu && bytes > 0 ? registrar.Gpu(*options.device) : registrar.Host());

  const Rights own{true, options.access != RdmaAccess::kReadOnly};
  const Rights peers{options.access != RdmaAccess::kLocal,
                     options.access == RdmaAccess::kReadWrite};
  RdmaMemoryRegion region;
  MORI_ASSIGN_OR_RETURN(region.local_,
                        MapOf(block, *registration, &ibv_mr::lkey, own, domain.get()));
  MORI_ASSIGN_OR_RETURN(region.remote_, MapOf(block, *registration, &ibv_mr::rkey, peers, nullptr));
  region.registrations_ = {std::move(registration)};
  return region;
}

absl::Status Registration::Deregister(const Domain& domain, RdmaMemoryRegion& region) {
  if (region.local_ == nullptr) return absl::OkStatus();
  if (region.local_->domain() != &domain)
    return InvalidArgument("the region is of another device context");
  if (region.is_layout_)
    return InvalidArgument("a layout has no registration of its own; destroy it instead");
  if (region.registrations_[0].use_count() > 1)
    return absl::FailedPreconditionError("a layout still uses the region; destroy that first");
  MORI_RETURN_IF_ERROR(region.registrations_[0]->Release());
  region = {};
  return absl::OkStatus();
}

absl::Status Registration::Release() {
  if (!chunks.empty() && domain->origin.inherited()) return absl::OkStatus();
  for (; !chunks.empty(); chunks.pop_back()) {
    if (const int error = domain->library.dereg_mr(chunks.back()); error != 0)
      return VerbsError("deregistering memory", error);
  }
  return absl::OkStatus();
}

}  // namespace mori::verbs
