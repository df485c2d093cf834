// What endpoints without a NIC send each other. Each has a connection to the other's responder, on
// which it sends messages of pieces and gets answers, in the same order.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "mori/base/wire.h"
#include "mori/queue/request.h"

namespace mori::queue {

// A request goes in pieces of this size, and a message ends once it has that much.
inline constexpr int64_t kPieceBytes = 256 << 10;
inline constexpr int64_t kMessageLimit = 4 * kPieceBytes;

struct Piece {
  static constexpr int64_t kHeaderBytes = 64;

  int64_t bytes() const { return std::min(kPieceBytes, request.bytes - offset); }
  bool is_last() const { return offset + bytes() == request.bytes; }
  // Whether its bytes come back in the answer. If not, they go with it.
  bool fetches() const { return request.op == QueueOp::kRead || request.is_atomic(); }

  void AppendTo(WireWriter& message) const {
    message.Int(static_cast<int>(request.op)).Int(request.bytes).Int(offset);
    message.Int(static_cast<int64_t>(request.remote.address)).Int(request.remote.key);
    message.Int(static_cast<int64_t>(request.operand)).Int(static_cast<int64_t>(request.expected));
    message.String(payload);
  }
  static std::string Finish(WireWriter& message) { return message.Int(0).Take(); }

  static absl::StatusOr<std::vector<Piece>> Parse(absl::string_view message) {
    WireReader reader(message);
    std::vector<Piece> pieces;
    while (const int op = reader.Int(0, static_cast<int>(QueueOp::kCompareSwap))) {
      Piece& piece = pieces.emplace_back();
      QueueRequest& request = piece.request;
      request.op = static_cast<QueueOp>(op);
      request.bytes = reader.Int<int64_t>(0, kMaxRequestBytes);
      piece.offset = reader.Int<int64_t>(0, request.is_atomic() ? 0 : request.bytes);
      request.remote = {static_cast<uint64_t>(reader.Int()), reader.Int<uint32_t>(0, UINT32_MAX)};
      request.operand = reader.Int();
      request.expected = reader.Int();
      piece.payload = reader.String();
      if (std::ssize(piece.payload) != (piece.fetches() ? 0 : piece.bytes()) ||
          (request.is_atomic() && (request.bytes != 8 || request.remote.address % 8 != 0)))
        return InvalidArgument("a request is malformed");
    }
    MORI_RETURN_IF_ERROR(reader.Finish("a request"));
    return pieces;
  }

  QueueRequest request;  // its `local` is not sent
  int64_t offset = 0;
  std::string payload;
};

struct Answer {
  std::string Serialize() const {
    return WireWriter().Int(done).Int(static_cast<int>(next)).String(fetched).Take();
  }

  static absl::StatusOr<Answer> Parse(absl::string_view message) {
    WireReader reader(message);
    Answer answer{reader.Int<int64_t>(0, INT64_MAX),
                  static_cast<QueueStatus>(reader.Int(0, static_cast<int>(QueueStatus::kNicFault))),
                  reader.String()};
    MORI_RETURN_IF_ERROR(reader.Finish("an answer"));
    return answer;
  }

  int64_t done = 0;                     // how many more pieces have succeeded
  QueueStatus next = QueueStatus::kOk;  // or why the one after those has failed
  std::string fetched;                  // by those, in order
};

}  // namespace mori::queue
