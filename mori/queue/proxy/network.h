// What the proxies of one context share: a loop, and without verbs the context's regions and NICs.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "mori/net/loop.h"
#include "mori/queue/region.h"

namespace mori::queue {

struct NetworkOptions {
  net::Nics nics = {};
  std::string why_no_nic = {};  // empty if TCP was asked for
  std::vector<int> near_cores = {};
};

class Network : public std::enable_shared_from_this<Network> {
 public:
  // What has ops on the regions. The network calls it with the loop locked.
  class User {
   public:
    // As those of net::Connection.
    virtual void Withdraw(const net::Region& region) = 0;
    virtual bool Uses(const net::Region& region) const = 0;

   protected:
    ~User() = default;
  };

  static absl::StatusOr<std::shared_ptr<Network>> Start(NetworkOptions options = {});

  const NetworkOptions& options() const { return options_; }
  const std::shared_ptr<net::Loop>& loop() const { return loop_; }

  // Thread-safe. Dropping the result waits until nothing reaches the memory.
  absl::StatusOr<QueueRegion> Register(const void* data, int64_t bytes,
                                       const RdmaRegionOptions& options);

  // These need the loop's lock.
  const net::RegionTable& regions() const { return regions_; }
  std::set<User*>& users() { return users_; }

 private:
  Network(NetworkOptions options, std::shared_ptr<net::Loop> loop)
      : options_(std::move(options)), loop_(std::move(loop)) {}

  void Deregister(net::Region& region);

  const NetworkOptions options_;
  const std::shared_ptr<net::Loop> loop_;
  net::RegionTable regions_;
  std::set<User*> users_;
};

}  // namespace mori::queue
