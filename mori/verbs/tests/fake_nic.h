// A verbs provider that moves no bytes, for what Soft-RoCE cannot show. It completes every
// signaled send at once, and keeps what it was asked. There is one at a time, for one thread.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "mori/verbs/context.h"
#include "mori/verbs/internal/library.h"

namespace mori::testing {

class FakeNic {
 public:
  struct Port {
    ibv_port_attr attributes{.state = IBV_PORT_ACTIVE,
                             .active_mtu = IBV_MTU_4096,
                             .gid_tbl_len = 256,
                             .max_msg_sz = 1 << 30,
                             .active_width = 2,
                             .active_speed = 128,
                             .link_layer = IBV_LINK_LAYER_ETHERNET};
    std::vector<ibv_gid_entry> gids = {Gid(0, "192.0.2.1")};
    std::vector<uint16_t> partition_keys = {0xffff};
  };
  struct Device {
    std::string name;
    std::vector<Port> ports = {Port()};
    ibv_device_attr limits{.max_mr_size = UINT64_MAX,
                           .max_qp_wr = 4096,
                           .max_sge = 30,
                           .max_sge_rd = 30,
                           .max_cqe = 1 << 16,
                           .max_qp_rd_atom = 16,
                           .max_qp_init_rd_atom = 16,
                           .atomic_cap = IBV_ATOMIC_HCA};
    int open_error = 0;
  };
  struct Registered {
    uint64_t address;
    uint64_t bytes;
    int64_t dma_buf_offset;  // -1 if it is by address
    bool relaxed = false;
    bool operator==(const Registered&) const = default;
  };

  static ibv_gid_entry Gid(uint32_t index, const std::string& address,
                           ibv_gid_type type = IBV_GID_TYPE_ROCE_V2);

  FakeNic() : FakeNic({Device{"fake0"}}) {}
  explicit FakeNic(std::vector<Device> given);
  ~FakeNic();
  absl::StatusOr<RdmaContext> Open(const std::string& sysfs = "/nonexistent") const {
    return RdmaContext::CreateOn(library, sysfs);
  }

  verbs::Library library;
  std::vector<Device> devices;

  // Hooks for the verbs that they name. Each returns an errno with which the verb fails, or zero.
  std::function<int(const Registered&)> on_register;
  std::function<int(const ibv_qp_cap&)> on_create_qp;
  std::function<int(const ibv_qp_attr&, int mask)> on_modify;
  std::function<int(const ibv_send_wr&)> on_send;

  ibv_fork_status fork_status = IBV_FORK_UNNEEDED;
  int fork_error = 0;  // what ibv_fork_init() returns

  int objects = 0;  // how many objects are alive
  std::vector<Registered> registered;
  std::vector<std::pair<ibv_qp_attr, int>> modifications;
  ibv_qp* last_qp = nullptr;
  ibv_mig_state migration_state = IBV_MIG_MIGRATED;
  std::deque<ibv_async_event> events;
};

}  // namespace mori::testing
