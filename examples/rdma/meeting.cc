#include "examples/rdma/meeting.h"

#include <iostream>

#include "mori/base/gate.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace example {

absl::StatusOr<mori::MessageSocket> AwaitClient(const std::string& address) {
  MORI_ASSIGN_OR_RETURN(mori::Address own, mori::Address::Parse(address));
  MORI_ASSIGN_OR_RETURN(mori::Fd listener, mori::ListenTcp(own));
  MORI_ASSIGN_OR_RETURN(own.port, mori::PortOf(listener));
  MORI_ASSIGN_OR_RETURN(const std::string secret, mori::RandomToken());
  std::cout << "client " << own.ToString() << " " << secret << '\n' << std::flush;
  mori::Gate gate(std::move(listener), secret);
  for (const mori::Deadline deadline(mori::kDefaultTimeout); !deadline.passed();) {
    std::vector<pollfd> entries;
    gate.AddPollEntries(entries);
    poll(entries.data(), entries.size(), deadline.PollMilliseconds());
    MORI_ASSIGN_OR_RETURN(std::vector<mori::Gate::Admitted> admitted, gate.Admit());
    if (!admitted.empty()) return std::move(admitted[0].socket);
  }
  return absl::DeadlineExceededError("no client has come");
}

absl::StatusOr<mori::MessageSocket> ReachServer(const std::string& address,
                                                const std::string& secret) {
  const mori::Deadline deadline(mori::kDefaultTimeout);
  MORI_ASSIGN_OR_RETURN(const mori::Address server, mori::Address::Parse(address));
  MORI_ASSIGN_OR_RETURN(mori::Fd socket, mori::ConnectTcp(server, deadline));
  mori::MessageSocket connection(std::move(socket));
  MORI_RETURN_IF_ERROR(mori::Prove(connection, {secret}, deadline));
  return connection;
}

absl::StatusOr<std::string> Swap(mori::MessageSocket& connection, const std::string& bytes) {
  connection.Send({bytes});
  MORI_ASSIGN_OR_RETURN(mori::Message answer,
                        connection.Await(mori::Deadline(mori::kDefaultTimeout)));
  return std::move(answer.bytes);
}

}  // namespace example
