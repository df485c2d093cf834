// What the parts of a MultiRail share, and the messages that they exchange through its socket.
#pragma once

#include <memory>

#include "mori/base/wire.h"
#include "mori/net/tcp/connection.h"

namespace mori::net {

// The comments give a message's fields.
enum class Topic : uint8_t {
  kHello,  // the addresses of the sender's NICs
  // A rail's number, the receiver's NIC, and a handle. The receiver destroys that rail's passive
  // end, and connects a new one unless the handle is empty.
  kOpen,
  // The number, the rail's marker, whether nothing more lands from the old end, and a handle and
  // the markers' key or else a reason.
  kOpened,
  kAsk,      // an address, a size, and a NIC, or -1 for the nearest
  kOffer,    // whether it answers a kAsk; a region; and for some NICs a key or a reason
  kUnknown,  // nothing. It answers a kAsk for bytes that are in no region.
  kRecall,   // the start of a region that is gone
  kReturn,   // the same, once the sender's NICs have finished with it
};

// Memory of a connection's own that NICs reach. It has whole pages, which a fork does not take from
// under them.
class OwnPages {
 public:
  OwnPages(size_t bytes, RdmaAccess access)
      : memory_(new (kAlignment) char[bytes]()),
        region_({}, {memory_.get(), bytes}, nullptr, access) {}

  Region& region() { return region_; }

 private:
  static constexpr std::align_val_t kAlignment{4096};
  struct Delete {
    void operator()(char* memory) const { operator delete[](memory, kAlignment); }
  };

  std::unique_ptr<char[], Delete> memory_;
  Region region_;
};

struct RailContext {
  static WireWriter Compose(Topic topic) {
    return std::move(WireWriter().Int(static_cast<int>(topic)));
  }
  // GCC 12 misjudges the bounds of a short message where this is inlined.
  [[gnu::noinline]] void Send(WireWriter& message) { socket.SendMessage(message.Take()); }

  const ConnectionOptions options;
  TcpConnection socket;
  // A word for each of the peer's rails, in which the peer notes how far that rail has got. Then
  // comes a word that this side's probes read into.
  OwnPages markers{4096, RdmaAccess::kReadWrite};
};

inline constexpr int kMaxRails = 256;

}  // namespace mori::net
