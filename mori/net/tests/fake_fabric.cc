#include "mori/net/tests/fake_fabric.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>

#include <cstring>

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"

namespace mori::testing {
namespace {

FakeFabric* fake = nullptr;
constexpr size_t kNameBytes = 8;

struct Entry : fi_info {
  FakeFabric::Port port;
  fi_ep_attr endpoint;
  fi_domain_attr domain;
  fi_fabric_attr fabric;
  fid_nic card;
  fi_device_attr device;
  fi_bus_attr bus;
  fi_link_attr link;
};

struct SharedDomain : fid_domain {
  int mr_mode;
};

// A table of calls that lasts, of which `fill` sets those that it needs.
template <class Table, class Fill>
Table* TableOf(Fill fill) {
  static Table table{};
  table.size = sizeof(table);
  fill(table);
  return &table;
}

}  // namespace

struct FakeCalls {
  using Endpoint = FakeFabric::Endpoint;
  using Memory = FakeFabric::Memory;

  template <class T>
  static T* Make() {
    auto* const object = new T();
    ++fake->objects;
    object->fid.ops = TableOf<fi_ops>([](fi_ops& calls) {
      calls.close = [](fid* closed) {
        Forget(reinterpret_cast<T*>(closed));
        delete reinterpret_cast<T*>(closed);
        --fake->objects;
        return 0;
      };
    });
    return object;
  }
  static void Forget(void* /*object*/) {}
  static void Forget(Memory* memory) {
    EXPECT_EQ(std::ranges::count(fake->operations, memory, &FakeFabric::Operation::memory), 0);
    std::erase(fake->memories, memory);
  }
  static void Forget(Endpoint* endpoint) {
    EXPECT_EQ(std::ranges::count(fake->memories, endpoint, &Memory::bound_to), 0);
    std::erase(fake->endpoints, endpoint);
    std::erase_if(fake->operations,
                  [&](const auto& under_way) { return under_way.endpoint == endpoint; });
  }

  static int GetInfo(uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
                     uint64_t /*flags*/, const fi_info* hints, fi_info** list) {
    ++fake->questions;
    const char* const wanted = hints->fabric_attr->prov_name;
    const int modes = hints->domain_attr->mr_mode;
    fi_info** end = list;
    for (const FakeFabric::Port& port : fake->ports) {
      const bool is_efa = port.provider == "efa";
      const int needed = FI_MR_ALLOCATED |
                         (is_efa ? FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_LOCAL : FI_MR_ENDPOINT);
      if ((wanted != nullptr && port.provider != wanted) || (modes & needed) != needed ||
          ((hints->caps & FI_HMEM) && !fake->has_gpus) || !(hints->mode & FI_CONTEXT2)) {
        continue;
      }
      auto* const entry = new Entry();
      entry->port = port;
      entry->caps = hints->caps;
      entry->ep_attr = &entry->endpoint;
      entry->endpoint.max_msg_size = fake->max_bytes;
      entry->domain_attr = &entry->domain;
      entry->domain.name = entry->port.domain.data();
      entry->domain.caps = FI_REMOTE_COMM;
      entry->domain.mr_mode = needed | (modes & FI_MR_PROV_KEY);
      entry->domain.mr_key_size = 4;
      entry->fabric_attr = &entry->fabric;
      entry->fabric.name = entry->port.fabric.data();
      entry->fabric.prov_name = entry->port.provider.data();
      entry->nic = &entry->card;
      entry->card.device_attr = &entry->device;
      entry->device.device_id = entry->port.device_id.data();
      entry->card.bus_attr = &entry->bus;
      entry->bus.bus_type = FI_BUS_PCI;
      entry->bus.attr.pci.bus_id = port.bus;
      entry->card.link_attr = &entry->link;
      entry->link.speed = 200'000'000'000;
      entry->link.state = port.is_up ? FI_LINK_UP : FI_LINK_DOWN;
      *end = entry;
      end = &entry->next;
    }
    return end == list ? -FI_ENODATA : 0;
  }

