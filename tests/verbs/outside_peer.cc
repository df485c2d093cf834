// Plays the other side for rdma-core's own test programs.
//
//   outside_peer pingpong PORT ROUNDS BYTES   the client of `ibv_rc_pingpong -c`
//   outside_peer listen GROUP COUNT BYTES     for `mckey -s`
//   outside_peer send GROUP COUNT BYTES       to `mckey`
#include <poll.h>

#include <charconv>
#include <iostream>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "mori/base/socket.h"
#include "mori/verbs/multicast.h"
#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

absl::Status Require(bool good, const char* problem) {
  return good ? absl::OkStatus() : absl::DataLossError(problem);
}

// Each side writes "LID:QPN:PSN:GID" in hexadecimal, with its final zero.
absl::Status ExchangeAddresses(uint16_t port, const Side& side) {
  const Deadline deadline(kPatience);
  MORI_ASSIGN_OR_RETURN(const Fd socket, ConnectTcp({"127.0.0.1", port}, deadline));
  const RdmaEndpointHandle& own = side.end.handle();
  std::string text = absl::StrFormat(
      "%04x:%06x:%06x:%s", own.lid, own.number, own.first_packet,
      absl::BytesToHexString({reinterpret_cast<const char*>(own.gids[0].bytes.data()), 16}));
  text.push_back(0);
  MORI_RETURN_IF_ERROR(Require(write(socket.get(), text.data(), text.size()) == std::ssize(text) &&
                                   WaitFor(socket, POLLIN, deadline) &&
                                   read(socket.get(), text.data(), text.size()) == std::ssize(text),
                               "the server has not answered"));
  RdmaEndpointHandle peer{.name = "ibv_rc_pingpong", .gids = {RdmaGid()}};
  std::from_chars(&text[5], &text[11], peer.number, 16);
  std::from_chars(&text[12], &text[18], peer.first_packet, 16);
  std::ranges::copy(absl::HexStringToBytes(text.substr(19, 32)), peer.gids[0].bytes.begin());
  MORI_RETURN_IF_ERROR(side.context.ConnectEndpoint(side.end, peer));
  return Require(write(socket.get(), "done", 5) == 5, "the server has gone");
}

// The server sends back what it has received, since it has one buffer.
absl::Status PingPong(uint16_t port, int rounds, int64_t bytes) {
  Side side(OpenSoftRoce(0), 2 * bytes);
  MORI_RETURN_IF_ERROR(ExchangeAddresses(port, side));
  for (int round = 0; round < rounds; ++round) {
    RandomBytes(bytes).copy(side.memory.data(), bytes);
    // This is what the server looks for at the start of each page.
    for (int64_t at = 0; at < bytes; at += 4096) side.memory[at] = 0;
    MORI_RETURN_IF_ERROR(side.end.Post(side.Request(RdmaOp::kReceive, bytes, 0, bytes)));
    MORI_RETURN_IF_ERROR(side.end.Execute(side.Request(RdmaOp::kSend, 0, 0, bytes)));
    MORI_RETURN_IF_ERROR(side.Next().status);
    MORI_RETURN_IF_ERROR(
        Require(side.memory.substr(0, bytes) == side.memory.substr(bytes), "the echo differs"));
  }
  return absl::OkStatus();
}

absl::Status Multicast(bool sends, const std::string& address, int count, size_t bytes) {
  MORI_ASSIGN_OR_RETURN(const auto group, RdmaMulticastGroup::Join(OpenSoftRoce(0), {address}));
  std::cout << "joined\n" << std::flush;
  for (int i = 0; sends && i < count; ++i) MORI_RETURN_IF_ERROR(group.Send(RandomBytes(bytes)));
  // mckey gives its own number as the immediate.
  const auto take = [&](const RdmaMessage& message) {
    if (message.bytes.size() == bytes && message.immediate == message.endpoint) --count;
  };
  while (!sends && count > 0) {
    MORI_ASSIGN_OR_RETURN(const int taken, group.Receive(take, kPatience));
    MORI_RETURN_IF_ERROR(Require(taken > 0, "a message is missing"));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace mori::testing

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const std::string mode = argv[1];
  int port = 0, count = 0, bytes = 0;
  if (!absl::SimpleAtoi(argv[3], &count) || !absl::SimpleAtoi(argv[4], &bytes)) return 2;
  if (mode == "pingpong" && !absl::SimpleAtoi(argv[2], &port)) return 2;
  const absl::Status status = mode == "pingpong"
                                  ? mori::testing::PingPong(port, count, bytes)
                                  : mori::testing::Multicast(mode == "send", argv[2], count, bytes);
  std::cout << status << '\n';
  return status.ok() ? 0 : 1;
}
