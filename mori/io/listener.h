// Takes other agents' connections, as a task of a shared loop.
#pragma once

#include <list>

#include "mori/io/agent_context.h"
#include "mori/io/greeting.h"
#include "mori/io/session/target.h"

namespace mori::io {

// A connection that has proved a secret, and is not yet part of a session.
struct Caller {
  MessageSocket connection;
  bool local;
  Deadline deadline;
  std::optional<Hello> hello = {};
};

// Welcomes the two connections of a session, or gives null if it refuses them. It can take long.
absl::StatusOr<std::shared_ptr<Target>> Receive(AgentContext& context, Caller control, Caller data);

class Listener final : private net::Task {
 public:
  // Called in a turn, with a session's two connections.
  using Arrived = std::function<void(Caller control, Caller data)>;

  static absl::StatusOr<std::unique_ptr<Listener>> Start(const AgentContext& context,
                                                         const std::string& address,
                                                         Arrived arrived);
  ~Listener() override { Stop(); }

  // Where peers reach the agent.
  const Address& address() const { return address_; }
  // Takes no more connections, and frees the address.
  void Stop();

 private:
  Listener(const AgentContext& context, Arrived arrived)
      : context_(context), arrived_(std::move(arrived)) {}

  void AddGate(Fd socket, bool local);
  void Watch(net::Poller& poller) override;
  Pace Progress(int64_t slice) override;
  // Reads the caller's Hello, and answers an inquiry. Returns whether to keep the caller.
  bool Hear(Caller& caller) const;
  void MatchCallers();

  const AgentContext& context_;
  const Arrived arrived_;
  Address address_;
  std::shared_ptr<net::Loop> loop_;
  std::vector<Gate> gates_;  // TCP's, and then the Unix socket's
  std::list<Caller> callers_;
  std::vector<pollfd> entries_;
  bool is_ready_ = true;
  std::optional<Deadline> next_look_;  // set while a caller can time out
  std::optional<Deadline> pause_;      // for a descriptor to become free
};

}  // namespace mori::io
