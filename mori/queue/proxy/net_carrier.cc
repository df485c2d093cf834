#include "mori/queue/proxy/net_carrier.h"

#include "mori/base/gate.h"
#include "mori/base/interfaces.h"
#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/proxy/handle.h"
#include "mori/queue/proxy/requester.h"

namespace mori::queue {
namespace {

// There is a connection for each direction, so that a send which waits for its receive holds up
// nothing that goes the other way.
class NetCarrier final : public Carrier, net::Receives, Network::User {
 public:
  NetCarrier(std::shared_ptr<Network> network, const QueueEndpointOptions& options)
      : network_(std::move(network)), device_(*options.on_gpu), timeout_(*options.timeout) {
    const std::scoped_lock lock(loop_);
    network_->users().insert(this);
  }

  ~NetCarrier() override {
    const std::scoped_lock lock(loop_);
    Close();
    network_->users().erase(this);
  }

  absl::Status Listen(const std::string& address) {
    MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
    MORI_ASSIGN_OR_RETURN(const Address wanted, Address::Parse(address));
    MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp(ListeningAddress(wanted)));
    MORI_ASSIGN_OR_RETURN(Address bound, BoundAddress(listener));
    if (IsWildcard(bound.host)) {
      MORI_ASSIGN_OR_RETURN(bound.host, HostForPeers(bound.host, settings.socket_interfaces));
    }
    const net::Nics& nics = network_->options().nics;
    handle_ = {bound.ToString(), NetworkId() + settings.node_id,
               nics.empty() ? Transport::kTcp : nics[0]->info().transport};
    MORI_ASSIGN_OR_RETURN(handle_.token, RandomToken());
    gate_.emplace(std::move(listener), handle_.token, timeout_);
    options_ = {.strictness = net::Strictness::kAll,
                .nics = nics,
                .gpu = device_.info().simt() ? &device_ : nullptr,
                .rdma = settings.rdma,
                .rail = {.must_fence = true}};
    if (settings.transport == handle_.transport) options_.patience_for_rails = timeout_;
    return absl::OkStatus();
  }

  std::string Handle() const override { return handle_.Serialize(); }

  absl::Status Connect(absl::string_view peer) override {
    MORI_ASSIGN_OR_RETURN(const NetHandle handle, NetHandle::Parse(peer));
    const std::string name = absl::StrCat("the endpoint at ", Quoted(handle.address));
    if (handle.transport != handle_.transport) {
      return absl::FailedPreconditionError(absl::StrCat(
          name, " uses ", net::TransportName(handle.transport), ", but this one uses ",
          net::TransportName(handle_.transport), "; give both the same MORI_TRANSPORT"));
    }
    const MutexLock once(connecting_);
    std::unique_lock lock(loop_);
    MORI_RETURN_IF_ERROR(CheckUnconnected());
    lock.unlock();
    absl::StatusOr<std::unique_ptr<net::Socket>> socket = Dial(handle);
    if (!socket.ok()) return Annotate(socket.status(), name);
    const std::string& why_no_nic = network_->options().why_no_nic;
    if (options_.gpu != nullptr && !why_no_nic.empty() && handle.node != handle_.node) {
      WarnOnce({.device = device_.name()},
               absl::StrCat("a GPU's queue reaches another machine by TCP: ", why_no_nic));
    }
    lock.lock();
    MORI_RETURN_IF_ERROR(CheckUnconnected());
    outgoing_.emplace(loop_, network_->regions(), options_);
    outgoing_->connection().Start(*std::move(socket));
    loop_.Nudge();
    const MutexLock naming(mutex_);
    peer_ = name;
    return absl::OkStatus();
  }

  std::string peer() const override {
    const MutexLock lock(mutex_);
    return peer_;
  }

  void Abort() override {
    const std::scoped_lock lock(loop_);
    // A kernel may have seen the peer's last signal before the peer was told that it has landed.
    if (incoming_ != nullptr) incoming_->Progress(net::kShortSlice).IgnoreError();
    Close();
  }

  void Close() override {
    is_closed_ = true;
    gate_.reset();
    incoming_.reset();
    outgoing_.reset();
    loop_.Nudge();  // a socket that the thread sleeps on does not close
  }

  void WakeThrough(Control& control) override { waiters_ = &control.waiters; }

  void Start(std::span<const QueueRequest> requests, Report& report) override {
    for (const QueueRequest& request : requests) {
      if (request.op == QueueOp::kReceive) {
        receives_.push_back(request);
      } else if (outgoing_) {
        outgoing_->Add(request);
      } else if (!is_closed_) {
        return report.Fail(QueueStatus::kBadRequest, "the endpoint is not connected");
      }
    }
  }

  void Watch(net::Poller& poller) override {
    if (outgoing_) outgoing_->connection().Watch(poller);
    if (incoming_ != nullptr) incoming_->Watch(poller);
    if (!gate_ || !poller.thorough()) return;
    std::vector<pollfd> entries;
    gate_->AddPollEntries(entries);
    for (const pollfd& entry : entries) poller.Add(entry, &gate_is_ready_);
  }

  void Poll(Report& report) override {
    if (is_closed_) return report.Fail(QueueStatus::kAborted, "");
    pace_ = net::Pace::kIdle;
    if (const absl::Status status = Admit(); !status.ok())
      return report.Fail(QueueStatus::kNicFault, status.message());
    const absl::StatusOr<net::Pace> out = outgoing_ ? outgoing_->Progress(report) : pace_;
    // What the peer has done here came before its leaving, and may be the reason for that.
    if (incoming_ != nullptr) Serve(report);
    Heed(out, report);
  }

