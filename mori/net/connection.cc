#include "mori/net/connection.h"

#include "mori/net/rails/multi_rail.h"
#include "mori/net/tcp/connection.h"

namespace mori::net {

std::unique_ptr<Connection> Connection::Create(Loop& loop, const ConnectionOptions& options) {
  if (options.nics.empty()) return std::make_unique<TcpConnection>(loop, options);
  return std::make_unique<MultiRail>(loop, options);
}

}  // namespace mori::net
