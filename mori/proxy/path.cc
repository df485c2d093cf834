#include "mori/proxy/path.h"

#include <algorithm>
#include <cstring>

#include "mori/bootstrap/rounds.h"
#include "mori/channel/network.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

using Kind = Frame::Kind;
using Op = queue::ProxyOp;

// A shorter put is cheaper to copy than to point to.
constexpr uint64_t kShortPut = 256;
// The most that one Receive() takes. More would keep the proxy from its other conduits.
constexpr size_t kMaxReceived = 2 << 20;
// The most holds of one list that NoteHolds() notes. Only a ring's oldest command is blamed on a
// peer.
constexpr size_t kMaxNoted = size_t{4} * kMaxRings;

}  // namespace

template <class... Parts>
absl::Status Path::PeersMistake(const Parts&... parts) const {
  return ErrorOfRank(peer_, InvalidArgument(parts...)).ToStatus();
}

void Path::Post(queue::ProxyHeader header, Ticket ticket) {
  queue::ProxyCommand& command = (*ticket.ring)[ticket.number];
  const uint64_t address = command.address;
  char* const local = reinterpret_cast<char*>(command.words[0]);
  const auto on_word = [&](Kind kind) {
    return Frame{kind,    header.atomic,    header.bytes,    {},
                 address, command.words[0], command.words[1]};
  };
  const bool staged = staging_.staged() && !header.on_host && header.op != Op::kGetInline;
  const auto get = [&](std::span<char> to) {
    Ask({.kind = Kind::kGet, .address = address, .value = to.size()}, header.op, ticket, to,
        staged);
  };
  ++posted_;
  switch (header.op) {
    case Op::kPutInline:
    case Op::kPut:
      header.op == Op::kPut ? Put(address, {local, command.words[1]}, staged, ticket)
                            : outbox_.AddPut(command, header.bytes);
      if (header.atomic == AtomicOp{}) return;
      return outbox_.Add({header.atomic == AtomicOp::kSwap ? Kind::kStore : Kind::kChange,
                          header.atomic,
                          sizeof(uint64_t),
                          {},
                          command.words[queue::ProxyCommand::kSignalAddress],
                          command.words[queue::ProxyCommand::kSignalValue]});
    case Op::kStore:
      return outbox_.Add(on_word(Kind::kStore));
    case Op::kChange:
      return outbox_.Add(on_word(Kind::kChange));
    case Op::kFetch:
      return Ask(on_word(Kind::kFetch), header.op, ticket);
    case Op::kGet:
      return get({local, command.words[1]});
    default:
      return get({reinterpret_cast<char*>(command.words), header.bytes});
  }
}

void Path::Put(uint64_t address, std::span<const char> from, bool staged, Ticket ticket) {
  if (from.size() <= kShortPut && !staged) {
    const Unwatched unwatched;
    return outbox_.AddPut(address, from);
  }
  ticket.ring->Hold(ticket.number, peer_);
  if (conduit_ != nullptr && conduit_->Write(address, from)) {
    writing_.push_back(ticket);
    traffic_.sent_bytes += std::ssize(from);
    traffic_.written_bytes += std::ssize(from);
    return;
  }
  outbox_.AddLongPut(address, from, staged, ticket);
}

void Path::EndWrites(size_t count) {
  for (; count > 0; --count, writing_.pop_front())
    writing_.front().ring->Release(writing_.front().number);
}

void Path::PostQuiet(Ticket ticket) {
  if (confirmed_ != posted_) Ask({.kind = Kind::kQuiet}, Op::kQuiet, ticket);
}

void Path::PostFlush(Ticket ticket) {
  const uint64_t streamed = streamed_ + outbox_.bytes();
  if (streamed == departed_) return;
  ticket.ring->Hold(ticket.number, peer_);
  flushes_.push_back({ticket, streamed});
}

bool Path::EndFlushes() {
  if (flushes_.empty() || flushes_.front().streamed > streamed_) return false;
  const uint64_t before =
      std::exchange(departed_, streamed_ - std::min<uint64_t>(conduit_->Unsent(), streamed_));
  for (; !flushes_.empty() && flushes_.front().streamed <= departed_; flushes_.pop_front())
    flushes_.front().ticket.ring->Release(flushes_.front().ticket.number);
  return departed_ != before;
}

