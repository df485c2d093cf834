// What a user's own CUDA or HIP file offers to the rest of a program.
#pragma once

#include "absl/status/status.h"
#include "mori/shmem/shmem.h"

namespace mori::testing {

inline constexpr int kUserBlocks = 3;
inline constexpr int kUserThreads = 200;

// Each thread of each block sends the next rank one word, through shared memory, and reads one from
// the rank before. `memory` has a signal, a total, and then the words, all of 64 bits. Every word
// is 1 + its sender + its index, and each rank's total gets the sum of the words that it has read.
absl::Status RunUserKernel(Shmem& shmem, const SymmetricMemory& memory, StreamHandle stream);

// Loads the kernel. Call it before any rank's kernel waits, since the runtime loads a kernel when
// it is first needed.
absl::Status LoadUserKernel(int device);

}  // namespace mori::testing
