#include "mori/verbs/internal/queue_pair.h"

#include <bit>
#include <cstring>

#include "absl/strings/numbers.h"
#include "mori/base/system.h"
#include "mori/verbs/internal/path.h"
#include "mori/verbs/internal/site.h"

namespace mori::verbs {
namespace {

// A send waits for the peer's receive, and tries again every 0.16 ms.
constexpr uint8_t kForEver = 7;
constexpr uint8_t kNotReadyDelay = 8;
constexpr uint8_t kHopLimit = 255;
// Lengths are 32 bits, and some NICs take the top one for a sign.
constexpr int64_t kMaxMessageBytes = int64_t{1} << 30;

absl::Status CheckSizes(const RdmaEndpointOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("send_depth", options.send_depth, 1, INT32_MAX));
  MORI_RETURN_IF_ERROR(CheckRange("receive_depth", options.receive_depth, 1, INT32_MAX));
  MORI_RETURN_IF_ERROR(CheckRange("pieces", options.pieces, 1, INT32_MAX));
  return CheckRange("inline_bytes", options.inline_bytes, 0, INT32_MAX);
}

absl::Status CheckPath(const RdmaEndpointOptions& options) {
  MORI_RETURN_IF_ERROR(
      CheckRange("traffic_class", options.traffic_class.value_or(0), 0, UINT8_MAX));
  MORI_RETURN_IF_ERROR(
      CheckRange("partition_index", options.partition_index.value_or(0), 0, UINT16_MAX));
  return CheckRange("service_level", options.service_level.value_or(0), 0, 15);
}

// mlx5 puts a short message in its completion, and has the polling thread copy it to the receive.
// That would crash on a GPU's memory.
ibv_qp* CreateOnce(const Domain& domain, ibv_qp_init_attr& attributes) {
  const Library& library = domain.library;
  errno = EINVAL;  // bnxt_re sets none for a size that it refuses
  if (library.is_mlx5 == nullptr || !library.is_mlx5(domain.context->device))
    return library.create_qp(domain.pd.get(), &attributes);
  ibv_qp_init_attr_ex extended{.send_cq = attributes.send_cq,
                               .recv_cq = attributes.recv_cq,
                               .srq = attributes.srq,
                               .cap = attributes.cap,
                               .qp_type = attributes.qp_type,
                               .comp_mask = IBV_QP_INIT_ATTR_PD,
                               .pd = domain.pd.get()};
  mlx5dv_qp_init_attr own{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                          .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE};
  ibv_qp* const qp = library.create_mlx5_qp(domain.context.get(), &extended, &own);
  attributes.cap = extended.cap;
  return qp;
}

// Lowers the sizes until the device takes them. No query gives the most inline bytes, and on some
// NICs wide requests leave less depth.
ibv_qp* CreateLargest(const Domain& domain, ibv_qp_init_attr& attributes) {
  for (ibv_qp_cap cap = attributes.cap;; attributes.cap = cap) {
    ibv_qp* const qp = CreateOnce(domain, attributes);
    if (qp != nullptr || errno != EINVAL) {
      // The provider may have rounded the sizes up, beyond what the completion queue has room for.
      attributes.cap.max_send_wr = cap.max_send_wr;
      attributes.cap.max_recv_wr = cap.max_recv_wr;
      attributes.cap.max_send_sge = cap.max_send_sge;
      attributes.cap.max_recv_sge = cap.max_recv_sge;
      return qp;
    }
    if (cap.max_inline_data > 32) {
      cap.max_inline_data /= 2;
    } else if (cap.max_send_wr > 1024) {
      cap.max_send_wr /= 2;
    } else if (cap.max_send_sge > 2) {
      cap.max_send_sge = std::bit_floor(cap.max_send_sge - 1);
      cap.max_recv_sge = std::min(cap.max_recv_sge, cap.max_send_sge);
    } else if (cap.max_inline_data > 0) {
      cap.max_inline_data = 0;
    } else {
      return nullptr;
    }
  }
}

void SetPort(RdmaEndpointHandle& handle, const Domain& domain, const RdmaPortInfo& port) {
  handle.name = absl::StrCat(HostName(), " ", domain.info.name, ":", port.number);
  handle.lid = port.lid;
  handle.needs_gids = port.needs_gids;
  handle.gids = port.gids;
  handle.mtu = port.mtu;
  handle.max_message_bytes = std::min(port.max_message_bytes, kMaxMessageBytes);
}

std::pair<absl::StatusCode, const char*> CauseOf(ibv_wc_status status, RdmaOp op) {
  using enum absl::StatusCode;
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR:
      return {kUnavailable,
              "the peer has ended, failed or not yet connected, a link is down, or no route joins "
              "the two addresses"};
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return {kUnavailable, "the peer has posted no receive"};
    case IBV_WC_REM_ACCESS_ERR:
      return {kPermissionDenied,
              "the peer has deregistered the region, or has it in another device context"};
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR:
      return {kFailedPrecondition, op == RdmaOp::kSend
                                       ? "the peer's receive is too short, or has lost its memory"
                                       : "the peer's device does not do this operation"};
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_LOC_QP_OP_ERR:
      return {kFailedPrecondition, op == RdmaOp::kReceive
                                       ? "the peer's message is longer than the receive"
                                       : "the device does not do this operation"};
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
      return {kPermissionDenied, "a region was deregistered while it was in use"};
    case IBV_WC_WR_FLUSH_ERR:
      return {kUnavailable, "the port has gone down, or a request of the peer's was refused"};
    default:
      return {kInternal, "the device or its driver is at fault; see the kernel's log"};
  }
}

}  // namespace

