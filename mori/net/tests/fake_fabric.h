// A made-up libfabric, with the habits of its providers for EFA and Slingshot. It moves no bytes.
#pragma once

#include <rdma/fi_rma.h>

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "mori/net/fabric/library.h"

namespace mori::testing {

// Only one exists at a time.
class FakeFabric {
 public:
  struct Port {
    std::string provider;
    std::string domain;
    uint8_t bus = 0;
    std::string fabric = provider;
    std::string device_id = "0xefa3";
    bool is_up = true;
  };
  struct Endpoint : fid_ep {
    std::string name;
    std::map<int, bool> options;
    bool has_events = false;
    bool is_enabled = false;
  };
  struct Memory : fid_mr {
    fi_mr_attr attributes;
    fi_mr_dmabuf dma_buf;  // zero without one
    const Endpoint* bound_to;
    bool is_enabled;
  };
  struct Operation {
    const Endpoint* endpoint;
    std::string peer;
    iovec local;
    const Memory* memory;
    fi_rma_iov remote;
    uint64_t flags;
    void* context;
  };

  FakeFabric();
  ~FakeFabric();

  const net::fabric::Library& library() const { return library_; }
  // Ends the operation `index` of those under way, with a libfabric error or zero.
  void End(size_t index, int error = 0);
  // Reports an error of no operation's, as EFA's provider does for a packet of its own.
  void Complain(void* context) { completions_.emplace_back(context, FI_EIO); }

  // What it is like.
  std::vector<Port> ports;
  bool has_gpus = true;
  bool avoids_cuda = true;
  bool takes_dma_buf = true;
  bool emulates_writes = false;
  size_t max_bytes = 1 << 30;
  size_t max_operations = 1 << 20;
  int domain_error = 0;
  int taken_keys = 0;  // how many of the next keys that are asked for
  std::function<void()> on_read = [] {};

  // What has been done to it.
  int questions = 0;
  int domains = 0;
  int objects = 0;
  int reads = 0;
  int addresses = 0;
  std::vector<Endpoint*> endpoints;
  std::vector<Memory*> memories;
  std::vector<Operation> operations;

 private:
  friend struct FakeCalls;

  net::fabric::Library library_;
  std::deque<std::pair<void*, int>> completions_;
  std::vector<std::string> names_;  // by fi_addr_t
  int made_endpoints_ = 0;
};

}  // namespace mori::testing
