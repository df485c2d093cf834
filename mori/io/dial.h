// Connects to another agent, by the best way that both allow.
#pragma once

#include "mori/io/agent_context.h"
#include "mori/io/session/initiator.h"

namespace mori::io {

struct Dialed {
  Identity identity;
  std::shared_ptr<Initiator> session = {};
};

// A credential without a name works for this user's agents on this node, and otherwise stands for
// the token that this agent was given. If `is_wanted` says no to the agent that answers, the result
// has no session.
absl::StatusOr<Dialed> Dial(AgentContext& context, const Address& address, Credential credential,
                            absl::FunctionRef<bool(const Identity&)> is_wanted);

}  // namespace mori::io