const char* NameOf(RdmaOp op) {
  constexpr const char* kNames[] = {"send", "receive",   "write",       "write with immediate",
                                    "read", "fetch-add", "compare-swap"};
  return kNames[static_cast<int>(op) - 1];
}

absl::StatusOr<QueuePair> QueuePair::Create(Poller& poller, const RdmaEndpointOptions& options,
                                            SharedReceives shared) {
  MORI_RETURN_IF_ERROR(CheckSizes(options));
  const Domain& domain = poller.domain();
  const auto capped = [](int wanted, int most) -> uint32_t { return std::min(wanted, most); };
  const uint32_t pieces = capped(options.pieces, domain.info.max_pieces);
  const bool receives = shared.queue == nullptr;
  ibv_qp_init_attr attributes{
      .send_cq = poller.cq(),
      .recv_cq = shared.completions == nullptr ? poller.cq() : shared.completions,
      .srq = shared.queue,
      .cap = {.max_send_wr = capped(options.send_depth, domain.info.max_depth),
              .max_recv_wr = receives ? capped(options.receive_depth, domain.info.max_depth) : 0,
              .max_send_sge = pieces,
              .max_recv_sge = receives ? pieces : 0,
              .max_inline_data = capped(options.inline_bytes, 1024)},
      .qp_type = IBV_QPT_RC};
  MORI_ASSIGN_OR_RETURN(auto qp, Own(CreateLargest(domain, attributes), domain.library.destroy_qp,
                                     "making an endpoint"));
  MORI_ASSIGN_OR_RETURN(QueuePair pair,
                        Adopt(domain, std::move(qp), domain.library.modify_qp, options));
  pair.poller_ = &poller;
  pair.sizes_ = attributes.cap;
  return pair;
}

