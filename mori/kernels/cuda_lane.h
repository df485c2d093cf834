// One lane of an NVIDIA warp, for SimtWorker. It is PTX, so it needs none of CUDA's headers.
#pragma once

#include <cstdint>

#include "mori/kernels/atomic_op.h"
#include "mori/kernels/simt_rows.h"
#include "mori/kernels/worker.h"

namespace mori {

template <DType kType>
struct CudaWord : WordFormat<kType> {};

#if __CUDA_ARCH__ >= 800
template <>
struct CudaWord<DType::kBFloat16> : WordFormat<DType::kBFloat16> {
  static MORI_DEVICE void Unpack(uint32_t word, float* values) {
    values[0] = BitCast<float>(word << 16);
    values[1] = BitCast<float>(word & 0xffff0000);
  }
  static MORI_DEVICE uint32_t Pack(const float* values) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
  }
};

template <>
struct CudaWord<DType::kFloat16> : WordFormat<DType::kFloat16> {
  static MORI_DEVICE void Unpack(uint32_t word, float* values) {
    float low;
    float high;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high)
        : "r"(word));
    values[0] = low;
    values[1] = high;
  }
  static MORI_DEVICE uint32_t Pack(const float* values) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
  }
};
#endif

#if __CUDA_ARCH__ >= 890
template <>
struct CudaWord<DType::kFloat8E4M3> : WordFormat<DType::kFloat8E4M3> {
  static MORI_DEVICE uint32_t Pack(const float* values) {
    uint32_t word;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return word;
  }
};
#endif

struct CudaLane {
  static constexpr int kWidth = 32;
  static constexpr bool kSleeps = false;
  template <DType kType>
  using Word = CudaWord<kType>;

  // Waits until the earlier kernel's writes are visible. From sm_90 on, the host lets a kernel
  // start before they are: once the earlier kernel has ended, or has called LetLaterKernelStart()
  // in all of its blocks.
  static MORI_DEVICE void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // A kernel's arguments begin outside the cache, and code that reads them as it needs them waits
  // for one line after another. Here each worker fetches one line.
  template <class Args>
  static MORI_DEVICE void FetchArgs(const Args& args) {
    constexpr unsigned kLineWords = 16;
    const unsigned word = threadIdx.x / kWidth * kLineWords;
    if (word >= sizeof(Args) / 4) return;
    // The assembler drops a load that nothing depends on, and a prefetch has no effect here.
    if (reinterpret_cast<const uint32_t*>(&args)[word] == 0x7fc01234)
      asm volatile("nanosleep.u32 0;");
  }

  static MORI_DEVICE void LetLaterKernelStart() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  static MORI_DEVICE int Id() { return static_cast<int>(threadIdx.x % kWidth); }
  static MORI_DEVICE int IdInBlock() { return static_cast<int>(threadIdx.x); }
  static MORI_DEVICE int BlockLanes() { return static_cast<int>(blockDim.x); }
  static MORI_DEVICE int Block() { return static_cast<int>(blockIdx.x); }
  static MORI_DEVICE int Blocks() { return static_cast<int>(gridDim.x); }
  static MORI_DEVICE char* Scratch() {
    extern __attribute__((shared)) Vector scratch[];
    return reinterpret_cast<char*>(scratch);
  }
  static MORI_DEVICE int FlatId() {
    return static_cast<int>((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
  }
  static MORI_DEVICE int FlatLanes() {
    return static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
  }
  static MORI_DEVICE uint64_t* BlockWords() {
    static __attribute__((shared)) uint64_t words[32];
    return words;
  }

  static MORI_DEVICE uint64_t Ballot(bool vote) {
    uint32_t votes;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }"
                 : "=r"(votes)
                 : "r"(static_cast<uint32_t>(vote)));
    return votes;
  }
  static MORI_DEVICE uint32_t Swap(uint32_t value, int apart) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(apart));
    return value;
  }
  static MORI_DEVICE uint32_t Shuffle(uint32_t value, int id) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(id));
    return value;
  }
  static MORI_DEVICE void Sync() { asm volatile("bar.warp.sync -1;" ::: "memory"); }
  static MORI_DEVICE void BlockSync() { __syncthreads(); }
  static MORI_DEVICE bool BlockAnd(bool vote) {
    return __syncthreads_and(static_cast<int>(vote)) != 0;
  }

  // What this load caches is evicted first, so that rows that pass through do not displace data
  // that is used again.
  static MORI_DEVICE Vector ReadOnce(const Vector* from) {
    Vector v;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
                 : "l"(from));
    return v;
  }
  static MORI_DEVICE void Write(Vector* to, const Vector& v) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(v.words[0]), "r"(v.words[1]),
                 "r"(v.words[2]), "r"(v.words[3]), "l"(to));
  }
  template <class T>
  static MORI_DEVICE T ReadOnce(const T* from) {
    return *from;
  }
  template <class T>
  static MORI_DEVICE void Write(T* to, T value) {
    *to = value;
  }

  // MORI_CUDA_WORD defines the loads, stores and atomics for words of one size, 32 or 64 bits.
  // NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and strings.
