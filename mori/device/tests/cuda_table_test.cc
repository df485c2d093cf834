// Our declarations of the CUDA driver agree with NVIDIA's header.
#include <cuda.h>

#include <bit>
#include <cstring>

#include "gtest/gtest.h"
#include "mori/device/gpu_driver.h"
#include "mori/device/tests/abi.h"

namespace mori::testing {
namespace {

#define MORI_TEXT(symbol) #symbol
#define MORI_EXPANDED(symbol) MORI_TEXT(symbol)

TEST(CudaTableTest, Functions) {
  // The header renames a function that has a newer version, and we must ask for that one.
#define MORI_CHECK_ONE(member, symbol, parameters) \
  MORI_EXPECT_SAME_ABI(member, symbol, parameters) EXPECT_STREQ(#symbol, MORI_EXPANDED(symbol));
#define MORI_CHECK_BOTH(member, cuda, hip, parameters) \
  MORI_EXPECT_SAME_ABI(member, cuda, parameters) EXPECT_STREQ(#cuda, MORI_EXPANDED(cuda));
  MORI_GPU_FUNCTIONS(MORI_CHECK_BOTH)
  MORI_CUDA_FUNCTIONS(MORI_CHECK_ONE)
  EXPECT_FALSE(SameAbi(decltype(gpu::DriverApi::device_memory){}, decltype(&cuDeviceGet){}));
}

TEST(CudaTableTest, StructsAndConstants) {
  const CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, 3};
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, location};
  const CUmemAccessDesc access{location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const gpu::AllocationProperties our_properties{.location = {.ordinal = 3}};
  const gpu::Access our_access{.location = {.ordinal = 3}};
  EXPECT_EQ(std::memcmp(&properties, &our_properties, sizeof(properties)), 0);
  EXPECT_EQ(std::memcmp(&access, &our_access, sizeof(access)), 0);
  CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  std::memset(&early.value, 0, sizeof(early.value));
  early.value.programmaticStreamSerializationAllowed = 1;
  EXPECT_EQ(std::bit_cast<gpu::EarlyLaunch>(early).attribute, gpu::EarlyLaunch().attribute);
  EXPECT_EQ(std::bit_cast<gpu::EarlyLaunch>(early).allowed, gpu::EarlyLaunch().allowed);
  const auto config = std::bit_cast<gpu::LaunchConfig>(
      CUlaunchConfig{1, 2, 3, 4, 5, 6, 7, CU_STREAM_LEGACY, &early, 8});
  EXPECT_EQ(
      std::tuple(config.grid[0], config.block[0], config.scratch_bytes, config.attribute_count),
      std::tuple(1U, 4U, 7U, 8U));
  EXPECT_EQ(config.stream, CU_STREAM_LEGACY);
  EXPECT_EQ(static_cast<const void*>(config.attributes), &early);
  EXPECT_EQ(gpu::kCudaMajorVersion, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(gpu::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(gpu::kPeerAlreadyReached, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  EXPECT_EQ(gpu::kLazyPeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  EXPECT_EQ(gpu::kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
  EXPECT_EQ(gpu::kDeviceMemoryType, CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(gpu::kPointerDevice, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
  EXPECT_EQ(gpu::kCudaPeerAtomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
  EXPECT_EQ(gpu::kNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_EQ(gpu::kNonBlockingStream, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(gpu::kEventWithoutTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_EQ(gpu::kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(gpu::kPortableMappedHost, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  EXPECT_EQ(gpu::kPortableMappedHost, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  EXPECT_EQ(gpu::kIoMemory, CU_MEMHOSTREGISTER_IOMEMORY);
  EXPECT_EQ(gpu::kCudaMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(gpu::kCudaDmaBuf, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
  EXPECT_EQ(gpu::kCudaRdmaToSegments, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  EXPECT_EQ(gpu::kCudaRdmaWritesOrdering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
  EXPECT_EQ(gpu::kCudaOrderedForAllDevices, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES);
  CUmemAllocationProp for_nics{};
  for_nics.allocFlags.gpuDirectRDMACapable = 1;
  EXPECT_EQ(std::bit_cast<gpu::AllocationProperties>(for_nics).flags, gpu::kCudaRdmaCapable);
  EXPECT_EQ(gpu::kCudaWarpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
}

}  // namespace
}  // namespace mori::testing