absl::StatusOr<QueuePair> QueuePair::Adopt(const Domain& domain, std::shared_ptr<ibv_qp> qp,
                                           Modifier modify, const RdmaEndpointOptions& options) {
  MORI_RETURN_IF_ERROR(CheckPath(options));
  MORI_ASSIGN_OR_RETURN(RdmaPortInfo port, domain.ActivePort(options.port));
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  const RdmaSettings& site = settings.rdma;
  MORI_RETURN_IF_ERROR(NarrowGids(domain, options.gid_index, site, port));
  MORI_ASSIGN_OR_RETURN(const uint16_t partition,
                        PartitionIndex(domain, options.partition_index, site, port.number));
  port.mtu = std::min(port.mtu, site.mtu.value_or(port.mtu));

  QueuePair pair;
  pair.domain_ = &domain;
  pair.qp_ = std::move(qp);
  pair.modify_ = std::move(modify);
  pair.port_ = port.number;
  pair.traffic_class_ = options.traffic_class.value_or(site.traffic_class.value_or(0));
  pair.partition_index_ = options.partition_index;
  pair.service_level_ = options.service_level.value_or(site.service_level.value_or(0));
  pair.ack_timeout_ = AckTimeout(site);
  pair.retries_ = Retries(domain, site);
  SetPort(pair.handle_, domain, port);
  pair.handle_.number = pair.qp_->qp_num;
  pair.handle_.reads_at_once = std::min<int>(domain.limits.max_qp_rd_atom, UINT8_MAX);
  // The first packet number is random, so that packets for an earlier endpoint with the same number
  // are not taken for this one's.
  MORI_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  std::ignore = absl::SimpleHexAtoi(random.substr(0, 6), &pair.handle_.first_packet);

  const unsigned access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                          (domain.info.has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
  MORI_RETURN_IF_ERROR(pair.Modify(
      {.qp_state = IBV_QPS_INIT,
       .qp_access_flags = access,
       .pkey_index = partition,
       .port_num = static_cast<uint8_t>(port.number)},
      IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT, "making an endpoint"));
  return pair;
}

absl::StatusOr<ibv_ah_attr> QueuePair::PathTo(const RdmaEndpointHandle& peer, int port,
                                              const RdmaEndpointHandle& own) const {
  MORI_RETURN_IF_ERROR(peer.Check());
  MORI_ASSIGN_OR_RETURN(const std::optional<GidPair> gids, ChooseGids(own, peer));
  ibv_ah_attr path{.dlid = peer.lid, .sl = service_level_, .port_num = static_cast<uint8_t>(port)};
  if (gids) {
    path.is_global = 1;
    path.grh = {.dgid = std::bit_cast<ibv_gid>(gids->peer.bytes),
                .sgid_index = static_cast<uint8_t>(gids->own.index),
                .hop_limit = kHopLimit,
                .traffic_class = traffic_class_};
  }
  return path;
}

absl::Status QueuePair::Connect(const RdmaEndpointHandle& peer,
                                absl::FunctionRef<void()> before_traffic) {
  MORI_RETURN_IF_ERROR(failure_);
  if (connected_)
    return absl::FailedPreconditionError(absl::StrCat("it is connected to ", peer_, " already"));
  std::string name = absl::StrCat("endpoint ", peer.number, " of ", Quoted(peer.name));
  const absl::StatusOr<ibv_ah_attr> path = PathTo(peer, port_, handle_);
  if (!path.ok()) return Annotate(path.status(), absl::StrCat("connecting to ", name));
  peer_ = std::move(name);
  if (path->is_global != 0)
    absl::StrAppend(&peer_, " at ", RdmaGid{std::to_array(path->grh.dgid.raw)}.ToString());
  max_message_bytes_ = std::min(handle_.max_message_bytes, peer.max_message_bytes);
  connected_ = true;
  before_traffic();

  const int mtu = std::min(handle_.mtu, peer.mtu);
  absl::Status status =
      Modify({.qp_state = IBV_QPS_RTR,
              .path_mtu = static_cast<ibv_mtu>(std::countr_zero(static_cast<unsigned>(mtu)) - 7),
              .rq_psn = peer.first_packet,
              .dest_qp_num = peer.number,
              .ah_attr = *path,
              .max_dest_rd_atomic = static_cast<uint8_t>(handle_.reads_at_once),
              .min_rnr_timer = kNotReadyDelay},
             IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV |
                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
             "finding a route to its address");
  if (status.ok()) {
    const int reads = std::min(domain_->limits.max_qp_init_rd_atom, peer.reads_at_once);
    status = Modify({.qp_state = IBV_QPS_RTS,
                     .sq_psn = handle_.first_packet,
                     .max_rd_atomic = static_cast<uint8_t>(reads),
                     .timeout = ack_timeout_,
                     .retry_cnt = retries_,
                     .rnr_retry = kForEver},
                    IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                        IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
                    "enabling sends");
  }
  if (!status.ok())
    Fail(absl::UnavailableError(absl::StrCat("connecting to ", peer_, ": ", status.message())));
  return failure_;
}

absl::Status QueuePair::Modify(ibv_qp_attr attributes, int mask, const char* doing) {
  const int error = modify_(get(), &attributes, mask);
  return error == 0 ? absl::OkStatus() : VerbsError(doing, error);
}

absl::StatusOr<RdmaEndpointHandle> QueuePair::HandleOnPort(int port) const {
  MORI_ASSIGN_OR_RETURN(const RdmaPortInfo info, domain_->ActivePort(port));
  RdmaEndpointHandle handle = handle_;
  SetPort(handle, *domain_, info);
  return handle;
}

absl::Status QueuePair::Migrate(const ibv_qp_attr& attributes, int mask, const char* doing) {
  MORI_RETURN_IF_ERROR(failure_);
  if (!connected_) return absl::FailedPreconditionError("the endpoint is not connected");
  if (!domain_->info.claims_path_migration)
    return absl::UnimplementedError(absl::StrCat(domain_->info.name, " has no path migration"));
  absl::Status status = Modify(attributes, IBV_QP_STATE | mask, doing);
  if (!absl::IsInvalidArgument(status) && !absl::IsUnimplemented(status)) return status;
  return absl::UnimplementedError(
      absl::StrCat(domain_->info.name, " advertises path migration, but has refused it (",
                   status.message(), "). The connection stays on its path"));
}

absl::Status QueuePair::LoadAlternatePath(int port, const RdmaEndpointHandle& peer) {
  MORI_RETURN_IF_ERROR(CheckRange("port", port, 1, domain_->info.ports));
  MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle own, HandleOnPort(port));
  MORI_ASSIGN_OR_RETURN(const ibv_ah_attr path, PathTo(peer, port, own));
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  MORI_ASSIGN_OR_RETURN(const uint16_t partition,
                        PartitionIndex(*domain_, partition_index_, settings.rdma, port));
  MORI_RETURN_IF_ERROR(Migrate({.qp_state = IBV_QPS_RTS,
                                .alt_ah_attr = path,
                                .alt_pkey_index = partition,
                                .alt_port_num = static_cast<uint8_t>(port),
                                .alt_timeout = ack_timeout_},
                               IBV_QP_ALT_PATH, "loading the alternate path"));
  has_alternate_path_ = true;
  return absl::OkStatus();
}

