// libfabric's objects for one port: its endpoints, their completion queue, and registered memory.
#pragma once

#include <rdma/fi_endpoint.h>

#include <map>
#include <span>

#include "mori/net/fabric/format.h"
#include "mori/net/fabric/ports.h"

namespace mori::net::fabric {

// Not thread-safe.
class Endpoint {
 public:
  fid_ep* get() const { return endpoint_.get(); }
  const Handle& handle() const { return handle_; }

  // Makes a peer's endpoint known, until as many calls of Forget(). EFA needs that at both ends.
  absl::StatusOr<fi_addr_t> Meet(const std::string& name);
  void Forget(const std::string& name);

 private:
  friend class SharedDomain;
  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    int uses = 0;
  };

  Endpoint() = default;

  Owned<fid_av> addresses_;  // older EFA providers let no two endpoints share them
  Owned<fid_ep> endpoint_;
  Handle handle_;
  std::map<std::string, Peer> peers_;
};

struct Pinned : Registration {
  std::string Key() const override { return key.Serialize(); }

  Owned<fid_mr> registration;
  char* data = nullptr;
  fabric::Key key;
};

// Thread-safe. It must outlive what it has made.
class SharedDomain {
 public:
  static absl::StatusOr<std::unique_ptr<SharedDomain>> Open(Port port);

  const Library& library() const { return *port_.library; }
  fid_cq* queue() const { return queue_.get(); }
  // Whether the processor copies what peers put. It then finishes a put that it has begun even if
  // the memory has been deregistered since, unless the endpoint has been closed.
  bool is_emulated() const { return is_emulated_; }
  // Whether peers can reach registered memory through target() only.
  bool binds_memory() const { return (port_.info->domain_attr->mr_mode & FI_MR_ENDPOINT) != 0; }
  // An endpoint for passive ends to share, which an emulated domain does not have.
  Endpoint* target() const { return target_.get(); }
  // What gets ready when the queue needs a read, or -1 if the provider has nothing of the kind.
  int wait_fd() const { return wait_fd_; }
  // Whether it is safe to sleep on wait_fd().
  bool MaySleep() const;
  // Logs the errors that belong to no request.
  void LogEvents() const;

  absl::StatusOr<std::unique_ptr<Endpoint>> NewEndpoint() const;
  absl::StatusOr<uint64_t> RandomKey() const;
  // A provider that chooses its keys ignores `key`. If that is taken, the error is kAlreadyExists.
  absl::Status Register(std::span<char> memory, Device* gpu, RdmaAccess access, uint64_t key,
                        Pinned& pinned) const;

 private:
  explicit SharedDomain(Port port) : port_(std::move(port)) {}

  absl::Status OpenQueues();
  absl::Status Examine();
  absl::StatusOr<std::unique_ptr<Endpoint>> NewEndpoint(bool& avoids_cuda) const;
  absl::Status Pin(const fi_mr_attr& attributes, uint64_t flags, Pinned& pinned) const;
  absl::Status PinGpuMemory(fi_mr_attr attributes, Device& gpu, Pinned& pinned) const;

  const Port port_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_eq> events_;
  Owned<fid_cq> queue_;
  std::unique_ptr<Endpoint> target_;
  int wait_fd_ = -1;
  bool is_emulated_ = false;
  bool avoids_cuda_ = false;  // whether the provider has agreed to move data without CUDA's calls
};

}  // namespace mori::net::fabric
