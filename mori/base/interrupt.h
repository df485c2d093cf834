// Lets a thread's caller end its waits for other ranks, as Python does for Ctrl-C.
#pragma once

#include <chrono>
#include <utility>

namespace mori {

// While an Interrupt exists, its thread's waits call Asked() at least every kInterval.
class Interrupt {
 public:
  static constexpr std::chrono::milliseconds kInterval{50};

  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  // Whether this thread has an Interrupt.
  static bool Possible() { return current_ != nullptr; }

  // Whether this thread is to give up its wait. Once true, the answer stays true. The caller must
  // hold no lock that failing a communicator takes.
  static bool Asked() {
    Interrupt* const self = std::exchange(current_, nullptr);  // Check() may wait too
    if (self == nullptr) return false;
    if (const auto now = std::chrono::steady_clock::now(); !self->asked_ && now >= self->next_) {
      self->next_ = now + kInterval / 2;
      self->asked_ = self->Check();
    }
    current_ = self;
    return self->asked_;
  }

  bool asked() const { return asked_; }

 protected:
  Interrupt() : outer_(std::exchange(current_, this)) {}
  ~Interrupt() { current_ = outer_; }

  // Asked() for the Interrupt that this thread had before this one. A Check() calls it to heed that
  // Interrupt too.
  bool OuterAsked() const {
    current_ = outer_;
    const bool asked = Asked();
    current_ = nullptr;
    return asked;
  }

 private:
  // Decides whether to interrupt. Kernels' waits end only when their communicator fails, so Check()
  // must fail the communicator before it returns true.
  virtual bool Check() = 0;

  static inline thread_local Interrupt* current_ = nullptr;
  Interrupt* outer_;
  std::chrono::steady_clock::time_point next_;
  bool asked_ = false;
};

}  // namespace mori