absl::Status QueuePair::SetMigrationState(ibv_mig_state state) {
  if (!has_alternate_path_) return absl::FailedPreconditionError("no alternate path is loaded");
  const bool arming = state == IBV_MIG_REARM;
  if (!arming) {
    MORI_ASSIGN_OR_RETURN(const RdmaMigrationState now, QueryMigrationState());
    if (now != RdmaMigrationState::kArmed) {
      return absl::FailedPreconditionError(
          "the alternate path is not armed; it is once both sides have armed it and a message has "
          "passed");
    }
  }
  return Migrate({.qp_state = IBV_QPS_RTS, .path_mig_state = state}, IBV_QP_PATH_MIG_STATE,
                 arming ? "arming the alternate path" : "moving to the alternate path");
}

absl::StatusOr<RdmaMigrationState> QueuePair::QueryMigrationState() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused{};
  const int error = domain_->library.query_qp(get(), &attributes, IBV_QP_PATH_MIG_STATE, &unused);
  if (error != 0) return VerbsError("querying an endpoint", error);
  if (attributes.path_mig_state == IBV_MIG_ARMED) return RdmaMigrationState::kArmed;
  return attributes.path_mig_state == IBV_MIG_REARM ? RdmaMigrationState::kRearming
                                                    : RdmaMigrationState::kMigrated;
}

void QueuePair::Fail(absl::Status cause) {
  if (!failure_.ok()) return;
  failure_ = std::move(cause);
  Modify({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE, "").IgnoreError();
}

void QueuePair::Inspect() {
  poller_->mutex().AssumeHeld();
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused{};
  if (!failure_.ok() || domain_->library.query_qp(get(), &attributes, IBV_QP_STATE, &unused) != 0 ||
      attributes.qp_state != IBV_QPS_ERR)
    return;
  // A completion from before the failure may give a more exact cause.
  poller_->Drain().IgnoreError();
  Fail(absl::UnavailableError(absl::StrCat("the connection to ", peer_, " has failed. Most likely ",
                                           CauseOf(IBV_WC_WR_FLUSH_ERR, {}).second)));
}

absl::Status QueuePair::Blame(const ibv_wc& entry, RdmaOp op, int64_t bytes) {
  if (!failure_.ok() && entry.status == IBV_WC_WR_FLUSH_ERR) return Abandoned(op, bytes);
  const auto [code, cause] = CauseOf(entry.status, op);
  absl::Status status(
      code,
      absl::StrCat(Describe(op, bytes), " failed: ", domain_->library.wc_status_str(entry.status),
                   " (vendor code ", entry.vendor_err, "). Most likely ", cause));
  Fail(status);
  return status;
}

absl::Status QueuePair::Abandoned(RdmaOp op, int64_t bytes) const {
  return Annotate(failure_, absl::StrCat(Describe(op, bytes), " was abandoned"));
}

std::string QueuePair::Describe(RdmaOp op, int64_t bytes) const {
  const bool inward = op == RdmaOp::kReceive || op == RdmaOp::kRead;
  return absl::StrCat("the ", NameOf(op), " of ", bytes, " bytes ", inward ? "from " : "to ",
                      peer_);
}

}  // namespace mori::verbs
