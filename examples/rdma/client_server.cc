// A client and a server meet over TCP. Then the client reads a text from the server's memory,
// writes it back in capitals, and sends a message to say so.
//
//   client_server server HOST[:PORT]     prints the client's arguments
//   client_server client HOST:PORT SECRET
#include "absl/strings/ascii.h"
#include "examples/rdma/meeting.h"
#include "examples/rdma/program.h"

namespace example {
namespace {

using mori::RdmaOp;

constexpr absl::string_view kText = "straight from one memory to the other";
constexpr int64_t kBytes = kText.size();

// One program's end of the connection. `memory` has the text, and room for a message after it.
struct Side {
  std::string& memory;
  const mori::RdmaMemoryRegion& local;
  const mori::RdmaRemoteRegion& remote;
  const mori::RdmaEndpoint& endpoint;
};

absl::Status Serve(const Side& side) {
  MORI_RETURN_IF_ERROR(side.endpoint.Post(
      {.op = RdmaOp::kReceive, .local = side.local.At(kBytes), .bytes = kBytes}));
  mori::RdmaCompletion message;
  MORI_ASSIGN_OR_RETURN(const int count,
                        side.endpoint.completion_queue().Wait({&message, 1}, kPatience));
  if (count == 0) return absl::DeadlineExceededError("the client has sent nothing");
  MORI_RETURN_IF_ERROR(message.status);
  std::cout << "OK: the client says '" << side.memory.substr(kBytes, message.bytes)
            << "', and the text is '" << side.memory.substr(0, kBytes) << "'\n";
  return absl::OkStatus();
}

absl::Status Ask(const Side& side) {
  mori::RdmaRequest text{
      .op = RdmaOp::kRead, .local = side.local.At(0), .remote = side.remote.At(0), .bytes = kBytes};
  MORI_RETURN_IF_ERROR(side.endpoint.Execute(text));
  std::cout << "OK: read '" << side.memory.substr(0, kBytes) << "'\n";
  absl::AsciiStrToUpper(&side.memory);
  // The message arrives after the write, and its completion stands for both.
  text.op = RdmaOp::kWrite;
  text.signaled = false;
  MORI_RETURN_IF_ERROR(side.endpoint.Post(text));
  return side.endpoint.Execute({.op = RdmaOp::kSend, .bytes = 4, .inline_data = "done"});
}

absl::Status Run(const std::vector<std::string>& words) {
  const bool serves = words.size() == 2 && words[0] == "server";
  if (!serves && (words.size() != 3 || words[0] != "client"))
    return mori::InvalidArgument("usage: client_server server HOST[:PORT]");
  MORI_ASSIGN_OR_RETURN(const mori::RdmaActivePort port, FirstPort());
  MORI_ASSIGN_OR_RETURN(const auto context, port.device.CreateRdmaDeviceContext());
  std::string memory(serves ? kText : "");
  memory.resize(2 * kBytes);
  MORI_ASSIGN_OR_RETURN(const auto local,
                        context.RegisterRdmaMemoryRegion(memory.data(), 2 * kBytes));
  MORI_ASSIGN_OR_RETURN(const auto endpoint,
                        context.CreateRdmaEndpoint({.port = port.port.number}));

  MORI_ASSIGN_OR_RETURN(auto tcp, serves ? AwaitClient(words[1]) : ReachServer(words[1], words[2]));
  MORI_ASSIGN_OR_RETURN(const std::string handle, Swap(tcp, endpoint.handle().Serialize()));
  MORI_ASSIGN_OR_RETURN(const auto peer, mori::RdmaEndpointHandle::Parse(handle));
  MORI_RETURN_IF_ERROR(context.ConnectEndpoint(endpoint, peer));
  MORI_ASSIGN_OR_RETURN(const std::string descriptor, Swap(tcp, local.Descriptor()));
  MORI_ASSIGN_OR_RETURN(const auto remote, mori::RdmaRemoteRegion::Parse(descriptor));

  const Side side{memory, local, remote, endpoint};
  MORI_RETURN_IF_ERROR(serves ? Serve(side) : Ask(side));
  // The server's endpoint stays until the client has its last acknowledgement.
  return Swap(tcp, "").status();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) { return example::ExitCode(example::Run({argv + 1, argv + argc})); }
