#include "mori/queue/mlx5/backend.h"

#include <algorithm>
#include <bit>

#include "mori/queue/host/direct_backend.h"
#include "mori/queue/mlx5/format.h"

namespace mori::queue {
namespace {

using Mlx5Format = Format<ProviderType::kMlx5>;

absl::Status Expose(const DirectBackend& backend, mlx5dv_obj object, mlx5dv_obj_type type) {
  const int error = backend.pair().domain().library.expose_mlx5(&object, type);
  return error == 0 ? absl::OkStatus() : verbs::VerbsError("asking mlx5 for its queues", error);
}

absl::Status MapWork(DirectBackend& backend, EntryRing& sends, EntryRing& receives) {
  mlx5dv_qp qp{};
  MORI_RETURN_IF_ERROR(Expose(backend, {.qp = {backend.pair().get(), &qp}}, MLX5DV_OBJ_QP));
  const auto fits = [](uint32_t size) { return std::has_single_bit(size) && size <= 1 << 16; };
  if (qp.sq.stride != Mlx5Format::kRequestBytes || qp.rq.stride < 16 || !fits(qp.sq.wqe_cnt) ||
      !fits(qp.rq.wqe_cnt) || qp.bf.reg == nullptr)
    return absl::UnimplementedError("mlx5 has made queues of a shape that mori does not know");
  // The two rings are one allocation, and can share a page.
  char* const sq = static_cast<char*>(qp.sq.buf);
  char* const rq = static_cast<char*>(qp.rq.buf);
  char* const begin = std::min(sq, rq);
  char* const end = std::max(sq + size_t{qp.sq.wqe_cnt} * qp.sq.stride,
                             rq + size_t{qp.rq.wqe_cnt} * qp.rq.stride);
  MORI_ASSIGN_OR_RETURN(char* const rings, backend.Map<char>(begin, end - begin));
  MORI_ASSIGN_OR_RETURN(uint32_t* const records,
                        backend.Map<uint32_t>(qp.dbrec, 2 * sizeof(uint32_t)));
  MORI_ASSIGN_OR_RETURN(
      uint64_t* const doorbell,
      backend.Map<uint64_t>(qp.bf.reg, sizeof(uint64_t), HostMemoryKind::kRegisters));
  const uint32_t number = backend.pair().handle().number;
  sends = {rings + (sq - begin),   qp.sq.wqe_cnt, qp.sq.stride, number,
           records + MLX5_SND_DBR, doorbell};
  receives = {rings + (rq - begin), qp.rq.wqe_cnt, qp.rq.stride, number, records + MLX5_RCV_DBR};
  return absl::OkStatus();
}

absl::Status MapCompletions(DirectBackend& backend, ibv_cq* from, uint32_t depth,
                            WorkQueue& queue) {
  mlx5dv_cq cq{};
  MORI_RETURN_IF_ERROR(Expose(backend, {.cq = {from, &cq}}, MLX5DV_OBJ_CQ));
  if (cq.cqe_size < Mlx5Format::kCompletionBytes || cq.cqe_cnt < 2 ||
      !std::has_single_bit(cq.cqe_cnt))
    return absl::UnimplementedError("mlx5 has made completions of a shape that mori does not know");
  MORI_ASSIGN_OR_RETURN(char* const entries,
                        backend.Map<char>(cq.buf, int64_t{cq.cqe_cnt} * cq.cqe_size));
  MORI_ASSIGN_OR_RETURN(uint32_t* const record, backend.Map<uint32_t>(cq.dbrec, sizeof(uint32_t)));
  // A longer entry has the usual one at its end.
  queue.rings.completions = {entries + (cq.cqe_size - Mlx5Format::kCompletionBytes), cq.cqe_cnt,
                             cq.cqe_size, cq.cqn, record};
  queue.depth = std::min({depth, queue.rings.work.size, cq.cqe_cnt - 1});
  return absl::OkStatus();
}

}  // namespace

bool IsMlx5(const RdmaDeviceContext& nic) {
  const verbs::Domain& domain = *nic.domain();
  return domain.library.is_mlx5 != nullptr && domain.library.is_mlx5(domain.context->device);
}

// rdma-core makes the queues, and never touches them again.
absl::StatusOr<std::unique_ptr<Backend>> OpenMlx5(Device& device, const RdmaDeviceContext& nic,
                                                  const RdmaEndpointOptions& options) {
  MORI_ASSIGN_OR_RETURN(const auto sent, verbs::Poller::Create(nic.domain(), options.send_depth));
  MORI_ASSIGN_OR_RETURN(const auto received,
                        verbs::Poller::Create(nic.domain(), options.receive_depth));
  MORI_ASSIGN_OR_RETURN(verbs::QueuePair pair,
                        verbs::QueuePair::Create(*sent, options, {.completions = received->cq()}));
  const ibv_qp_cap sizes = pair.sizes();
  auto backend = std::make_unique<DirectBackend>(device, std::move(pair),
                                                 DirectBackend::Parents{sent, received});
  QueueView view{.provider = ProviderType::kMlx5, .receives = {.rings = {.receives = true}}};
  MORI_RETURN_IF_ERROR(MapWork(*backend, view.sends.rings.work, view.receives.rings.work));
  MORI_RETURN_IF_ERROR(MapCompletions(*backend, sent->cq(), sizes.max_send_wr, view.sends));
  MORI_RETURN_IF_ERROR(MapCompletions(*backend, received->cq(), sizes.max_recv_wr, view.receives));
  MORI_RETURN_IF_ERROR(backend->Finish(view, *options.timeout));
  return backend;
}

}  // namespace mori::queue
