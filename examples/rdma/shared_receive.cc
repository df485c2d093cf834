// A server takes 800 messages from eight clients with 16 buffers in all, and posts no receive. To
// keep it short, the clients are in the same process.
#include <map>

#include "examples/rdma/program.h"

namespace example {
namespace {

constexpr int kClients = 8;
constexpr int kMessages = 100;

absl::Status Run() {
  MORI_ASSIGN_OR_RETURN(const mori::RdmaActivePort port, FirstPort());
  MORI_ASSIGN_OR_RETURN(const auto context, port.device.CreateRdmaDeviceContext());
  MORI_ASSIGN_OR_RETURN(const auto inbox,
                        context.CreateSharedReceiveQueue({.buffers = 16, .buffer_bytes = 64}));
  std::vector<mori::RdmaEndpoint> endpoints;
  for (int i = 0; i < kClients; ++i) {
    const int number = port.port.number;
    MORI_ASSIGN_OR_RETURN(const auto server, context.CreateRdmaEndpoint(
                                                 {.port = number, .shared_receive_queue = inbox}));
    MORI_ASSIGN_OR_RETURN(const auto client, context.CreateRdmaEndpoint({.port = number}));
    MORI_RETURN_IF_ERROR(context.ConnectEndpoint(server, client.handle()));
    MORI_RETURN_IF_ERROR(context.ConnectEndpoint(client, server.handle()));
    endpoints.insert(endpoints.end(), {server, client});
    // A message that finds no buffer waits in its sender's queue.
    for (int n = 0; n < kMessages; ++n) {
      const std::string text = absl::StrCat(n);
      MORI_RETURN_IF_ERROR(client.Post({.op = mori::RdmaOp::kSend,
                                        .bytes = std::ssize(text),
                                        .inline_data = text.data(),
                                        .signaled = false}));
    }
  }

  std::map<uint32_t, int> next;  // the message that each server endpoint is to get next
  absl::Status status;
  const auto take = [&](const mori::RdmaMessage& message) {
    status.Update(message.status);
    if (message.bytes != absl::StrCat(next[message.endpoint]++))
      status.Update(absl::DataLossError("a message is out of order"));
  };
  for (int left = kClients * kMessages; left > 0 && status.ok();) {
    MORI_ASSIGN_OR_RETURN(const int count, inbox.Receive(take, kPatience));
    if (count == 0) return absl::DeadlineExceededError("a message is missing");
    left -= count;
  }
  if (status.ok()) std::cout << "OK: " << next.size() << " clients were heard in order\n";
  return status;
}

}  // namespace
}  // namespace example

int main() { return example::ExitCode(example::Run()); }
