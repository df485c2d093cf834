// Runs the GPUs' lane logic on the CPU, with a fiber for each lane.
//
// It is stricter than hardware. The lanes of a worker run one after another, in a changing order,
// so a missing barrier gives a wrong result. A lane that spins holds up the rest of its worker, as
// on AMD. Lanes that reach different barriers end the program with a message.
#pragma once

#include <cstdint>
#include <functional>

#include "mori/kernels/cpu_lane.h"
#include "mori/kernels/simt_worker.h"

namespace mori::testing {

struct SimulatedGrid {
  int width = 32;
  int blocks = 1;
  int workers_per_block = 1;
  int64_t scratch_bytes = 0;
};

// Runs `body` in every lane, on this thread.
void SimulateLanes(const SimulatedGrid& grid, const std::function<void()>& body);

// The part of a simulated lane that does not depend on the width. Valid only inside
// SimulateLanes().
struct SimulatedLaneBase : CpuLane {
  static int Id();
  static int IdInBlock();
  static int BlockLanes();
  static int Block();
  static int Blocks();
  static char* Scratch();
  static int FlatId() { return IdInBlock(); }
  static int FlatLanes() { return BlockLanes(); }
  static uint64_t* BlockWords();

  static uint64_t Ballot(bool vote);
  static uint32_t Shuffle(uint32_t value, int id);
  static uint32_t Swap(uint32_t value, int apart) { return Shuffle(value, Id() ^ apart); }
  static void Sync();
  static bool BlockAnd(bool vote);
  static void BlockSync() { BlockAnd(true); }

  template <class T>
  static T ReadOnce(const T* from) {
    CheckAligned(from, sizeof(T));
    return BitCast<T>(*reinterpret_cast<const Bytes<sizeof(T)>*>(from));
  }
  template <class T>
  static void Write(T* to, T value) {
    CheckAligned(to, sizeof(T));
    __builtin_memcpy(to, &value, sizeof(T));
  }

  // An address close to this call's stack frame counts as the lane's own memory.
  static bool IsGlobal(const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) -
               reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) + 4096 >
           8192;
  }

  template <class T, class Ready>
  static bool SpinUntil(const T* word, Ready ready, Waker* /*waker*/) {
    if (ready(LoadAcquire(word))) return true;
    LetOtherWorkersRun();
    return ready(LoadAcquire(word));
  }

 private:
  template <int kSize>
  struct Bytes {
    unsigned char bytes[kSize];
  };

  static void CheckAligned(const void* pointer, uintptr_t alignment);
  static void LetOtherWorkersRun();
};

template <int kLanes>
struct SimulatedLane : SimulatedLaneBase {
  static constexpr int kWidth = kLanes;
};

template <int kLanes>
using SimulatedWorker = SimtWorker<SimulatedLane<kLanes>>;

}  // namespace mori::testing
