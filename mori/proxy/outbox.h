// What a proxy has yet to send through one conduit. Frames and short payloads are copied here, and
// long ones are read where they lie. Puts to adjacent places share a frame.
#pragma once

#include <deque>
#include <vector>

#include "mori/proxy/conduit.h"
#include "mori/proxy/frame.h"
#include "mori/proxy/ring_reader.h"
#include "mori/proxy/staging.h"

namespace mori::proxy {

class Outbox {
 public:
  bool empty() const { return pieces_.empty(); }
  // Whether it holds so much that commands should wait in their rings.
  bool full() const { return text_end_ - text_sent_ > (256 << 10); }

  size_t bytes() const;

  void Add(const Frame& frame);
  // These two copy the bytes.
  void AddPut(uint64_t address, std::span<const char> bytes);
  void AddPut(const queue::ProxyCommand& command, size_t bytes);
  void AddLongPut(uint64_t address, std::span<const char> memory, bool staged, Ticket ticket);
  // The rank's memory, which only the staging can read if it is `staged`. If there is a ticket, a
  // hold on it is released once that has been read.
  void AddMemory(std::span<const char> memory, bool staged, Ticket ticket = {});

  // Makes one attempt, and gives the bytes that went.
  absl::StatusOr<size_t> Flush(Conduit& conduit, Staging& staging);
  // Takes a copy of what it still needs from `memory`.
  void LetGo(std::span<const char> memory, Staging& staging);
  // Sends nothing more of what it has.
  void Drop();

 private:
  struct Piece {
    const char* data = nullptr;  // null for the next bytes of the text
    size_t bytes = 0;
    Ticket ticket;
    bool staged = false;
    std::vector<char> copy = {};  // which `data` then points into
    // Where the staging has put all of it, and in which batch.
    const char* on_stage = nullptr;
    uint64_t batch = 0;
  };
  static constexpr size_t kNoPut = SIZE_MAX;

  char* Extend(size_t bytes);
  char* StartPut(uint64_t address, uint64_t bytes, size_t copied);
  void Stage(size_t first, Staging& staging);
  void Advance(size_t bytes);

  std::deque<Piece> pieces_;
  std::vector<char> text_;
  size_t text_sent_ = 0;
  size_t text_end_ = 0;
  size_t open_put_ = kNoPut;  // where the last frame is, if it is a put and still here in whole
  uint64_t next_address_ = 0;
  uint64_t last_batch_ = 0;
};

}  // namespace mori::proxy