void Path::NoteHolds() const {
  const auto note = [this](const auto& holds) {
    for (size_t i = 0; i < std::min(holds.size(), kMaxNoted); ++i) {
      if (const Ticket ticket = holds[i].ticket; ticket.ring != nullptr)
        ticket.ring->NoteHolder(ticket.number, peer_);
    }
  };
  note(awaited_);
  note(flushes_);
}

void Path::Ask(const Frame& frame, Op op, Ticket ticket, std::span<char> destination, bool staged) {
  if (ticket.ring != nullptr) ticket.ring->Hold(ticket.number, peer_);
  awaited_.push_back({op, ticket, posted_, destination, staged});
  outbox_.Add(frame);
}

void Path::EndOldest() {
  const Awaited& oldest = awaited_.front();
  confirmed_ = oldest.posted;
  if (RingReader* const ring = oldest.ticket.ring) {
    oldest.op == Op::kFetch || oldest.op == Op::kGetInline ? ring->Answer(oldest.ticket.number)
                                                           : ring->Release(oldest.ticket.number);
  }
  awaited_.pop_front();
}

absl::StatusOr<bool> Path::Send() {
  const absl::StatusOr<size_t> sent = outbox_.Flush(*conduit_, staging_);
  // Receive() finds the broken conduit too, after all that the peer has sent.
  if (absl::IsUnavailable(sent.status())) return false;
  MORI_RETURN_IF_ERROR(sent.status());
  traffic_.sent_bytes += static_cast<int64_t>(*sent);
  streamed_ += *sent;
  if (*sent == 0) ++traffic_.retries;
  return *sent > 0;
}

absl::StatusOr<size_t> Path::ReceiveAll() {
  size_t total = 0;
  for (bool more = true; more && total < kMaxReceived;) {
    const size_t in_place = landing_.to == nullptr || landing_.staged ? 0 : landing_.bytes;
    const std::span<char> inbox = staging_.Inbox(landing_.to, landing_.bytes - in_place);
    const iovec parts[] = {{landing_.to, in_place}, {inbox.data(), inbox.size()}};
    MORI_ASSIGN_OR_RETURN(const size_t got, [&] {
      const Unwatched unwatched;
      return conduit_->Receive(std::span(parts).last(in_place == 0 ? 1 : 2));
    }());
    if (in_place > 0) Landed(std::min(got, in_place));
    MORI_RETURN_IF_ERROR(Parse(inbox.first(got - std::min(got, in_place))));
    staging_.Start();
    total += got;
    more = got == in_place + inbox.size();
  }
  return total;
}

absl::StatusOr<bool> Path::Receive() {
  const absl::StatusOr<size_t> total = ReceiveAll();
  MORI_RETURN_IF_ERROR(staging_.Finish());  // also after an error: the memory may be taken back
  MORI_RETURN_IF_ERROR(total.status());
  const int written = conduit_->TakeWritten();
  EndWrites(written);
  return *total > 0 || written > 0;
}

void Path::Landed(size_t bytes) {
  if (landing_.to != nullptr) landing_.to += bytes;
  landing_.bytes -= bytes;
  if (landing_.bytes > 0) return;
  if (landing_.answers) EndOldest();
  landing_ = {};
}

absl::Status Path::Parse(std::span<const char> bytes) {
  while (!bytes.empty()) {
    const bool payload = landing_.bytes > 0;
    const size_t taken =
        std::min(bytes.size(), payload ? landing_.bytes : sizeof(frame_) - frame_bytes_);
    if (payload) {
      if (landing_.to != nullptr && landing_.staged) {
        staging_.Write(landing_.to, bytes.data(), static_cast<int64_t>(taken));
      } else if (landing_.to != nullptr) {
        const Unwatched unwatched;
        std::memcpy(landing_.to, bytes.data(), taken);
      }
      Landed(taken);
    } else {
      std::memcpy(reinterpret_cast<char*>(&frame_) + frame_bytes_, bytes.data(), taken);
      frame_bytes_ = (frame_bytes_ + taken) % sizeof(frame_);
      if (frame_bytes_ == 0) MORI_RETURN_IF_ERROR(Handle(frame_));
    }
    bytes = bytes.subspan(taken);
  }
  return absl::OkStatus();
}

