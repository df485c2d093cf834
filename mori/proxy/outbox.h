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
  bool empty() const { return fragments_.empty(); }
  // Whether it holds so much that commands should wait in their rings.
  bool full() const { return text_end_ - text_sent_ > (256 << 10); }

  size_t bytes() const;

  void Add(const Frame& frame);
  // Adds a put, with a copy of `bytes`.
  void AddPut(uint64_t address, std::span<const char> bytes);
  // Adds a put, with a copy of the `bytes` that are inline in the command.
  void AddPut(const queue::ProxyCommand& command, size_t bytes);
  // Adds a put whose bytes are read where they lie, as by AddMemory().
  void AddLongPut(uint64_t address, std::span<const char> memory, bool staged, Ticket ticket);
  // Adds bytes of the rank's memory, without copying them. If they are `staged`, only the staging
  // can read them. If there is a ticket, a hold on it is released once they have been read.
  void AddMemory(std::span<const char> memory, bool staged, Ticket ticket = {});

  // Makes one attempt to send, and gives how many bytes went.
  absl::StatusOr<size_t> Flush(Conduit& conduit, Staging& staging);
  // Takes a copy of what it still needs from `memory`.
  void LetGo(std::span<const char> memory, Staging& staging);
  // Discards all that is unsent, and releases its tickets.
  void Drop();

 private:
  struct Fragment {
    const char* data = nullptr;  // null for the next bytes of `text_`
    size_t bytes = 0;
    Ticket ticket;
    bool staged = false;
    std::vector<char> copy = {};  // if there is a copy, `data` points into it
    // Where the staging has put a copy of the whole fragment, and in which batch.
    const char* on_stage = nullptr;
    uint64_t batch = 0;
  };
  static constexpr size_t kNoPut = SIZE_MAX;

  char* Extend(size_t bytes);
  char* StartPut(uint64_t address, uint64_t bytes, size_t copied);
  void Stage(size_t first, Staging& staging);
  void Advance(size_t bytes);

  std::deque<Fragment> fragments_;
  std::vector<char> text_;
  size_t text_sent_ = 0;
  size_t text_end_ = 0;
  size_t open_put_ = kNoPut;  // where the last frame is, if it is a put and still here in whole
  uint64_t next_address_ = 0;
  uint64_t last_batch_ = 0;
};

}  // namespace mori::proxy
