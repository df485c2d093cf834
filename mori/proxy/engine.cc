#include "mori/proxy/engine.h"

#include <algorithm>

#include "mori/bootstrap/rounds.h"
#include "mori/proxy/verbs_conduit.h"

namespace mori::proxy {
namespace {

// A peer's goodbye or failure comes by another connection, and so may be later than a line's end.
constexpr absl::Duration kGrace = absl::Seconds(1);
// Slots go back to the lanes this often, so that the lanes can fill a ring while it is being
// emptied.
constexpr uint64_t kFreedTogether = 128;

}  // namespace

Engine::Engine(const ChannelContext& context, std::span<queue::ProxySlots> slots, int lines,
               Switchboard switchboard, Staging staging, std::shared_ptr<Fabric> fabric)
    : context_(context),
      lines_(lines),
      switchboard_(std::move(switchboard)),
      staging_(std::move(staging)),
      fabric_(std::move(fabric)),
      by_line_(static_cast<size_t>(context.size) * lines),
      unbroken_(context.size),
      ended_(context.size) {
  rings_.reserve(slots.size());
  for (queue::ProxySlots& ring : slots) rings_.emplace_back(ring);
}

Engine::End& Engine::AddEnd(Line line) {
  ++unbroken_[line.peer];
  return ends_.emplace_back(Path(context_.rank, line.peer, staging_), line);
}

Engine::End& Engine::EndOf(Line line) {
  End*& end = by_line_[line.peer * lines_ + line.index];
  if (end == nullptr) {
    end = &AddEnd(line);
    switchboard_.Call(line);
  }
  return *end;
}

bool Engine::TakeCommands(bool all) {
  bool took = false;
  for (int ring_index = 0; RingReader& ring : rings_) {
    const int index = ring_index++ % lines_;
    for (uint64_t taken = 1; taken <= queue::ProxySlots::kDepth; ++taken) {
      queue::ProxyHeader header{};
      if (!ring.Peek(header)) break;
      if (header.op == queue::ProxyOp::kQuiet || header.op == queue::ProxyOp::kFlush) {
        const Ticket ticket = ring.Take();
        for (End& end : ends_) {
          if (end.line.index != index) continue;
          header.op == queue::ProxyOp::kQuiet ? end.path.PostQuiet(ticket)
                                              : end.path.PostFlush(ticket);
        }
      } else if (Path& path = EndOf({header.peer, index}).path; all || !path.full()) {
        path.Post(header, ring.Take());
      } else {
        ring.Blame(header.peer);
        break;
      }
      took = true;
      if (taken % kFreedTogether == 0) has_news_ |= ring.Publish();
    }
  }
  return took;
}

bool Engine::has_commands() const {
  return std::ranges::any_of(rings_, [&](const RingReader& ring) {
    queue::ProxyHeader header{};
    if (!ring.Peek(header)) return ring.has_released();
    const int index = static_cast<int>(&ring - rings_.data()) % lines_;
    const End* const end = by_line_[header.peer * lines_ + index];
    return end == nullptr || !end->path.full() || ring.has_released();
  });
}

bool Engine::has_unsent() const {
  return has_commands() ||
         std::ranges::any_of(ends_, [](const End& end) { return !end.path.outbox().empty(); });
}

bool Engine::is_flushing() const {
  return std::ranges::any_of(ends_, &Path::is_flushing, &End::path);
}

void Engine::Break(End& end, const absl::Status& problem) {
  --unbroken_[end.line.peer];
  end.path.conduit() = nullptr;
  end.problem = problem;
  end.grace = Deadline(kGrace);
}

void Engine::TakeEvents() {
  using enum Switchboard::Event::Kind;
  for (Switchboard::Event& event : switchboard_.Progress()) {
    End*& known = by_line_[event.line.peer * lines_ + event.line.index];
    End* end = nullptr;
    if (event.kind != kAnswered) {
      end = &EndOf(event.line);
    } else if (event.line.peer == context_.rank) {
      end = &AddEnd(event.line);
    } else {
      end = known = known == nullptr ? &AddEnd(event.line) : known;
    }
    // A knock can fail after its purpose is served.
    if (event.kind == kKnock || end->path.conduit() != nullptr || end->grace) continue;
    if (const absl::Status status = Connect(end->path, std::move(event.connection)); !status.ok())
      Break(*end, status);
  }
}

absl::Status Engine::Connect(Path& path, absl::StatusOr<MessageSocket> connection) {
  MORI_RETURN_IF_ERROR(connection.status());
  MORI_ASSIGN_OR_RETURN(path.conduit(), fabric_ ? VerbsConduit(*fabric_, *std::move(connection))
                                                : TcpConduit(*std::move(connection)));
  if (interposer_) path.conduit() = interposer_(std::move(path.conduit()));
  return absl::OkStatus();
}

absl::Status Engine::JudgeUnconnected(End& end) const {
  const int peer = end.line.peer;
  const bool ended = ended_[peer];
  // A line that is still being connected may have the peer's last bytes in its socket.
  if ((ended && end.grace) || CpuLane::LoadAcquire(&context_.health->closed[peer]) != 0) {
    return end.path.Abandon() ? absl::OkStatus() : DepartedRank(peer, ended).ToStatus();
  }
  if (absl::IsResourceExhausted(end.problem)) return end.problem;
  if (!end.grace || !end.grace->passed()) return absl::OkStatus();
  return LostRank(peer, absl::StrCat("cannot be reached from rank ", context_.rank, ": ",
                                     end.problem.message()))
      .ToStatus();
}

absl::StatusOr<bool> Engine::Flush() {
  bool moved = false;
  for (End& end : ends_) {
    if (end.path.conduit() == nullptr) {
      MORI_RETURN_IF_ERROR(JudgeUnconnected(end));
      continue;
    }
    if (!end.path.outbox().empty() && end.writable) {
      MORI_ASSIGN_OR_RETURN(end.writable, end.path.Send());
      moved |= end.writable;
    }
    moved |= end.path.EndFlushes();
  }
  for (RingReader& ring : rings_) has_news_ |= ring.Publish();
  return moved;
}

absl::StatusOr<bool> Engine::Send() {
  const bool took = TakeCommands(/*all=*/false);
  MORI_ASSIGN_OR_RETURN(const bool sent, Flush());
  return took || sent;
}

bool Engine::AddPollEntries(std::vector<pollfd>& entries, bool sleeps) {
  bool has_timer = switchboard_.has_events();
  for (End& end : ends_) {
    Conduit* const conduit = end.path.conduit().get();
    entries.push_back(conduit == nullptr ? pollfd{.fd = -1}
                                         : conduit->PollEntry(!end.path.outbox().empty(), sleeps));
    has_timer |=
        conduit == nullptr &&
        (!end.path.settled() || CpuLane::LoadAcquire(&context_.health->closed[end.line.peer]) == 0);
  }
  switchboard_.AddPollEntries(entries);
  return has_timer;
}

absl::StatusOr<bool> Engine::Step() {
  MORI_ASSIGN_OR_RETURN(bool moved, Send());
  entries_.clear();
  AddPollEntries(entries_, /*sleeps=*/false);
  poll(entries_.data(), entries_.size(), 0);
  const size_t polled = ends_.size();
  bool again = false;
  for (size_t i = 0; i < polled; ++i) {
    End& end = ends_[i];
    if (end.path.conduit() == nullptr) continue;
    const int events = entries_[i].fd < 0 ? POLLIN | POLLOUT : entries_[i].revents;
    if ((events & POLLOUT) != 0) again = end.writable = true;
    if ((events & ~POLLOUT) == 0) continue;
    const absl::StatusOr<bool> received = end.path.Receive();
    if (!absl::IsUnavailable(received.status())) MORI_RETURN_IF_ERROR(received.status());
    if (!received.ok()) Break(end, received.status());
    moved |= received.value_or(true);
  }
  if (switchboard_.has_events() ||
      std::ranges::any_of(std::span(entries_).subspan(polled), &pollfd::revents)) {
    TakeEvents();
    moved = true;
  }
  if (!moved && !again) {
    for (const End& end : ends_) end.path.NoteHolds();
    return false;
  }
  MORI_ASSIGN_OR_RETURN(const bool sent, Flush());
  return moved || sent;
}

void Engine::Expose(uint64_t key, std::span<char> memory, const Fabric::Pin& area) {
  staging_.Expose(key, memory);
  if (area != nullptr) fabric_->Add(key, area);
}

void Engine::Withdraw(uint64_t key) {
  TakeCommands(/*all=*/true);  // queued commands may read the memory that is being withdrawn
  if (fabric_) fabric_->Remove(key);
  const std::span<char> memory = staging_.Withdraw(key);
  for (End& end : ends_) end.path.LetGo(memory);
}

void Engine::Confirm() {
  TakeCommands(/*all=*/true);
  for (End& end : ends_) end.path.PostQuiet({});
}

bool Engine::settled() const {
  return std::ranges::all_of(ends_, [](const End& end) { return end.grace || end.path.settled(); });
}

Traffic Engine::traffic(std::optional<int> peer) const {
  Traffic all;
  for (const End& end : ends_) {
    if (peer.value_or(end.line.peer) != end.line.peer) continue;
    all.retries += end.path.traffic().retries;
    all.sent_bytes += end.path.traffic().sent_bytes;
    all.written_bytes += end.path.traffic().written_bytes;
  }
  return all;
}

}  // namespace mori::proxy
