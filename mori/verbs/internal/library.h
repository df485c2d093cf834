// rdma-core's libraries as tables of functions, found at run time. Posting and polling are inline
// functions of its header, and need no entry.
#pragma once

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <memory>
#include <vector>

#include "mori/base/fork.h"
#include "mori/base/status.h"

namespace mori::verbs {

// X(member, symbol)
#define MORI_VERBS_FUNCTIONS(X)                     \
  X(fork_init, ibv_fork_init)                       \
  X(get_device_list, ibv_get_device_list)           \
  X(free_device_list, ibv_free_device_list)         \
  X(open_device, ibv_open_device)                   \
  X(close_device, ibv_close_device)                 \
  X(query_device, ibv_query_device)                 \
  X(query_port, ibv_query_port)                     \
  X(query_gid_table, _ibv_query_gid_table)          \
  X(query_pkey, ibv_query_pkey)                     \
  X(get_pkey_index, ibv_get_pkey_index)             \
  X(get_async_event, ibv_get_async_event)           \
  X(ack_async_event, ibv_ack_async_event)           \
  X(event_type_str, ibv_event_type_str)             \
  X(wc_status_str, ibv_wc_status_str)               \
  X(alloc_pd, ibv_alloc_pd)                         \
  X(dealloc_pd, ibv_dealloc_pd)                     \
  X(reg_mr, ibv_reg_mr)                             \
  X(reg_mr_iova2, ibv_reg_mr_iova2)                 \
  X(dereg_mr, ibv_dereg_mr)                         \
  X(create_comp_channel, ibv_create_comp_channel)   \
  X(destroy_comp_channel, ibv_destroy_comp_channel) \
  X(create_cq, ibv_create_cq)                       \
  X(resize_cq, ibv_resize_cq)                       \
  X(destroy_cq, ibv_destroy_cq)                     \
  X(get_cq_event, ibv_get_cq_event)                 \
  X(ack_cq_events, ibv_ack_cq_events)               \
  X(create_qp, ibv_create_qp)                       \
  X(modify_qp, ibv_modify_qp)                       \
  X(query_qp, ibv_query_qp)                         \
  X(destroy_qp, ibv_destroy_qp)                     \
  X(create_srq, ibv_create_srq)                     \
  X(destroy_srq, ibv_destroy_srq)                   \
  X(create_ah, ibv_create_ah)                       \
  X(destroy_ah, ibv_destroy_ah)                     \
  X(attach_mcast, ibv_attach_mcast)                 \
  X(detach_mcast, ibv_detach_mcast)

#define MORI_RDMACM_FUNCTIONS(X)                       \
  X(create_event_channel, rdma_create_event_channel)   \
  X(destroy_event_channel, rdma_destroy_event_channel) \
  X(create_id, rdma_create_id)                         \
  X(destroy_id, rdma_destroy_id)                       \
  X(bind_addr, rdma_bind_addr)                         \
  X(join_multicast, rdma_join_multicast)               \
  X(get_cm_event, rdma_get_cm_event)                   \
  X(ack_cm_event, rdma_ack_cm_event)

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration.
#define MORI_DECLARE(member, symbol) decltype(&::symbol) member = nullptr;

void* FindInProvider(const ibv_context& context, const char* name);

struct Library {
  // Loads libibverbs once, or says why it cannot.
  static absl::StatusOr<const Library*> Get();

  MORI_VERBS_FUNCTIONS(MORI_DECLARE)
  MORI_DECLARE(reg_dmabuf_mr, ibv_reg_dmabuf_mr)              // null before rdma-core 34
  MORI_DECLARE(is_fork_initialized, ibv_is_fork_initialized)  // null before rdma-core 35
  // The next three are null without rdma-core's provider for mlx5.
  MORI_DECLARE(is_mlx5, mlx5dv_is_supported)
  MORI_DECLARE(create_mlx5_qp, mlx5dv_create_qp)
  MORI_DECLARE(expose_mlx5, mlx5dv_init_obj)
  // A function that the provider which runs `context` exports, or null.
  void* (*find_in_provider)(const ibv_context& context, const char* name) = FindInProvider;
};

struct CmLibrary {
  static absl::StatusOr<const CmLibrary*> Get();

  MORI_RDMACM_FUNCTIONS(MORI_DECLARE)
};

#undef MORI_DECLARE

// Has rdma-core keep registered pages out of forked children, on a kernel that would otherwise give
// the parent new pages and leave the NIC with the old ones. It must come before any registration.
void PrepareForFork(const Library& library);

// A verb's failure with `error` as its errno, and the fix where a limit may have caused it.
absl::Status VerbsError(absl::string_view doing, int error);

// The file descriptors that rdma-core has opened for a device or an event channel.
template <class T>
std::vector<int> DescriptorsOf([[maybe_unused]] const T* object) {
  std::vector<int> fds;
  if constexpr (requires { object->cmd_fd; }) fds = {object->cmd_fd, object->async_fd};
  if constexpr (requires { object->fd; }) fds = {object->fd};
  std::erase_if(fds, [](int fd) { return fd <= STDERR_FILENO; });
  return fds;
}

// Owns the object that a verb has just returned, or gives that verb's failure. `parents` outlive
// the object. A forked child closes the object's descriptors, which would keep a dead parent's
// connections up, and destroys nothing.
template <class T, class Result, class... Parents>
absl::StatusOr<std::shared_ptr<T>> Own(T* object, Result (*destroy)(T*), const char* doing,
                                       const Parents&... parents) {
  if (object == nullptr) return VerbsError(doing, errno);
  for (const int fd : DescriptorsOf(object)) ForkGuard().Withhold(fd);
  return LeftToParent(std::shared_ptr<T>(object, [destroy, parents...](T* owned) {
    for (const int fd : DescriptorsOf(owned)) ForkGuard().Forget(fd);
    destroy(owned);
  }));
}

// Makes `fd` non-blocking, so that only poll() sleeps on it, with a deadline.
absl::Status MakeNonBlocking(int fd);

}  // namespace mori::verbs