  // While requests are under way, the timer finds a kernel that has given up on them.
  net::Pace pace(bool busy) const override {
    return std::max(pace_, busy ? net::Pace::kWaiting : net::Pace::kIdle);
  }

 private:
  absl::Status CheckUnconnected() const {
    if (is_closed_) return absl::FailedPreconditionError("the endpoint has failed");
    if (outgoing_) return absl::FailedPreconditionError("the endpoint is connected already");
    return absl::OkStatus();
  }

  std::unique_ptr<net::Socket> TakeOver(MessageSocket& proved) const {
    KeepAlive(proved.socket(), timeout_);
    return std::make_unique<net::Socket>(std::move(proved).TakeSocket());
  }

  absl::StatusOr<std::unique_ptr<net::Socket>> Dial(const NetHandle& handle) const {
    const Deadline deadline(timeout_);
    MORI_ASSIGN_OR_RETURN(const Address address, Address::Parse(handle.address));
    MORI_ASSIGN_OR_RETURN(Fd fd, ConnectTcp(address, deadline));
    MessageSocket socket(std::move(fd));
    MORI_RETURN_IF_ERROR(Prove(socket, {handle.token}, deadline));
    return TakeOver(socket);
  }

  // Serves the first client that proves the token, and then listens no more.
  absl::Status Admit() {
    if (!gate_) return absl::OkStatus();
    const std::optional<Deadline> due = gate_->deadline();
    if (std::exchange(gate_is_ready_, false) || (due && due->passed())) {
      MORI_ASSIGN_OR_RETURN(std::vector<Gate::Admitted> admitted, gate_->Admit());
      if (!admitted.empty()) {
        net::ConnectionOptions options = options_;
        options.regions = &network_->regions();
        options.receives = this;
        incoming_ = net::Connection::Create(loop_, options);
        incoming_->Start(TakeOver(admitted.front().socket));
        gate_.reset();
        loop_.Nudge();
      }
    }
    if (gate_ && gate_->deadline()) pace_ = net::Pace::kWaiting;
    return absl::OkStatus();
  }

  void Serve(Report& report) {
    const absl::StatusOr<net::Pace> pace = incoming_->Progress(net::kLongSlice);
    report.receives.insert(report.receives.end(), received_.begin(), received_.end());
    received_.clear();
    if (pace.value_or(net::Pace::kMoving) == net::Pace::kMoving) CpuLane::Wake(waiters_);
    // The sender must be told of its refusal before the connection closes.
    if (!pace.ok() || !incoming_->has_unsent()) report.Fail(bad_receive_, "");
    // That the peer has gone shows on the other connection, after its last answers.
    absl::IsUnavailable(pace.status()) ? incoming_.reset() : Heed(pace, report);
  }

  void Heed(const absl::StatusOr<net::Pace>& pace, Report& report) {
    const absl::Status& status = pace.status();
    if (pace.ok()) {
      pace_ = std::max(pace_, *pace);
      report.moved |= *pace == net::Pace::kMoving;
    } else if (absl::IsUnavailable(status)) {
      report.Fail(
          QueueStatus::kPeerLost,
          absl::StrCat("the peer has ended or failed, or a link is down: ", status.message()));
    } else {
      report.Fail(absl::IsInvalidArgument(status) ? QueueStatus::kPeerLost : QueueStatus::kNicFault,
                  status.message());
    }
  }

  std::optional<net::Place> Match(int64_t bytes) override {
    if (receives_.empty()) return std::nullopt;
    if (bytes == 0) return net::Place();
    const QueueRequest& receive = receives_.front();
    const net::Place place =
        bytes > receive.bytes ? net::Place{net::Verdict::kTooLong}
                              : network_->regions().Find({receive.local.key, receive.local.address},
                                                         bytes, net::RegionTable::Use::kOwnWrite);
    if (place.verdict != net::Verdict::kDone)
      bad_receive_ = bytes > receive.bytes ? QueueStatus::kTooLong : QueueStatus::kLocalAccess;
    return place;
  }

  void Complete(int64_t bytes) override {
    receives_.pop_front();
    received_.push_back(bytes);
  }

  void Withdraw(const net::Region& region) override {
    if (outgoing_) outgoing_->Withdraw(region);
    if (incoming_ != nullptr) incoming_->Withdraw(region);
  }

  bool Uses(const net::Region& region) const override {
    return (outgoing_ && outgoing_->connection().Uses(region)) ||
           (incoming_ != nullptr && incoming_->Uses(region));
  }

  const std::shared_ptr<Network> network_;
  net::Loop& loop_ = *network_->loop();
  Device& device_;
  const absl::Duration timeout_;
  NetHandle handle_;
  net::ConnectionOptions options_;  // what both connections have
  Mutex connecting_;
  // It is apart from the loop's lock, whose holder can wait for a GPU.
  mutable Mutex mutex_;
  std::string peer_ ABSL_GUARDED_BY(mutex_) = "no peer yet";

  // The loop's lock guards the rest.
  Waker* waiters_ = nullptr;
  std::optional<Gate> gate_;
  bool gate_is_ready_ = false;
  std::optional<Requester> outgoing_;
  std::unique_ptr<net::Connection> incoming_;
  std::deque<QueueRequest> receives_;
  std::vector<uint32_t> received_;  // the lengths of those that have ended, until they are reported
  QueueStatus bad_receive_ = QueueStatus::kOk;
  net::Pace pace_ = net::Pace::kIdle;
  bool is_closed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Carrier>> NewNetCarrier(std::shared_ptr<Network> network,
                                                       const QueueEndpointOptions& options) {
  auto carrier = std::make_unique<NetCarrier>(std::move(network), options);
  MORI_RETURN_IF_ERROR(carrier->Listen(options.listen));
  return carrier;
}

}  // namespace mori::queue
