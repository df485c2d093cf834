// An agent in another process, to be stopped and killed.
#pragma once

#include <sys/types.h>

#include "tests/transfers/agents.h"

namespace mori::testing {

struct ChildOptions {
  const char* device = "cpu";
  bool allocated = false;
  LinkChoice link = LinkChoice::kAuto;
  const char* rdma_devices = "";
  int64_t bytes = 16 << 20;  // of each region
};

// This program, started again. It has two regions, which are the halves of one allocation unless
// the agent has `allocated` them.
class Child {
 public:
  Child(const ChildOptions& options, const Agent& parent, std::string name,
        const std::string& listen = "127.0.0.1");
  Child(const Child&) = delete;
  ~Child() { Kill(); }

  // What a region starts with. No two of their words are alike.
  static std::string Contents(int region, int64_t bytes);

  // Has the child deregister its first region, and gives the status.
  std::string Deregister();
  // Has the child write to `region` without end, and once it does, gives the link's name. If that
  // fails, the next thing that it says is the status.
  std::string Flood(const LocalRegion& region);
  std::string Hear();

  // Returns once the child has died.
  void Kill();
  // Returns once the child has stopped.
  void Stop() const;
  void Continue() const;

  std::string descriptors[2];
  std::string address;

 private:
  const Agent& parent_;
  std::string name_;
  pid_t process_ = 0;
  std::vector<Notification> unheard_;
};

}  // namespace mori::testing
