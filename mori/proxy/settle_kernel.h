// Waits until all that a rank's kernels have posted to direct queues is in its peers' memory.
#pragma once

#include "mori/channel/access/direct_channel.h"

namespace mori::proxy {

struct SettleKernel {
  using Args = ChannelContext;
  static constexpr char kName[] = "mori_settle";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& context) {
    worker.ForEach(1, [&](int) { DirectChannel<typename W::Lane>(context).SettleAll(); });
  }
};

}  // namespace mori::proxy
