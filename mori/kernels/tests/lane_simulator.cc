#include "mori/kernels/tests/lane_simulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <span>
#include <thread>
#include <vector>

namespace mori::testing {
namespace {

constexpr size_t kStackBytes = 64 << 10;

enum class Stop : uint8_t { kRunning, kSpinning, kBallot, kShuffle, kSync, kBlockSync, kDone };

// Saves this stack's place in `from`, and goes on at `to`. swapcontext() would also swap the signal
// mask, by a system call that takes longer than most of a lane's steps.
__attribute__((noinline)) void Switch(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  int block = 0;
  int id_in_block = 0;
  Stop stop = Stop::kRunning;
  uint64_t value = 0;  // what it brings when it stops, and the result when it goes on
};

void Require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "lane simulator: %s\n", complaint);
  std::abort();
}

class Simulator {
 public:
  void Run(const SimulatedGrid& grid, const std::function<void()>& body);
  uint64_t StopAt(Stop stop, uint64_t value) {
    Fiber& fiber = *current_;
    fiber.stop = stop;
    fiber.value = value;
    Switch(fiber.context, scheduler_);
    return fiber.value;
  }

  const SimulatedGrid& grid() const { return grid_; }
  const Fiber& current() const { return *current_; }
  int block_lanes() const { return grid_.width * grid_.workers_per_block; }
  char* scratch() { return reinterpret_cast<char*>(scratch_[current_->block].data()); }
  uint64_t* block_words() { return block_words_[current_->block].data(); }

 private:
  // Makes a fiber that runs the body of each later Run().
  void AddFiber();
  static void Enter();
  // Runs the lanes of `worker` to their next stop. Returns whether anything but spinning happened.
  bool RunWorker(int worker);
  // Lets the lanes of `block` go on if all are at its barrier, and returns whether they were.
  bool ReleaseBlock(int block);

  SimulatedGrid grid_;
  const std::function<void()>* body_ = nullptr;
  std::vector<std::unique_ptr<Fiber>> fibers_;  // kept between runs, with their stacks
  std::vector<std::vector<Vector>> scratch_;
  std::vector<std::array<uint64_t, 32>> block_words_;
  std::minstd_rand random_{1};
  jmp_buf scheduler_;
  Fiber* current_ = nullptr;
  int finished_blocks_ = 0;
};

thread_local Simulator simulator;

void Simulator::Enter() {
  for (;;) {
    simulator.StopAt(Stop::kDone, true);
    (*simulator.body_)();
  }
}

void Simulator::AddFiber() {
  current_ = fibers_.emplace_back(std::make_unique<Fiber>()).get();
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = current_->stack.get(), .ss_size = kStackBytes};
  makecontext(&start, Enter, 0);
  if (_setjmp(scheduler_) == 0) setcontext(&start);
}

bool Simulator::RunWorker(int worker) {
  const std::span lanes(&fibers_[static_cast<size_t>(worker) * grid_.width], grid_.width);
  const auto resume = [this](Fiber& fiber) {
    current_ = &fiber;
    Switch(scheduler_, fiber.context);
    return fiber.stop != Stop::kSpinning;
  };
  bool progress = false;
  const uint32_t order = random_() % grid_.width;
  for (const Stop runnable : {Stop::kSpinning, Stop::kRunning}) {
    for (size_t i = 0; i < lanes.size(); ++i) {
      if (lanes[i ^ order]->stop != runnable) continue;
      if (!resume(*lanes[i ^ order])) return progress;
      progress = true;
    }
  }
  const Stop stop = lanes[0]->stop;
  uint64_t votes = 0;
  for (size_t i = 0; i < lanes.size(); ++i) {
    Require(lanes[i]->stop == stop, "the lanes of a worker reached different barriers");
    votes |= lanes[i]->value << i;
  }
  if (stop != Stop::kBallot && stop != Stop::kShuffle && stop != Stop::kSync) return progress;
  std::array<uint32_t, 64> values{};
  for (size_t i = 0; i < lanes.size(); ++i) values[i] = lanes[i]->value;
  for (const std::unique_ptr<Fiber>& lane : lanes) {
    lane->stop = Stop::kRunning;
    lane->value = stop == Stop::kShuffle ? values[lane->value >> 32] : votes;
  }
  return true;
}

