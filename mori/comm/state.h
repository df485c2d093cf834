// What a communicator shares with the plans made on it. It joins the hosts' group to the kernels'
// ChannelContext, so that a failure on either side reaches the other.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "mori/base/counters.h"
#include "mori/base/fork.h"
#include "mori/bootstrap/group.h"
#include "mori/channel/context.h"
#include "mori/channel/topology.h"
#include "mori/comm/departures.h"
#include "mori/comm/gpu_survey.h"
#include "mori/comm/options.h"
#include "mori/comm/registrar.h"
#include "mori/device/device.h"
#include "mori/memory/catalog.h"
#include "mori/memory/symmetric_memory.h"

namespace mori {

namespace proxy {
class DirectLinks;
class Proxy;
}  // namespace proxy
class Regrouping;
class Tracer;
class Track;

class CommunicatorState final : private Group::Observer {
 public:
  // Collective. Connects the ranks into a group, in which this rank is on the given island.
  using Connect = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Group>>(const std::string&)>;

  // Collective. `options` has its defaults filled in.
  static absl::StatusOr<std::shared_ptr<CommunicatorState>> Create(
      Connect connect, const CommunicatorOptions& options);
  ~CommunicatorState() override;
  void Close();

  // The options for a communicator that is made from this one.
  CommunicatorOptions Inherited() const;

  Group& group() const { return *group_; }
  Device& device() const { return device_; }
  const ChannelContext& context() const { return context_; }
  Catalog& catalog() { return catalog_; }
  Registrar& registrar() { return registrar_; }

  bool all_mapped() const { return proxy_ == nullptr; }
  // Requires !all_mapped().
  proxy::Proxy& proxy() const { return *proxy_; }
  // The host's copy of the topology. It is empty if all_mapped().
  Topology topology() const;

  // Gives `memory` its key, and lets other nodes reach it while it lives. All ranks add the same
  // sizes in the same order, and then meet before any of them uses it.
  void Add(const SymmetricMemory& memory);
  // Says that the words which kernels store in an allocation are all flags with one writer, which
  // may be stored again after a rail has failed.
  void NoteOnlyFlags(const SymmetricMemory& memory);
  // Collective. To be called after an allocation has been added or, if `added` is empty, freed.
  absl::Status TellOtherNodes(const SymmetricMemory& added);
  // Collective. Direct queues, if there are any, start out only along the rails. This adds one to
  // each other rank on another node, for a client whose kernels may reach any.
  absl::Status ConnectAllDirectQueues();

  // How many blocks this rank can have running while the ranks that share its GPU have as many.
  int resident_blocks() const { return resident_blocks_; }
  bool spans_gpus() const { return gpus_.spans_gpus; }
  // Whether this rank's atomics are known to be atomic on all the GPUs of its node.
  bool has_peer_atomics() const { return gpus_.has_atomics; }
  // Why the GPUs of this rank's machine count as several nodes. Empty if they do not.
  const std::string& no_peer_access() const { return options_.no_peer_access; }
  // Takes over the resident_blocks() of the communicator that this one was split from, whose other
  // ranks still share the GPU. Only before this one is used.
  void KeepShareOf(const CommunicatorState& whole) { resident_blocks_ = whole.resident_blocks_; }

  // Fails in a forked child, where the state is a copy without its threads, descriptors and shared
  // memory.
  absl::Status CheckOrigin() const { return origin_.Check("a communicator"); }
  // In a forked child, gives up `owner` without destroying anything, and returns true.
  template <class T>
  bool AbandonIfForked(std::shared_ptr<T>& owner) const {
    if (!origin_.inherited()) return false;
    static auto* const kAbandoned = new std::vector<std::shared_ptr<void>>;
    kAbandoned->push_back(std::move(owner));
    return true;
  }

  // Set when the ranks begin to regroup, and cleared only if they can try that again.
  std::atomic<bool>& shrinking() { return shrinking_; }
  // Only the thread that has set shrinking() may call regrouping().
  Regrouping& regrouping();
  Departures& departures() { return departures_; }

  // Counts an operation that the host does in a kernel's place.
  void Count(int peer, int64_t bytes);
  absl::StatusOr<PeerCounters> ReadCounters(int peer);
  // Whether the communicator's calls need the kernels that run on a NetWorker.
  bool needs_internode_kernels() const {
    return !all_mapped() || (tracer_ != nullptr && device_.info().kind != DeviceKind::kCpu);
  }
  // This rank's track in the trace. Null without MORI_TRACE.
  Track* track() const;

  // The check that calls make: whether what has run so far is good.
  absl::Status Check();
  // The check for a program that asks. Unlike Check(), it also reports a rank that has ended and
  // that no call has missed.
  absl::Status CheckRanks();
  void Abort();
  void SetTimeout(absl::Duration timeout);

 private:
  struct HostCounters {
    std::atomic<int64_t> operations = 0;
    std::atomic<int64_t> bytes = 0;
  };

  CommunicatorState(std::unique_ptr<Group> group, const CommunicatorOptions& options);
  // The part of set-up that needs no other rank.
  absl::Status Prepare();
  // Collective. Surveys the GPUs, and connects again if some of a node cannot map each other. Those
  // then count as nodes of their own, whose data the proxy takes through host memory.
  absl::Status FindNodes(Connect connect);

  std::optional<int> Poll() override;
  void OnFailure(const RankError& error) override;
  void OnLeft(int rank, bool ended) override;
  void OnDrained(int rank) override;
  void PollDepartures();
  uint64_t TicksOf(absl::Duration time) const;
  absl::Status Failure();
  void ReportFault();
  void ReportLateness(int rank, CallName call);

  std::unique_ptr<Group> group_;
  CommunicatorOptions options_;
  Device& device_;
  const Origin origin_;
  Departures departures_;
  Memory health_;
  std::unique_ptr<Tracer> tracer_;
  std::vector<HostCounters> host_counters_;
  SymmetricMemory control_;
  ChannelContext context_;
  std::shared_ptr<proxy::DirectLinks> direct_;  // null without direct queues
  std::shared_ptr<proxy::Proxy> proxy_;
  Catalog catalog_;
  Registrar registrar_;  // after the memory that its thread uses
  int resident_blocks_ = 0;
  GpuSurvey gpus_;
  std::atomic<bool> shrinking_ = false;
  std::unique_ptr<Regrouping> regrouping_;
};

}  // namespace mori
