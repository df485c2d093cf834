// The handles of the transfer engine.
#pragma once

#include <string>

#include "capi/handles.h"
#include "mori/io/agent.h"

struct mori_agent {
  mori::Agent agent;
  std::string address;
  mori::Origin origin = {};
};

struct mori_region {
  mori::LocalRegion region;
  mori::Origin origin = {};
};

struct mori_remote_region {
  mori::RemoteRegion region;
  mori::Origin origin = {};
};

namespace mori::capi {

// Call() for work whose waits give up by themselves on an interrupt.
inline mori_status CallAndWait(Work work) {
  return CallInterruptibly([] {}, work);
}

}  // namespace mori::capi