#define MORI_CUDA_ATOM(instruction, reg)                               \
  asm volatile("atom.relaxed.sys.global." instruction " %0, [%1], %2;" \
               : "=" reg(before)                                       \
               : "l"(word), reg(value)                                 \
               : "memory")
#define MORI_CUDA_WORD(T, bits, reg)                                                            \
  static MORI_DEVICE T Load(const T* from) {                                                    \
    T value;                                                                                    \
    asm volatile("ld.relaxed.sys.global.u" bits " %0, [%1];"                                    \
                 : "=" reg(value)                                                               \
                 : "l"(from)                                                                    \
                 : "memory");                                                                   \
    return value;                                                                               \
  }                                                                                             \
  static MORI_DEVICE T LoadAcquire(const T* from) {                                             \
    T value;                                                                                    \
    asm volatile("ld.acquire.sys.global.u" bits " %0, [%1];"                                    \
                 : "=" reg(value)                                                               \
                 : "l"(from)                                                                    \
                 : "memory");                                                                   \
    return value;                                                                               \
  }                                                                                             \
  static MORI_DEVICE void Store(T* to, T value) {                                               \
    asm volatile("st.relaxed.sys.global.u" bits " [%0], %1;" ::"l"(to), reg(value) : "memory"); \
  }                                                                                             \
  static MORI_DEVICE void StoreRelease(T* to, T value) {                                        \
    asm volatile("st.release.sys.global.u" bits " [%0], %1;" ::"l"(to), reg(value) : "memory"); \
  }                                                                                             \
  static MORI_DEVICE T Atomic(AtomicOp op, T* word, T value, T expected) {                      \
    T before = 0;                                                                               \
    if (op == AtomicOp::kAdd) MORI_CUDA_ATOM("add.u" bits, reg);                                \
    if (op == AtomicOp::kAnd) MORI_CUDA_ATOM("and.b" bits, reg);                                \
    if (op == AtomicOp::kOr) MORI_CUDA_ATOM("or.b" bits, reg);                                  \
    if (op == AtomicOp::kXor) MORI_CUDA_ATOM("xor.b" bits, reg);                                \
    if (op == AtomicOp::kSwap) MORI_CUDA_ATOM("exch.b" bits, reg);                              \
    if (op == AtomicOp::kCompareSwap) {                                                         \
      asm volatile("atom.relaxed.sys.global.cas.b" bits " %0, [%1], %2, %3;"                    \
                   : "=" reg(before)                                                            \
                   : "l"(word), reg(expected), reg(value)                                       \
                   : "memory");                                                                 \
    }                                                                                           \
    return before;                                                                              \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  MORI_CUDA_WORD(uint32_t, "32", "r")
  MORI_CUDA_WORD(uint64_t, "64", "l")
#undef MORI_CUDA_WORD
#undef MORI_CUDA_ATOM

  static MORI_DEVICE uint64_t LoadCached(const uint64_t* from) {
    uint64_t value;
    asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
  }
  static MORI_DEVICE WordPair LoadPair(const uint64_t* from) {
    WordPair pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.words[0]), "=l"(pair.words[1])
                 : "l"(from)
                 : "memory");
    return pair;
  }
  static MORI_DEVICE void StorePair(uint64_t* to, WordPair pair) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(pair.words[0]),
                 "l"(pair.words[1])
                 : "memory");
  }
  static MORI_DEVICE void Fence() { asm volatile("fence.sc.sys;" ::: "memory"); }
  // No fence: the end of a kernel has put its writes in the L2 cache through which peers read this
  // GPU's memory, and a load whose value was used is complete.
  static MORI_DEVICE void StoreAfterReads(uint64_t* to, uint64_t value) { Store(to, value); }
  // No flush is needed: a release covers the writes of all threads that reached a barrier before
  // it.
  static MORI_DEVICE void FlushWrites() {}

  template <class T, class Ready>
  static MORI_DEVICE bool Poll(const T* word, Ready ready, int tries) {
    MORI_NO_UNROLL
    for (; tries > 0; --tries) {
      if (ready(LoadAcquire(word))) return true;
    }
    return false;
  }
  template <class T, class Ready>
  static MORI_DEVICE bool SpinUntil(const T* word, Ready ready, Waker* /*waker*/) {
    return Poll(word, ready, 2048);
  }
  static MORI_DEVICE void Wake(Waker* /*waker*/) {}
  static MORI_DEVICE void Rejoin() {}  // threads are scheduled one by one

  static MORI_DEVICE uint64_t FetchAdd(uint64_t* to, uint64_t value) {
    uint64_t before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(to), "l"(value)
                 : "memory");
    return before;
  }
  static MORI_DEVICE void Add(uint64_t* counter, uint64_t value) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(value) : "memory");
  }
  static MORI_DEVICE void ScratchOr(uint32_t* to, uint32_t bits) { atomicOr(to, bits); }
  static MORI_DEVICE void ScratchAdd(int32_t* to, int32_t value) { atomicAdd(to, value); }

  static MORI_DEVICE bool IsGlobal(const void* pointer) {
    uint32_t global;
    asm("{ .reg .pred p; isspacep.global p, %1; selp.u32 %0, 1, 0, p; }"
        : "=r"(global)
        : "l"(pointer));
    return global != 0;
  }

  static MORI_DEVICE uint64_t Now() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }
};

}  // namespace mori
