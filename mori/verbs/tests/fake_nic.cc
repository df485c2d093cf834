#include "mori/verbs/tests/fake_nic.h"

#include <arpa/inet.h>
#include <endian.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

#include "mori/verbs/internal/fifo.h"

namespace mori::testing {
namespace {

FakeNic* nic = nullptr;
std::vector<ibv_device> listed;

struct Queue : ibv_cq {
  verbs::Fifo<ibv_wc> entries;
};

FakeNic::Device& DeviceOf(const ibv_device* device) { return nic->devices[device - listed.data()]; }

template <class T>
T* Make(T object, int error = 0) {
  errno = error;
  if (error != 0) return nullptr;
  ++nic->objects;
  return new T(std::move(object));
}

template <class T>
int Destroy(T* object) {
  --nic->objects;
  delete object;
  return 0;
}

int PostSend(ibv_qp* qp, ibv_send_wr* work, ibv_send_wr** refused) {
  for (; work != nullptr; work = work->next) {
    if (const int error = nic->on_send ? nic->on_send(*work) : 0; error != 0) {
      *refused = work;
      return error;
    }
    if ((work->send_flags & IBV_SEND_SIGNALED) != 0)
      static_cast<Queue*>(qp->send_cq)->entries.Push({.wr_id = work->wr_id});
  }
  return 0;
}

int PollQueue(ibv_cq* cq, int most, ibv_wc* entries) {
  auto& waiting = static_cast<Queue*>(cq)->entries;
  int count = 0;
  while (count < most && !waiting.empty()) entries[count++] = waiting.Pop();
  return count;
}

ibv_mr* Register(const FakeNic::Registered& what) {
  const int error = nic->on_register ? nic->on_register(what) : 0;
  if (error == 0) nic->registered.push_back(what);
  const auto key = static_cast<uint32_t>(nic->registered.size());
  return Make(ibv_mr{.lkey = key, .rkey = 1000 + key}, error);
}

void AddDeviceVerbs(verbs::Library& verbs) {
  verbs.get_device_list = [](int* count) {
    *count = static_cast<int>(listed.size());
    auto** list = new ibv_device*[listed.size()];
    for (int i = 0; i < *count; ++i) list[i] = &listed[i];
    return list;
  };
  verbs.free_device_list = [](ibv_device** list) { delete[] list; };
  verbs.open_device = [](ibv_device* device) {
    ibv_context* context = Make(ibv_context{.device = device}, DeviceOf(device).open_error);
    if (context == nullptr) return context;
    context->async_fd = eventfd(0, 0);
    context->ops.post_send = PostSend;
    context->ops.post_recv = [](ibv_qp*, ibv_recv_wr*, ibv_recv_wr**) { return 0; };
    context->ops.poll_cq = PollQueue;
    context->ops.req_notify_cq = [](ibv_cq*, int) { return 0; };
    return context;
  };
  verbs.close_device = [](ibv_context* context) {
    return close(context->async_fd) + Destroy(context);
  };
  verbs.query_device = [](ibv_context* context, ibv_device_attr* limits) {
    *limits = DeviceOf(context->device).limits;
    limits->phys_port_cnt = DeviceOf(context->device).ports.size();
    return 0;
  };
  verbs.query_port = [](ibv_context* context, uint8_t port, _compat_ibv_port_attr* attributes) {
    *reinterpret_cast<ibv_port_attr*>(attributes) =
        DeviceOf(context->device).ports[port - 1].attributes;
    return 0;
  };
  verbs.query_gid_table = [](ibv_context* context, ibv_gid_entry* entries, size_t, uint32_t,
                             size_t) {
    ssize_t count = 0;
    uint32_t number = 0;
    for (const FakeNic::Port& port : DeviceOf(context->device).ports) {
      ++number;
      for (const ibv_gid_entry& gid : port.gids) (entries[count++] = gid).port_num = number;
    }
    return count;
  };
  verbs.get_async_event = [](ibv_context*, ibv_async_event* event) {
    errno = EAGAIN;
    if (nic->events.empty()) return -1;
    *event = nic->events.front();
    return 0;
  };
  verbs.ack_async_event = [](ibv_async_event*) { nic->events.pop_front(); };
  verbs.event_type_str = [](ibv_event_type) { return "an event"; };
  verbs.wc_status_str = [](ibv_wc_status) { return "an error"; };
}

void AddPartitionVerbs(verbs::Library& verbs) {
  verbs.query_pkey = [](ibv_context* context, uint8_t port, int index, __be16* key) {
    const std::vector<uint16_t>& keys = DeviceOf(context->device).ports[port - 1].partition_keys;
    if (index >= std::ssize(keys)) return -1;
    *key = htobe16(keys[index]);
    return 0;
  };
  verbs.get_pkey_index = [](ibv_context* context, uint8_t port, __be16 key) {
    const std::vector<uint16_t>& keys = DeviceOf(context->device).ports[port - 1].partition_keys;
    const auto found = std::ranges::find(keys, be16toh(key));
    return found == keys.end() ? -1 : static_cast<int>(found - keys.begin());
  };
}

void AddMemoryVerbs(verbs::Library& verbs) {
  verbs.is_fork_initialized = [] { return nic->fork_status; };
  verbs.fork_init = [] {
    if (nic->fork_error == 0) nic->fork_status = IBV_FORK_ENABLED;
    return nic->fork_error;
  };
  verbs.alloc_pd = [](ibv_context* context) { return Make(ibv_pd{.context = context}); };
  verbs.dealloc_pd = Destroy<ibv_pd>;
  verbs.reg_mr = [](ibv_pd*, void* data, size_t bytes, int) {
    return Register({reinterpret_cast<uintptr_t>(data), bytes, -1});
  };
  verbs.reg_dmabuf_mr = [](ibv_pd*, uint64_t offset, size_t bytes, uint64_t address, int,
                           int flags) {
    return Register(
        {address, bytes, static_cast<int64_t>(offset), (flags & IBV_ACCESS_RELAXED_ORDERING) != 0});
  };
  verbs.reg_mr_iova2 = [](ibv_pd*, void*, size_t bytes, uint64_t address, unsigned flags) {
    return Register({address, bytes, -1, (flags & IBV_ACCESS_RELAXED_ORDERING) != 0});
  };
  verbs.dereg_mr = Destroy<ibv_mr>;
}

void AddQueueVerbs(verbs::Library& verbs) {
  verbs.create_comp_channel = [](ibv_context*) {
    return Make(ibv_comp_channel{.fd = eventfd(0, 0)});
  };
  verbs.destroy_comp_channel = [](ibv_comp_channel* channel) {
    return close(channel->fd) + Destroy(channel);
  };
  verbs.create_cq = [](ibv_context* context, int entries, void*, ibv_comp_channel*,
                       int) -> ibv_cq* {
    Queue* const queue = Make(Queue{{.context = context, .cqe = entries}});
    queue->entries.Reserve(entries);
    return queue;
  };
  verbs.resize_cq = [](ibv_cq*, int) { return EOPNOTSUPP; };
  verbs.destroy_cq = [](ibv_cq* cq) { return Destroy(static_cast<Queue*>(cq)); };
  verbs.get_cq_event = [](ibv_comp_channel*, ibv_cq**, void**) { return -1; };
  verbs.create_qp = [](ibv_pd* pd, ibv_qp_init_attr* shape) {
    const ibv_qp qp{.context = pd->context,
                    .send_cq = shape->send_cq,
                    .qp_num = static_cast<uint32_t>(nic->modifications.size()) + 17};
    return nic->last_qp = Make(qp, nic->on_create_qp ? nic->on_create_qp(shape->cap) : 0);
  };
  verbs.modify_qp = [](ibv_qp*, ibv_qp_attr* attributes, int mask) {
    nic->modifications.emplace_back(*attributes, mask);
    return nic->on_modify ? nic->on_modify(*attributes, mask) : 0;
  };
  verbs.query_qp = [](ibv_qp*, ibv_qp_attr* attributes, int, ibv_qp_init_attr*) {
    attributes->path_mig_state = nic->migration_state;
    return 0;
  };
  verbs.destroy_qp = Destroy<ibv_qp>;
}

}  // namespace

ibv_gid_entry FakeNic::Gid(uint32_t index, const std::string& address, ibv_gid_type type) {
  ibv_gid_entry entry{.gid_index = index, .gid_type = type};
  const std::string full = address.find(':') == std::string::npos ? "::ffff:" + address : address;
  inet_pton(AF_INET6, full.c_str(), entry.gid.raw);
  return entry;
}

FakeNic::FakeNic(std::vector<Device> given) : devices(std::move(given)) {
  nic = this;
  listed.assign(devices.size(), {.transport_type = IBV_TRANSPORT_IB});
  for (size_t i = 0; i < devices.size(); ++i) devices[i].name.copy(listed[i].name, 63);
  AddDeviceVerbs(library);
  AddPartitionVerbs(library);
  AddMemoryVerbs(library);
  AddQueueVerbs(library);
}

FakeNic::~FakeNic() { nic = nullptr; }

}  // namespace mori::testing
