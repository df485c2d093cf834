// Connects to another agent, by the best way that both allow.
#pragma once

#include "mori/io/agent_context.h"

namespace mori::io {

struct Dialed {
  Identity identity;
  std::unique_ptr<transport::Initiator> session;
};

// An empty token works for this user's agents on this node. If `is_wanted` says no to the agent
// that answers, the result has no session.
absl::StatusOr<Dialed> Dial(AgentContext& context, const Address& address, std::string token,
                            const Listen& listen,
                            absl::FunctionRef<bool(const Identity&)> is_wanted);

}  // namespace mori::io
