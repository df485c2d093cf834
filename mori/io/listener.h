// Takes other agents' connections, on a thread of its own.
#pragma once

#include <list>

#include "mori/base/gate.h"
#include "mori/io/agent_context.h"

namespace mori::io {

class Listener {
 public:
  struct Hooks {
    Listen listen;
    std::function<void(Identity, std::unique_ptr<transport::Target>)> arrived;
    // Called on the listener's thread after each Wake().
    std::function<void()> woken;
  };

  static absl::StatusOr<std::unique_ptr<Listener>> Start(AgentContext& context,
                                                         const std::string& address, Hooks hooks);
  ~Listener();

  // Where peers reach the agent.
  const Address& address() const { return address_; }
  void Wake() const;
  // Ends the thread, so that no more connections are taken, and frees the address.
  void Stop();

 private:
  // A connection that has shown the token, or is this user's, and is not yet part of a session.
  struct Caller {
    MessageSocket connection;
    bool local;
    Deadline deadline;
    std::optional<Hello> hello;
  };

  Listener(AgentContext& context, Hooks hooks) : context_(context), hooks_(std::move(hooks)) {}
  int PollMilliseconds() const;
  void Run();
  // Reads the caller's Hello, and answers an inquiry. Returns whether to keep the caller.
  bool Hear(Caller& caller);
  void MatchCallers();
  absl::StatusOr<transport::Direct> Choose(const Caller& caller);
  void Open(Caller control, Caller data);

  AgentContext& context_;
  Hooks hooks_;
  Address address_;
  Fd wake_fd_;
  std::vector<Gate> gates_;  // TCP's, and then the Unix socket's
  std::list<Caller> callers_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace mori::io