absl::StatusOr<char*> Path::Find(const Frame& frame, uint64_t bytes) const {
  char* const place = staging_.Find(frame.address & ~Network::kRegistered, bytes);
  if (place != nullptr) return place;
  if ((frame.address & Network::kRegistered) != 0)
    return PeersMistake("rank ", rank_, " has dropped the registration that was accessed");
  if (frame.kind != Kind::kFetch && frame.kind != Kind::kGet) return nullptr;
  return PeersMistake("rank ", rank_,
                      " is on another node, and has dropped the memory that was read");
}

absl::Status Path::Handle(const Frame& frame) {
  switch (frame.kind) {
    case Kind::kPut: {
      MORI_ASSIGN_OR_RETURN(char* const to, Find(frame, frame.value));
      if (frame.value > 0) landing_ = {to, frame.value, staging_.staged()};
      return absl::OkStatus();
    }
    case Kind::kGet: {
      MORI_ASSIGN_OR_RETURN(const char* const from, Find(frame, frame.value));
      if (frame.value == 0) break;
      outbox_.Add({.kind = Kind::kData, .value = frame.value});
      outbox_.AddMemory({from, frame.value}, staging_.staged());
      return absl::OkStatus();
    }
    case Kind::kStore:
    case Kind::kChange:
    case Kind::kFetch:
      return HandleWord(frame);
    case Kind::kQuiet:
      // The answer goes out only after the staging has finished.
      outbox_.Add({.kind = Kind::kValue});
      return absl::OkStatus();
    case Kind::kValue:
    case Kind::kData:
      return HandleAnswer(frame);
  }
  return PeersMistake("it has sent a malformed request");
}

absl::Status Path::HandleWord(const Frame& frame) {
  const int bytes = frame.word_bytes;
  const bool known = frame.atomic >= AtomicOp::kAdd && frame.atomic <= AtomicOp::kCompareSwap;
  if ((bytes != 4 && bytes != 8) || (frame.kind != Kind::kStore && !known))
    return PeersMistake("it has sent a malformed request");
  MORI_ASSIGN_OR_RETURN(char* const word, Find(frame, bytes));
  if (word == nullptr) return absl::OkStatus();
  if (reinterpret_cast<uintptr_t>(word) % bytes != 0) {
    return PeersMistake("a kernel accesses a word of ", bytes,
                        " bytes, which is not aligned in rank ", rank_, "'s memory");
  }
  if (frame.kind == Kind::kStore) {
    staging_.Store(word, bytes, frame.value);
  } else if (frame.kind == Kind::kChange) {
    staging_.Change(frame.atomic, word, bytes, frame.value, frame.expected);
  } else {
    outbox_.Add({.kind = Kind::kValue,
                 .value = staging_.Fetch(frame.atomic, word, bytes, frame.value, frame.expected)});
  }
  return absl::OkStatus();
}

absl::Status Path::HandleAnswer(const Frame& frame) {
  const size_t bytes = frame.kind == Kind::kData ? frame.value : 0;
  if (awaited_.empty() || awaited_.front().destination.size() != bytes)
    return PeersMistake("it has sent an answer that was not asked for");
  const Awaited& oldest = awaited_.front();
  if (bytes > 0) {
    landing_ = {oldest.dropped ? nullptr : oldest.destination.data(), bytes, oldest.staged,
                /*answers=*/true};
    return absl::OkStatus();
  }
  if (oldest.op == Op::kFetch) (*oldest.ticket.ring)[oldest.ticket.number].words[0] = frame.value;
  EndOldest();
  return absl::OkStatus();
}

void Path::LetGo(std::span<const char> memory) {
  const auto inside = [&](const char* data) {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(memory.data()) <
           memory.size();
  };
  outbox_.LetGo(memory, staging_);
  if (inside(landing_.to)) landing_.to = nullptr;
  for (Awaited& awaited : awaited_) awaited.dropped |= inside(awaited.destination.data());
}

bool Path::Abandon() {
  outbox_.Drop();
  EndWrites(writing_.size());
  for (; !flushes_.empty(); flushes_.pop_front())
    flushes_.front().ticket.ring->Release(flushes_.front().ticket.number);
  if (std::ranges::count(awaited_, Op::kQuiet, &Awaited::op) < std::ssize(awaited_)) return false;
  while (!awaited_.empty()) EndOldest();
  confirmed_ = posted_;
  return true;
}

}  // namespace mori::proxy
