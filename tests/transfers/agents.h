// Two agents, of which the first has attached the second's memory.
#pragma once

#include <cstring>

#include "mori/io/agent.h"
#include "tests/support/matchers.h"
#include "tests/support/random_bytes.h"

namespace mori::testing {

inline constexpr absl::Duration kLong = absl::Seconds(120);

inline absl::Status Done(const absl::StatusOr<Transfer>& transfer) {
  MORI_RETURN_IF_ERROR(transfer.status());
  MORI_ASSIGN_OR_RETURN(const bool done, transfer->Wait(kLong));
  return done ? absl::OkStatus() : absl::NotFoundError("it has not ended");
}

inline absl::StatusOr<Transfer> Write(const Agent& agent, const LocalRegion& local,
                                      const RemoteRegion& remote, int64_t offset, int64_t bytes,
                                      const PostOptions& options = {}) {
  return agent.Write({&local, &remote, {&offset, 1}, {&offset, 1}, {&bytes, 1}}, options);
}

inline void Clear(const LocalRegion& region) { std::memset(region.data(), 0, region.size()); }
inline bool IsClear(const LocalRegion& region) {
  return std::string_view(static_cast<const char*>(region.data()), region.size()) ==
         std::string(region.size(), 0);
}

struct Holder {
  Holder(const std::string& name, int64_t bytes, const AgentOptions& options = {})
      : memory(RandomBytes(bytes)),
        agent(Agent::Create(name, options).value()),
        region(agent.Register(memory.data(), bytes).value()) {}

  std::string memory;
  Agent agent;
  LocalRegion region;
};

struct Agents {
  explicit Agents(int64_t bytes, const AgentOptions& first = {}, const AgentOptions& second = {})
      : a("prefill", bytes, first),
        b("decode", bytes, second),
        remote(a.agent.Attach(b.region.Descriptor()).value()) {}

  absl::StatusOr<Transfer> WriteAll(const PostOptions& options = {}) const {
    return Write(a.agent, a.region, remote, 0, remote.size(), options);
  }
  // The second agent's notifications, as "peer: message", once there is one.
  std::vector<std::string> Heard(absl::Duration timeout = kLong) const {
    std::vector<std::string> heard;
    const std::vector<Notification> notifications = b.agent.Notifications(timeout).value();
    heard.reserve(notifications.size());
    for (const auto& [peer, message] : notifications)
      heard.push_back(absl::StrCat(peer, ": ", message));
    return heard;
  }

  Holder a;
  Holder b;
  RemoteRegion remote;
};

// Each test program defines AgentCases(), with the options of two agents for each link that its
// machine has.
struct AgentCase {
  const char* name;
  LinkKind kind;
  AgentOptions first;
  AgentOptions second;
};
std::vector<AgentCase> AgentCases();

}  // namespace mori::testing
