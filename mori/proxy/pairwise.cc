// Each rank calls its peers in turn and fetches its bytes, while a thread answers their calls. A
// caller names itself by its credential, and so sends nothing but the proof.
#include "mori/proxy/pairwise.h"

#include <atomic>
#include <list>

#include "absl/strings/numbers.h"
#include "mori/base/gate.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"

namespace mori::proxy {
namespace {

std::string SecretOfPair(const Group& group, int caller, int listener) {
  return DeriveSecret(group.secret(), absl::StrCat("pairwise ", caller, " ", listener));
}

// Answers the peers' calls for as long as it lives.
class PairwiseListener {
 public:
  PairwiseListener() = default;
  PairwiseListener(const PairwiseListener&) = delete;
  PairwiseListener& operator=(const PairwiseListener&) = delete;
  ~PairwiseListener() {
    stops_ = true;
    if (thread_.joinable()) thread_.join();
  }

  // Returns the address to call. `group` and `outgoing` must outlive this object.
  absl::StatusOr<std::string> Start(const Group& group, const BytesByPeer& outgoing) {
    MORI_ASSIGN_OR_RETURN(Fd socket, ListenTcp({group.host(), 0}));
    MORI_ASSIGN_OR_RETURN(const uint16_t port, PortOf(socket));
    outgoing_ = &outgoing;
    gate_.emplace(std::move(socket), [this, &group](const std::string& name) {
      const auto entry = Find(name);
      return entry == outgoing_->end()
                 ? std::nullopt
                 : std::optional(SecretOfPair(group, entry->first, group.rank()));
    });
    MORI_ASSIGN_OR_RETURN(thread_, StartThread("mori-pairwise", [this] { Serve(); }));
    return Address{group.host(), port}.ToString();
  }

 private:
  BytesByPeer::const_iterator Find(const std::string& name) const {
    int peer = 0;
    return absl::SimpleAtoi(name, &peer) ? outgoing_->find(peer) : outgoing_->end();
  }

  void Serve() {
    constexpr int kPollMilliseconds = 2;
    std::list<MessageSocket> answered;
    while (!stops_) {
      std::vector<pollfd> entries;
      // Without a descriptor for it, a caller waits in the backlog, and the listener stays
      // readable.
      if (absl::StatusOr<std::vector<Gate::Admitted>> callers = gate_->Admit(); callers.ok()) {
        for (Gate::Admitted& caller : *callers)
          answered.emplace_back(std::move(caller.socket)).Send({Find(caller.name)->second});
        gate_->AddPollEntries(entries);
      }
      for (MessageSocket& socket : answered) socket.Flush();
      answered.remove_if([](const MessageSocket& socket) { return socket.flushed(); });
      for (const MessageSocket& socket : answered) entries.push_back(socket.PollEntry());
      poll(entries.data(), entries.size(), kPollMilliseconds);
    }
  }

  const BytesByPeer* outgoing_ = nullptr;
  std::optional<Gate> gate_;
  std::atomic<bool> stops_ = false;
  std::thread thread_;
};

absl::StatusOr<std::string> FetchFrom(const Group& group, int peer, absl::string_view address,
                                      Deadline deadline) {
  MORI_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  MORI_ASSIGN_OR_RETURN(Fd connected, ConnectTcp(parsed, deadline));
  MessageSocket socket(std::move(connected));
  MORI_RETURN_IF_ERROR(Prove(
      socket, {SecretOfPair(group, group.rank(), peer), absl::StrCat(group.rank())}, deadline));
  MORI_ASSIGN_OR_RETURN(Message message, socket.Await(deadline));
  return std::move(message.bytes);
}

absl::StatusOr<BytesByPeer> FetchFromAll(const Group& group, const BytesByPeer& peers,
                                         const std::vector<Payload>& addresses) {
  // The rest of the time is for telling the ranks that wait for this one.
  const Deadline deadline(group.timeout() / 2);
  BytesByPeer incoming;
  // Each rank starts after itself, so that no listener gets all calls at once.
  for (int step = 1; step < group.size(); ++step) {
    const int peer = (group.rank() + step) % group.size();
    if (!peers.contains(peer)) continue;
    MORI_RETURN_IF_ERROR(group.status());
    absl::StatusOr<std::string> bytes = FetchFrom(group, peer, addresses[peer].bytes, deadline);
    if (absl::IsResourceExhausted(bytes.status())) return bytes.status();
    if (!bytes.ok()) {
      return LostRank(peer, absl::StrCat("cannot be reached from rank ", group.rank(), ": ",
                                         bytes.status().message()))
          .ToStatus();
    }
    incoming.emplace(peer, *std::move(bytes));
  }
  return incoming;
}

}  // namespace

absl::StatusOr<BytesByPeer> SwapWithPeers(Group& group, absl::string_view operation,
                                          const absl::StatusOr<BytesByPeer>& outgoing) {
  PairwiseListener listener;
  const absl::StatusOr<std::string> address =
      outgoing.ok() ? listener.Start(group, *outgoing) : outgoing.status();
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> addresses,
                        group.AllGather(operation, {}, address.status(), {address.value_or("")}));
  absl::StatusOr<BytesByPeer> incoming = FetchFromAll(group, *outgoing, addresses);
  // No rank stops listening before all have what they need.
  MORI_RETURN_IF_ERROR(group.AllGather(operation, {}, incoming.status()).status());
  return incoming;
}

}  // namespace mori::proxy
