// What a rank's communicators share to reach other nodes: one loop, one listener, the NICs, the
// table of regions, and the connections. A process has one for each device, or for each of its
// ranks where those are threads.
#pragma once

#include <list>
#include <map>

#include "mori/proxy/connection_manager.h"
#include "mori/proxy/hooks.h"

namespace mori::proxy {

struct RuntimeOptions {
  bool operator==(const RuntimeOptions&) const = default;

  Device* device = nullptr;
  // What tells ranks apart that are threads of one process: their nodes, and their order there.
  std::string node;
  int index = 0;
  std::string host;  // the address at which peers reach it
  std::shared_ptr<const Hooks> hooks;
  Transport transport = Transport::kAuto;
  std::string rdma_devices;
  RdmaSettings rdma;
};

// A region, and what keeps its memory if that is mori's.
struct KeptRegion {
  std::shared_ptr<void> memory;
  std::shared_ptr<net::Region> region;
};

class Runtime final : private net::Task {
 public:
  // One communicator's part in each turn.
  class Client {
   public:
    virtual ~Client() = default;

    // Posts ops, before the connections make progress. Returns whether it has posted any.
    virtual bool Post() = 0;
    virtual void TakeRefusal(const SharedConnection& from, const net::Refusal& refusal) = 0;
    // Acts on the ops that have completed.
    virtual net::Pace Complete(bool has_moved) = 0;
    // Whether the loop must not go to sleep.
    virtual bool has_work() const = 0;
  };
  // An op's tag is twice its communicator's key, and may be one more.
  static uint64_t TagOf(uint32_t key) { return uint64_t{key} * 2; }

  // The process's runtime with these options, which is made if there is none.
  static absl::StatusOr<std::shared_ptr<Runtime>> Of(const RuntimeOptions& options);
  // The secret that a rank of a communicator proves to the runtime that has `id`.
  static std::string SecretFor(const std::string& group_secret, const std::string& id);
  ~Runtime() override;

  const RuntimeAddress& address() const { return address_; }
  net::Loop& loop() const { return *loop_; }
  const net::Nics& nics() const { return nics_; }
  const absl::Status& why_no_nics() const { return why_no_nics_; }
  // Set if the rank's memory goes through staging where a NIC does not reach it.
  Device* gpu() const { return options_.device->info().simt() ? options_.device : nullptr; }

  // The rest needs the loop's lock.

  // A key that no communicator of this runtime has, nor has had for a long time.
  uint32_t NewKey();
  void Add(uint32_t key, Client& client, const std::string& group_secret);
  void Remove(uint32_t key) { members_.erase(key); }

  ConnectionManager& manager() { return *manager_; }
  net::RegionTable& regions() { return regions_; }
  // Withdraws a region that has left the table from all connections, and keeps it while NICs may
  // reach it.
  void Retire(KeptRegion kept);
  bool Uses(const net::Region& region) const;

 private:
  struct Member {
    Client* client;
    std::string secret;
  };

  explicit Runtime(RuntimeOptions options) : options_(std::move(options)) {}

  absl::Status OpenNics();
  absl::Status Start();
  void Watch(net::Poller& poller) override;
  net::Pace Progress(int64_t slice) override;
  net::Pace Drive(SharedConnection& shared, int64_t slice);

  const RuntimeOptions options_;
  RuntimeAddress address_;
  net::Nics nics_;
  absl::Status why_no_nics_;
  std::shared_ptr<net::Loop> loop_;
  uint32_t last_key_ = 0;
  std::map<uint32_t, Member> members_;
  net::RegionTable regions_;
  std::list<KeptRegion> retired_;
  std::optional<ConnectionManager> manager_;
};

}  // namespace mori::proxy
