// NICs in software, between the threads of one process. They take all the liberties that mori/net
// allows a transport, and they can fail.
#pragma once

#include <functional>
#include <memory>

#include "mori/net/nic.h"

namespace mori::testing {

struct SoftNetworkOptions {
  int nics = 2;  // of each machine
  // If set, requests take effect in any order, as on EFA. If not, they are ordered as on verbs: a
  // put completes before its bytes are in memory, each memory takes its writes in its own time, and
  // a word overtakes the data in a GPU that does not order a NIC's writes.
  bool shuffles = false;
  bool isolated = false;      // NIC i reaches only NIC i
  bool refuses_gpus = false;  // GPU memory cannot be registered
  // How far a machine's NIC is from some memory. By default all are equally near.
  std::function<int(int machine, int nic, Device* gpu)> distance = {};
  uint32_t seed = 1;
};

// Thread-safe.
class SoftNetwork {
 public:
  struct Counts {
    int64_t bytes = 0;  // that have crossed
    int64_t requests = 0;
    int64_t chains = 0;
    int64_t registrations = 0;
    int64_t most_in_flight = 0;  // the most bytes that a rail has had posted
  };

  explicit SoftNetwork(SoftNetworkOptions options = {});

  net::Nics Open(int machine) const;

  // Takes NIC `nic` of all machines down or up.
  void SetDown(int nic, bool down) const;
  // From now on, a rail fails after about this many requests. Zero is never.
  void FailRailsEvery(int requests) const;
  // Loses all acks until a rail has carried a word that has `value`, and then fails that rail.
  void FailRailAfterWord(uint64_t value) const;

  Counts CountsOf(int machine, int nic) const;
  int64_t failures() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace mori::testing
