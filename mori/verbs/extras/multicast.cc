#include "mori/verbs/multicast.h"

#include "mori/base/mutex.h"
#include "mori/verbs/extras/multicast_join.h"
#include "mori/verbs/extras/receive_pool.h"
#include "mori/verbs/internal/registration.h"
#include "mori/verbs/internal/requests.h"

namespace mori {

using verbs::Own;
using verbs::VerbsError;

// rdma_cm opens devices for itself, so the queue pair is ours, and we attach it.
class RdmaMulticastGroup::State final : public verbs::Poller::Client {
 public:
  ~State() { Leave(); }

  absl::Status Join(const std::shared_ptr<const verbs::Domain>& domain,
                    const RdmaMulticastOptions& options) {
    MORI_RETURN_IF_ERROR(CheckTimeout(options.timeout));
    MORI_RETURN_IF_ERROR(CheckRange("buffers", options.buffers, 1, domain->info.max_depth));
    mutex_.AssumeHeld();  // no other thread has the group yet
    timeout_ = options.timeout;
    MORI_ASSIGN_OR_RETURN(membership_, verbs::JoinGroup(*domain, options));
    MORI_ASSIGN_OR_RETURN(const RdmaPortInfo port, domain->ActivePort(membership_.port));
    max_bytes_ = port.mtu;
    MORI_ASSIGN_OR_RETURN(send_buffer_, verbs::AllocatePages(port.mtu));
    MORI_ASSIGN_OR_RETURN(region_,
                          verbs::Registration::Register(domain, send_buffer_.get(), port.mtu,
                                                        {.access = RdmaAccess::kLocal}));
    MORI_ASSIGN_OR_RETURN(sent_, verbs::Poller::Create(domain, 1));
    sent_->mutex().AssumeHeld();  // no other thread has the poller yet
    MORI_ASSIGN_OR_RETURN(tag_, sent_->Add(this, 1));
    // A message that is too long for its buffer would fail the queue pair, so none can be.
    MORI_ASSIGN_OR_RETURN(
        pool_, verbs::ReceivePool::Create(domain, options.buffers, kLargestMtu + sizeof(ibv_grh)));
    const verbs::Library& library = domain->library;
    MORI_ASSIGN_OR_RETURN(path_, Own(library.create_ah(domain->pd.get(), &membership_.path),
                                     library.destroy_ah, "making a path to the group"));
    MORI_RETURN_IF_ERROR(StartQueuePair(*domain, options.buffers));
    const int error =
        library.attach_mcast(qp_.get(), &membership_.path.grh.dgid, membership_.path.dlid);
    if (error != 0) return VerbsError("attaching to the group", error);
    attached_ = true;
    return absl::OkStatus();
  }

  absl::Status Send(absl::string_view message) {
    MORI_RETURN_IF_ERROR(CheckRange("the message's size", std::ssize(message), 0, max_bytes()));
    MORI_RETURN_IF_ERROR(origin_.Check("a multicast group"));
    const MutexLock group_lock(mutex_);
    if (!attached_) return absl::FailedPreconditionError("this member has left the group");
    verbs::LightLock lock(sent_->mutex());
    const Deadline deadline(timeout_);
    // An earlier send that has timed out may still be under way.
    MORI_RETURN_IF_ERROR(AwaitSend(lock, deadline));
    message.copy(send_buffer_.get(), message.size());
    ibv_sge list[2];
    ibv_send_wr work{
        .wr_id = tag_,
        .sg_list = list,
        .num_sge = verbs::Gather(region_.At(0).map, 0, std::ssize(message), 2, list).pieces,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr = {.ud = {path_.get(), membership_.destination, membership_.key}}};
    ibv_send_wr* refused = nullptr;
    if (const int error = ibv_post_send(qp_.get(), &work, &refused); error != 0)
      return VerbsError("sending to the group", error);
    sending_ = true;
    return AwaitSend(lock, deadline);
  }

  void Leave() {
    if (origin_.inherited()) return;
    const MutexLock group_lock(mutex_);
    if (std::exchange(attached_, false)) {
      pool_->domain().library.detach_mcast(qp_.get(), &membership_.path.grh.dgid,
                                           membership_.path.dlid);
    }
    membership_.id.reset();
  }

  void Complete(const ibv_wc& entry) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(sent_->mutex()) {
    sending_ = false;
    result_ = entry.status;
  }

