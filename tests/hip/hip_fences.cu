// One kernel for each ordering primitive, so that hip_fences_test.sh can read it alone.
#include "mori/kernels/gpu_kernel.h"

using Lane = mori::HipLane;

extern "C" MORI_GPU_ENTRY void store_release(uint64_t* word) { Lane::StoreRelease(word, 1); }
extern "C" MORI_GPU_ENTRY void store_after_reads(uint64_t* word) { Lane::StoreAfterReads(word, 1); }

extern "C" MORI_GPU_ENTRY void flush_writes(uint64_t* data) {
  Lane::Write(data, uint64_t{1});
  Lane::FlushWrites();
  Lane::TeamSync();
}

extern "C" MORI_GPU_ENTRY void spin_until(const uint64_t* word, uint32_t* data) {
  if (Lane::SpinUntil(word, [](uint64_t seen) { return seen != 0; }, nullptr)) ++data[Lane::Id()];
}