  static void FreeInfo(fi_info* list) {
    while (list != nullptr) delete static_cast<Entry*>(std::exchange(list, list->next));
  }

  static int OpenFabric(fi_fabric_attr* /*attributes*/, fid_fabric** made, void* /*context*/) {
    *made = Make<fid_fabric>();
    (*made)->ops = TableOf<fi_ops_fabric>([](fi_ops_fabric& calls) {
      calls.domain = OpenDomain;
      calls.eq_open = [](fid_fabric*, fi_eq_attr*, fid_eq** events, void*) {
        *events = Make<fid_eq>();
        (*events)->fid.fclass = FI_CLASS_EQ;
        (*events)->ops = TableOf<fi_ops_eq>([](fi_ops_eq& own) {
          own.readerr = [](fid_eq*, fi_eq_err_entry*, uint64_t) -> ssize_t { return -FI_EAGAIN; };
        });
        return 0;
      };
    });
    return 0;
  }

  static int OpenDomain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** made,
                        void* /*context*/) {
    if (fake->domain_error != 0) return -fake->domain_error;
    ++fake->domains;
    auto* const domain = Make<SharedDomain>();
    domain->mr_mode = info->domain_attr->mr_mode;
    domain->ops = TableOf<fi_ops_domain>([](fi_ops_domain& calls) {
      calls.av_open = OpenAddresses;
      calls.cq_open = OpenQueue;
      calls.endpoint = OpenEndpoint;
    });
    domain->mr = TableOf<fi_ops_mr>([](fi_ops_mr& calls) { calls.regattr = Register; });
    *made = domain;
    return 0;
  }

  static int OpenAddresses(fid_domain* /*domain*/, fi_av_attr* /*attributes*/, fid_av** made,
                           void* /*context*/) {
    *made = Make<fid_av>();
    (*made)->ops = TableOf<fi_ops_av>([](fi_ops_av& calls) {
      calls.insert = [](fid_av*, const void* name, size_t, fi_addr_t* address, uint64_t, void*) {
        *address = fake->names_.size();
        fake->names_.emplace_back(static_cast<const char*>(name), kNameBytes);
        ++fake->addresses;
        return 1;
      };
      calls.remove = [](fid_av*, fi_addr_t* address, size_t, uint64_t) {
        fake->names_.at(*address).clear();
        --fake->addresses;
        return 0;
      };
    });
    return 0;
  }

  static int OpenQueue(fid_domain* /*domain*/, fi_cq_attr* attributes, fid_cq** made,
                       void* /*context*/) {
    if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    *made = Make<fid_cq>();
    (*made)->ops = TableOf<fi_ops_cq>([](fi_ops_cq& calls) {
      calls.read = [](fid_cq*, void* entries, size_t) -> ssize_t {
        ++fake->reads;
        fake->on_read();
        if (fake->completions_.empty()) return -FI_EAGAIN;
        if (fake->completions_.front().second != 0) return -FI_EAVAIL;
        static_cast<fi_cq_entry*>(entries)->op_context = fake->completions_.front().first;
        fake->completions_.pop_front();
        return 1;
      };
      calls.readerr = [](fid_cq*, fi_cq_err_entry* entry, uint64_t) -> ssize_t {
        std::tie(entry->op_context, entry->err) = fake->completions_.front();
        fake->completions_.pop_front();
        return 1;
      };
      calls.strerror = [](fid_cq*, int, const void*, char*, size_t) { return "unresponsive"; };
    });
    return 0;
  }

  static ssize_t Start(fid_ep* endpoint, const fi_msg_rma* message, uint64_t flags) {
    if (fake->operations.size() >= fake->max_operations) return -FI_EAGAIN;
    std::memset(message->context, 0xff, sizeof(fi_context2));
    fake->operations.push_back({static_cast<Endpoint*>(endpoint), fake->names_.at(message->addr),
                                *message->msg_iov, static_cast<Memory*>(*message->desc),
                                *message->rma_iov, flags, message->context});
    return 0;
  }

