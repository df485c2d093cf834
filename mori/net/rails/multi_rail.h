// A connection over rails, beside a socket. Puts, gets and stores go from memory to memory, and the
// peer's processor does nothing for them. Atomics take the socket, since a NIC's are not atomic
// with a GPU's or a CPU's, and so none is ever repeated.
//
// *Order.* Ops are issued in order. A store goes right behind earlier puts only if those are on its
// own rail, that rail is ordered, and their memory needs no flush. Otherwise it waits until they
// have completed, and a get behind them has too. So that stores share
// such waits, the puts that are queued behind them go first.
//
// *Failover.* When a rail fails, the peer destroys its end, and the ops that had not completed go
// again by the socket. Those that the peer may have acted on must not, so each run of stores is
// between two *markers*: puts that note in the peer's memory how far the rail has got. If only the
// first has arrived, flags go again, and a run that has more than flags is in doubt and is refused.
#pragma once

#include <array>

#include "mori/net/rails/keys.h"
#include "mori/net/rails/rail_set.h"
#include "mori/verbs/internal/fifo.h"

namespace mori::net {

class MultiRail final : public Connection {
 public:
  MultiRail(Loop& loop, const ConnectionOptions& options);
  ~MultiRail() override;

  void Start(std::unique_ptr<Socket> socket) override { context_.socket.Start(std::move(socket)); }
  void Post(const Op& op) override;
  void Push(int64_t slice) override;
  bool has_unsent() const override { return !waiting_.empty() || context_.socket.has_unsent(); }
  void Watch(Poller& poller) override;
  absl::StatusOr<Pace> Progress(int64_t slice) override;
  void Release(uint64_t tag) override;
  bool Uses(uint64_t tag) const override;
  bool CanLetGo() override;
  void Offer(Region& region) override { keys_.Offer(region); }
  void Withdraw(const Region& region) override;
  bool Uses(const Region& region) const override;
  absl::StatusOr<bool> Ready() override { return rails_.Ready(); }
  absl::Status CheckOneSided(RemoteAddress remote) override;

 private:
  // The most entries under way. Each has a cell: registered memory for a short put or get.
  static constexpr size_t kCells = 1024;
  static constexpr int64_t kCellBytes = 64;

  // A client's op, or a step of the connection's own.
  struct Entry {
    enum class Role : uint8_t { kOp, kFlush, kMarker, kReturn };

    Op op;
    Role role = Role::kOp;
    bool is_settled = false;   // it needs nothing more, or only what `on_socket` says
    bool is_released = false;  // its local memory must not be used again
    bool is_grouped = false;
    uint64_t counts = 1;  // how many of the client's ops are complete once it is
    uint64_t serial = 0;  // counts the entries as they are issued
    // It is done once the rail has completed this request, and the socket this op.
    ActiveRail* rail = nullptr;
    uint64_t on_rail = 0;
    uint64_t on_socket = 0;
    // If a NIC cannot reach its local memory, `op` has a cell or a slot instead. A get's bytes then
    // go on to `destination`.
    bool is_bounced = false;
    Staging* staging = nullptr;
    char* slot = nullptr;
    uint64_t ticket = 0;
    char* destination = nullptr;
    const Region* own_region = nullptr;
    std::array<char, kMaxInlineBytes> inline_bytes;
  };

  // What a rail's next request has to heed.
  struct Order {
    // The last write that no get has followed, and whether such writes have data for a later
    // signal.
    std::shared_ptr<const OfferedRegion> unflushed;
    int64_t unflushed_offset = 0;
    bool has_data = false;
    uint64_t last_get = 0;
    uint64_t last_data = 0;
    bool is_in_run = false;    // its last request is a store
    bool is_in_doubt = false;  // a marker has opened that run
  };

  // Where an op's bytes are at the peer, and the rail to take.
  struct Route {
    enum class Kind : uint8_t { kWait, kSocket, kRail };

    Kind kind{};
    ActiveRail* rail = nullptr;
    std::shared_ptr<const OfferedRegion> region = nullptr;
  };

  // Issuing, in issue.cc. The methods that give a bool say whether they are done, or have to wait.
  void IssueAll();
  bool Issue(Entry& entry);
  bool IssueToSocket(Entry& entry);
  bool IssueToRail(Entry& entry, const Route& route);
  Route RouteOf(const Op& op);
  Route ChooseRail(const Op& op, std::shared_ptr<const OfferedRegion> region);
  bool Bounce(Entry& entry, ActiveRail& rail);
  void PutDataFirst();
  bool MayStore(const Op& store, ActiveRail& rail, const OfferedRegion& region);
  bool Flush(ActiveRail& rail);
  bool FlushAll();
  bool SettleRails(const ActiveRail* except);
  uint64_t QuietSocket();
  void Mark(ActiveRail& rail, bool opens_run);
  void Request(Entry entry, ActiveRail& rail, const RemoteKey& key, int64_t offset);
  void Admit(Entry entry);
  char* NextCell() { return cells_.region().data() + next_serial_ % kCells * kCellBytes; }
  Order& OrderOf(const ActiveRail& rail);

  // Completing, and failover.
  absl::Status TakeMessage(absl::string_view bytes);
  void Replay(ActiveRail& rail, ActiveRail::Fence fence);
  void Refuse(Entry& entry, Verdict verdict);
  bool Retire();
  bool Finish(Entry& entry);
  void ReleaseThose(absl::FunctionRef<bool(const Entry&)> matches);
  bool AnyIsOnANic(absl::FunctionRef<bool(const Entry&)> matches) const;

  Loop& loop_;
  RailContext context_;
  OwnPages cells_{kCells * kCellBytes, RdmaAccess::kLocal};
  Keys keys_{context_};
  RailSet rails_{context_};    // after the memory that its NICs use
  std::vector<Order> orders_;  // by the rail's number
  absl::Status status_;

  verbs::Fifo<Entry> waiting_;
  int64_t waiting_bytes_ = 0;
  verbs::Fifo<Entry> issued_;
  uint64_t next_serial_ = 1;
  int slots_ = 0;
  bool has_moved_ = false;
  bool has_refused_ = false;
  bool stores_wait_ = false;  // whether one has had to
  std::vector<Entry> group_;
  bool has_warned_ = false;
  std::optional<Deadline> without_rails_;  // when the patience for rails ends

  // The socket's last op that a signal on a rail must follow, and its last kQuiet.
  uint64_t last_on_socket_ = 0;
  uint64_t last_quiet_ = 0;

  // The rail of the last op, what that was chosen for, and how many more bytes it gets.
  ActiveRail* current_ = nullptr;
  Device* current_gpu_ = context_.options.gpu;
  NicSet current_nearest_;
  int64_t current_bytes_ = 0;
};

}  // namespace mori::net
