// Your own CUDA kernel on mori's symmetric memory: each rank puts a message into the next rank's,
// with a signal that it has come. It is built with nvcc alone, as docs/c.md shows.
// Usage: [mori run -n RANKS --] ring
#include <cuda_runtime.h>
#include <mori_device.h>

#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kWords = 256;

__global__ void Pass(mori::ShmemContext shmem, mori::SymmetricPtr<uint64_t> signal,
                     mori::SymmetricPtr<int32_t> inbox, int32_t* sum) {
  using Block = mori::BlockScope;
  __shared__ int32_t message[kWords];
  const int rank = mori::ShmemRank(shmem);
  const int ranks = mori::ShmemSize(shmem);
  message[threadIdx.x] = rank * kWords + threadIdx.x;
  mori::ShmemPutSignal<Block>(shmem, inbox, message, kWords, signal, 1, mori::SignalOp::kSet,
                              (rank + 1) % ranks);
  if (!mori::ShmemWaitUntil<Block>(shmem, signal, mori::Compare::kEq, 1,
                                   /*from=*/(rank + ranks - 1) % ranks)) {
    return;  // mori_comm_synchronize() says why
  }
  const int32_t total = mori::ScopeReduce<Block>(mori::ReduceOp::kSum, inbox.local()[threadIdx.x]);
  if (threadIdx.x == 0) *sum = total;
}

[[noreturn]] void Fail(const char* message) {
  std::fprintf(stderr, "ring: %s\n", message);
  std::exit(EXIT_FAILURE);
}

void Check(mori_status status) {
  if (status != MORI_OK) Fail(mori_error_message());
}

void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) Fail(cudaGetErrorString(error));
}

}  // namespace

int main() {
  mori_job_info job{.struct_size = sizeof(job)};
  int32_t gpus = 0;
  Check(mori_get_job_info(&job));
  Check(mori_device_count(MORI_DEVICE_CUDA, &gpus));
  CheckCuda(cudaSetDevice(job.local_rank % gpus));

  mori_comm_options options{.struct_size = sizeof(options)};
  mori_comm* comm = nullptr;
  mori_shmem* shmem = nullptr;
  mori_symmetric* memory = nullptr;
  Check(mori_device_open("cuda", &options.device));
  Check(mori_comm_from_env(&options, &comm));
  Check(mori_shmem_create(comm, &shmem));
  Check(mori_symmetric_allocate(comm, 16 + kWords * sizeof(int32_t), &memory));

  mori::ShmemContext context;
  mori::SymmetricPtr<uint64_t> signal;
  mori::SymmetricPtr<int32_t> inbox;
  Check(mori::GetContext(shmem, &context));
  Check(mori::GetPointer({memory, 0}, &signal));
  Check(mori::GetPointer({memory, 16}, &inbox));

  int32_t* on_gpu = nullptr;
  int32_t sum = 0;
  CheckCuda(cudaMalloc(&on_gpu, sizeof(sum)));
  Pass<<<1, kWords>>>(context, signal, inbox, on_gpu);
  CheckCuda(cudaGetLastError());
  Check(mori_comm_synchronize(comm, nullptr));
  CheckCuda(cudaMemcpy(&sum, on_gpu, sizeof(sum), cudaMemcpyDeviceToHost));
  const int sender = (job.rank + job.size - 1) % job.size;
  if (sum != sender * kWords * kWords + kWords * (kWords - 1) / 2) Fail("the message is wrong");

  Check(mori_symmetric_free(comm, memory));
  CheckCuda(cudaFree(on_gpu));
  Check(mori_shmem_destroy(shmem));
  Check(mori_comm_destroy(comm));
  if (job.rank == 0) std::printf("OK: %d ranks each got %d words\n", job.size, kWords);
}