bool Simulator::ReleaseBlock(int block) {
  const std::span lanes(&fibers_[static_cast<size_t>(block) * block_lanes()], block_lanes());
  const auto count = [&](Stop stop) {
    return std::ranges::count_if(lanes, [stop](const auto& lane) { return lane->stop == stop; });
  };
  const int64_t waiting = count(Stop::kBlockSync);
  const int64_t done = count(Stop::kDone);
  Require(waiting == 0 || done == 0, "a worker ended while its block waits at a barrier");
  if (done == block_lanes()) ++finished_blocks_;
  if (waiting < block_lanes()) return false;
  const bool all = std::ranges::all_of(lanes, [](const auto& lane) { return lane->value != 0; });
  for (const auto& lane : lanes) lane->stop = Stop::kRunning, lane->value = all ? 1 : 0;
  return true;
}

void Simulator::Run(const SimulatedGrid& grid, const std::function<void()>& body) {
  grid_ = grid;
  body_ = &body;
  const Vector garbage{{0xdeadbeef, 0xdeadbeef, 0xdeadbeef, 0xdeadbeef}};
  scratch_.assign(grid.blocks, std::vector(DivideUp<int64_t>(grid.scratch_bytes, 16), garbage));
  block_words_.resize(grid.blocks);
  for (int i = 0; i < grid.blocks * block_lanes(); ++i) {
    if (i == std::ssize(fibers_)) AddFiber();
    Fiber& fiber = *fibers_[i];
    fiber.block = i / block_lanes();
    fiber.id_in_block = i % block_lanes();
    fiber.stop = Stop::kRunning;
  }
  const int workers = grid.blocks * grid.workers_per_block;
  constexpr std::chrono::microseconds kShortestNap(25);
  std::chrono::microseconds nap = kShortestNap;
  for (finished_blocks_ = 0; finished_blocks_ < grid.blocks;) {
    bool progress = false;
    const int first = static_cast<int>(random_() % workers);
    for (int i = 0; i < workers; ++i) {
      // A worker sometimes gets far ahead of the others.
      while (RunWorker((first + i) % workers)) {
        progress = true;
        if (random_() % 4 == 0) break;
      }
    }
    finished_blocks_ = 0;
    for (int block = 0; block < grid.blocks; ++block) progress |= ReleaseBlock(block);
    // The longer nothing happens, the more of the CPU goes to the ranks that are waited for.
    nap = progress ? kShortestNap : std::min(2 * nap, 100 * kShortestNap);
    if (!progress) std::this_thread::sleep_for(nap);
  }
}

}  // namespace

void SimulateLanes(const SimulatedGrid& grid, const std::function<void()>& body) {
  simulator.Run(grid, body);
}

int SimulatedLaneBase::Id() { return IdInBlock() % simulator.grid().width; }
int SimulatedLaneBase::IdInBlock() { return simulator.current().id_in_block; }
int SimulatedLaneBase::BlockLanes() { return simulator.block_lanes(); }
int SimulatedLaneBase::Block() { return simulator.current().block; }
int SimulatedLaneBase::Blocks() { return simulator.grid().blocks; }
char* SimulatedLaneBase::Scratch() { return simulator.scratch(); }
uint64_t* SimulatedLaneBase::BlockWords() { return simulator.block_words(); }

uint64_t SimulatedLaneBase::Ballot(bool vote) { return simulator.StopAt(Stop::kBallot, vote); }
uint32_t SimulatedLaneBase::Shuffle(uint32_t value, int id) {
  Require(id >= 0 && id < simulator.grid().width, "a shuffle from outside the worker");
  return simulator.StopAt(Stop::kShuffle, static_cast<uint64_t>(id) << 32 | value);
}
void SimulatedLaneBase::Sync() { simulator.StopAt(Stop::kSync, true); }
bool SimulatedLaneBase::BlockAnd(bool vote) {
  return simulator.StopAt(Stop::kBlockSync, vote) != 0;
}
void SimulatedLaneBase::LetOtherWorkersRun() { simulator.StopAt(Stop::kSpinning, false); }

void SimulatedLaneBase::CheckAligned(const void* pointer, uintptr_t alignment) {
  Require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, "a misaligned access");
}

}  // namespace mori::testing
