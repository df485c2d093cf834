// Agents, and their connections to peers.
#include "capi/agent.h"

using mori::capi::BufferOf;
using mori::capi::Call;
using mori::capi::CallAndWait;
using mori::capi::ViewOf;

namespace {

absl::StatusOr<mori::AgentOptions> OptionsOf(const mori_agent_options* given) {
  MORI_ASSIGN_OR_RETURN(const auto own, mori::capi::ReadOrDefaults("options", given));
  mori::AgentOptions options;
  if (own.listen != nullptr) options.listen = own.listen;
  if (own.token != nullptr) options.token = own.token;
  if (own.timeout_ms != 0) options.timeout = absl::Milliseconds(own.timeout_ms);
  if (own.rdma_devices != nullptr) options.rdma_devices = own.rdma_devices;
  if (own.queue_depth != 0) options.queue_depth = own.queue_depth;
  MORI_ASSIGN_OR_RETURN(options.link,
                        mori::capi::ConstantOf("link", own.link, mori::LinkChoice::kLibfabric, 0));
  return options;
}

}  // namespace

mori_status mori_agent_create(mori_const_buffer name, const mori_agent_options* options,
                              mori_agent** agent) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_ASSIGN_OR_RETURN(const auto bytes, ViewOf("name", name));
    MORI_ASSIGN_OR_RETURN(const mori::AgentOptions own, OptionsOf(options));
    MORI_ASSIGN_OR_RETURN(mori::Agent made, mori::Agent::Create(std::string(bytes), own));
    std::string address = made.address();
    *agent = new mori_agent{std::move(made), std::move(address)};
    return absl::OkStatus();
  });
}

mori_status mori_agent_get_info(mori_agent* agent, mori_agent_info* info) {
  return Call([&] {
    MORI_REQUIRE(agent);
    return mori::capi::Write("info",
                             {.name = BufferOf(agent->agent.name()),
                              .address = agent->address.c_str(),
                              .token = agent->agent.token().c_str()},
                             info);
  });
}

mori_status mori_agent_close(mori_agent* agent) {
  return Call([&] {
    if (mori::capi::IsInherited(agent)) return absl::OkStatus();
    MORI_REQUIRE(agent);
    return agent->agent.Close();
  });
}

mori_status mori_agent_destroy(mori_agent* agent) { return mori::capi::Destroy(agent); }

mori_status mori_agent_connect(mori_agent* agent, const char* address, const char* token,
                               mori_const_buffer* peer) {
  return CallAndWait([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(address);
    MORI_REQUIRE(peer);
    thread_local std::string lent;
    MORI_ASSIGN_OR_RETURN(lent, agent->agent.Connect(address, token == nullptr ? "" : token));
    *peer = BufferOf(lent);
    return absl::OkStatus();
  });
}

mori_status mori_agent_link(mori_agent* agent, mori_region* local, mori_remote_region* remote,
                            mori_link* link) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(local);
    MORI_REQUIRE(remote);
    MORI_ASSIGN_OR_RETURN(const mori::LinkKind kind,
                          agent->agent.LinkBetween(local->region, remote->region));
    return mori::capi::Give("link", link, static_cast<mori_link>(kind));
  });
}

mori_status mori_agent_revoke(mori_agent* agent, mori_const_buffer peer) {
  return CallAndWait([&] {
    MORI_REQUIRE(agent);
    MORI_ASSIGN_OR_RETURN(const auto name, ViewOf("peer", peer));
    return agent->agent.Revoke(name);
  });
}

mori_status mori_agent_counters(mori_agent* agent, mori_const_buffer peer,
                                mori_counters* counters) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_ASSIGN_OR_RETURN(const auto name, ViewOf("peer", peer));
    return mori::capi::WriteCounters(agent->agent.Counters(name), counters);
  });
}