  int max_bytes() const { return max_bytes_; }
  uint32_t number() const { return qp_->qp_num; }
  verbs::ReceivePool& pool() const { return *pool_; }

 private:
  static constexpr int kLargestMtu = 4096;

  absl::Status StartQueuePair(const verbs::Domain& domain, uint32_t buffers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ibv_qp_init_attr shape{.send_cq = sent_->cq(),
                           .recv_cq = pool_->cq(),
                           .cap = {1, buffers, 2, 2, 0},
                           .qp_type = IBV_QPT_UD};
    MORI_ASSIGN_OR_RETURN(qp_, Own(domain.library.create_qp(domain.pd.get(), &shape),
                                   domain.library.destroy_qp, "making a datagram endpoint"));
    ibv_qp_attr attributes{.qkey = membership_.key,
                           .pkey_index = membership_.partition_index,
                           .port_num = static_cast<uint8_t>(membership_.port)};
    for (const auto& [state, mask] :
         {std::pair<ibv_qp_state, int>(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
          {IBV_QPS_RTR, 0},
          {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
      attributes.qp_state = state;
      const int error = domain.library.modify_qp(qp_.get(), &attributes, IBV_QP_STATE | mask);
      if (error != 0) return VerbsError("starting a datagram endpoint", error);
    }
    return pool_->StartDatagrams(qp_);
  }

  absl::Status AwaitSend(verbs::LightLock& lock, Deadline deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(sent_->mutex()) {
    const absl::Status status = sent_->WaitUntil(
        lock, deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(sent_->mutex()) { return !sending_; });
    if (absl::IsDeadlineExceeded(status))
      return absl::DeadlineExceededError("the NIC has not sent to the group; is its port down?");
    MORI_RETURN_IF_ERROR(status);
    if (result_ == IBV_WC_SUCCESS) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat(
        "sending to the group failed: ", pool_->domain().library.wc_status_str(result_),
        ". Most likely the port has gone down"));
  }

  absl::Duration timeout_;
  int max_bytes_ = 0;
  std::shared_ptr<char> send_buffer_;
  RdmaMemoryRegion region_;
  std::shared_ptr<verbs::Poller> sent_;
  verbs::Poller::Tag tag_ = 0;
  std::shared_ptr<ibv_ah> path_;
  std::shared_ptr<verbs::ReceivePool> pool_;
  std::shared_ptr<ibv_qp> qp_;

  Mutex mutex_;  // held for a whole send, which uses `send_buffer_`
  verbs::Membership membership_ ABSL_GUARDED_BY(mutex_);
  const Origin origin_;
  bool attached_ ABSL_GUARDED_BY(mutex_) = false;
  bool sending_ ABSL_GUARDED_BY(sent_->mutex()) = false;
  ibv_wc_status result_ ABSL_GUARDED_BY(sent_->mutex()) = IBV_WC_SUCCESS;
};

RdmaMulticastGroup::RdmaMulticastGroup(std::unique_ptr<State> state) : state_(std::move(state)) {}
RdmaMulticastGroup::RdmaMulticastGroup(RdmaMulticastGroup&&) noexcept = default;
RdmaMulticastGroup& RdmaMulticastGroup::operator=(RdmaMulticastGroup&&) noexcept = default;
RdmaMulticastGroup::~RdmaMulticastGroup() = default;

absl::StatusOr<RdmaMulticastGroup> RdmaMulticastGroup::Join(const RdmaDeviceContext& context,
                                                            const RdmaMulticastOptions& options) {
  auto state = std::make_unique<State>();
  MORI_RETURN_IF_ERROR(state->Join(context.domain_, options));
  return RdmaMulticastGroup(std::move(state));
}

int RdmaMulticastGroup::max_message_bytes() const { return state_->max_bytes(); }
uint32_t RdmaMulticastGroup::number() const { return state_->number(); }
absl::Status RdmaMulticastGroup::Send(absl::string_view message) const {
  return state_->Send(message);
}
void RdmaMulticastGroup::Leave() const { state_->Leave(); }

absl::StatusOr<int> RdmaMulticastGroup::Receive(RdmaMessageHandler handler,
                                                absl::Duration timeout) const {
  return state_->pool().Receive(handler, timeout);
}

}  // namespace mori