  static int OpenEndpoint(fid_domain* /*domain*/, fi_info* /*info*/, fid_ep** made,
                          void* /*context*/) {
    auto* const endpoint = fake->endpoints.emplace_back(Make<Endpoint>());
    endpoint->name = absl::StrFormat("%08d", ++fake->made_endpoints_);
    endpoint->fid.ops->bind = [](fid* self, fid* bound, uint64_t) {
      reinterpret_cast<Endpoint*>(self)->has_events |= bound->fclass == FI_CLASS_EQ;
      return 0;
    };
    endpoint->fid.ops->control = [](fid* self, int command, void*) {
      reinterpret_cast<Endpoint*>(self)->is_enabled |= command == FI_ENABLE;
      return 0;
    };
    endpoint->ops = TableOf<fi_ops_ep>([](fi_ops_ep& calls) {
      calls.setopt = [](fid* self, int, int name, const void* value, size_t) {
        auto* const own = reinterpret_cast<Endpoint*>(self);
        if (own->is_enabled || (name == FI_OPT_CUDA_API_PERMITTED && !fake->avoids_cuda))
          return -FI_EOPNOTSUPP;
        own->options[name] = *static_cast<const bool*>(value);
        return 0;
      };
      calls.getopt = [](fid*, int, int name, void* value, size_t*) {
        if (name != FI_OPT_EFA_EMULATED_WRITE) return -FI_ENOPROTOOPT;
        *static_cast<bool*>(value) = fake->emulates_writes;
        return 0;
      };
    });
    endpoint->cm = TableOf<fi_ops_cm>([](fi_ops_cm& calls) {
      calls.getname = [](fid* self, void* name, size_t* bytes) {
        *bytes = reinterpret_cast<Endpoint*>(self)->name.copy(static_cast<char*>(name), kNameBytes);
        return 0;
      };
    });
    endpoint->rma =
        TableOf<fi_ops_rma>([](fi_ops_rma& calls) { calls.readmsg = calls.writemsg = Start; });
    *made = endpoint;
    return 0;
  }

  static int Register(fid* domain, const fi_mr_attr* attributes, uint64_t flags, fid_mr** made) {
    if ((flags & FI_MR_DMABUF) && !fake->takes_dma_buf) return -FI_EOPNOTSUPP;
    if (fake->taken_keys > 0) {
      --fake->taken_keys;
      return -FI_ENOKEY;
    }
    auto* const memory = fake->memories.emplace_back(Make<Memory>());
    memory->attributes = *attributes;
    if (flags & FI_MR_DMABUF) memory->dma_buf = *attributes->dmabuf;
    memory->mem_desc = memory;
    memory->key = reinterpret_cast<SharedDomain*>(domain)->mr_mode & FI_MR_PROV_KEY
                      ? 1000 + fake->memories.size()
                      : attributes->requested_key;
    memory->fid.ops->bind = [](fid* self, fid* bound, uint64_t) {
      reinterpret_cast<Memory*>(self)->bound_to = reinterpret_cast<Endpoint*>(bound);
      return reinterpret_cast<Endpoint*>(bound)->is_enabled ? 0 : -FI_EINVAL;
    };
    memory->fid.ops->control = [](fid* self, int command, void*) {
      auto* const own = reinterpret_cast<Memory*>(self);
      own->is_enabled = command == FI_ENABLE && own->bound_to != nullptr;
      return own->is_enabled ? 0 : -FI_EINVAL;
    };
    *made = memory;
    return 0;
  }
};

FakeFabric::FakeFabric()
    : library_{FakeCalls::GetInfo, FakeCalls::FreeInfo, FakeCalls::OpenFabric,
               [](int error) -> const char* {
                 return std::strerror(error);  // NOLINT(concurrency-mt-unsafe)
               }} {
  fake = this;
}

FakeFabric::~FakeFabric() {
  EXPECT_EQ(objects, 0);
  fake = nullptr;
}

void FakeFabric::End(size_t index, int error) {
  completions_.emplace_back(operations.at(index).context, error);
  operations.erase(operations.begin() + static_cast<ptrdiff_t>(index));
}

}  // namespace mori::testing
