// What a loop's tasks wait for.
#pragma once

#include <poll.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mori::net {

// How soon to make progress again, from the latest to the soonest.
enum class Pace : uint8_t {
  kIdle,     // when a descriptor is ready
  kWaiting,  // also after some milliseconds, for a timer
  kPolling,  // soon: a GPU or a NIC is at work, and tells nobody when it ends
  kMoving,   // at once
};

// Collects descriptors, for a look at them before a turn of the loop, or to sleep on.
class Poller {
 public:
  // Whether the loop is about to sleep. It then reports no events, but looks again when it wakes.
  bool sleeps() const { return sleeps_; }
  // Whether this look takes in the descriptors that are not urgent. One does every 100 µs.
  bool thorough() const { return thorough_; }

  // Sets `*ready` if one of the entry's events, or an error, may have occurred.
  void Add(pollfd entry, bool* ready = nullptr) {
    if (thorough_) AddUrgent(entry, ready);
  }
  // Like Add(), for a descriptor that carries data, and that every turn looks at.
  void AddUrgent(pollfd entry, bool* ready) {
    // poll() refuses more entries than the process may have descriptors.
    if (entries_.empty() || entries_.back().fd != entry.fd) entries_.push_back({.fd = entry.fd});
    entries_.back().events = static_cast<int16_t>(entries_.back().events | entry.events);
    if (ready != nullptr) watchers_.push_back({entries_.size() - 1, entry.events, ready});
  }
  // Whether `fd` has been added, for a descriptor that several tasks share.
  bool Has(int fd) const { return std::ranges::find(entries_, fd, &pollfd::fd) != entries_.end(); }
  // Keeps the loop from sleeping.
  void StayAwake() { stays_awake_ = true; }

 private:
  friend class Loop;

  struct Watcher {
    size_t entry;
    int events;
    bool* ready;
  };

  void Reset(bool sleeps, bool thorough) {
    entries_.clear();
    watchers_.clear();
    sleeps_ = sleeps;
    thorough_ = thorough;
    stays_awake_ = false;
  }

  std::vector<pollfd> entries_;
  std::vector<Watcher> watchers_;
  bool sleeps_ = false;
  bool thorough_ = false;
  bool stays_awake_ = false;
};

}  // namespace mori::net
