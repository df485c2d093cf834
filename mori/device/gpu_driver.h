// The CUDA driver and the HIP runtime behind one table of functions, found at run time. Tests check
// every signature, struct and constant here against the vendors' headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "mori/device/device.h"

namespace mori::gpu {

// Every handle and device address is as wide as a pointer, and every enum is an int.
using Handle = void*;

struct Location {
  int type = 1;  // a device
  int ordinal = 0;
};

struct AllocationProperties {
  int type = 1;         // pinned
  int handle_type = 1;  // a file descriptor
  Location location;
  void* windows_only = nullptr;
  uint64_t flags = 0;
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

// A launch attribute that lets a kernel be set up while the one before it ends. The kernel must
// then wait for the earlier one itself.
struct EarlyLaunch {
  int64_t attribute = 6;
  int allowed = 1;
  int unused[15] = {};
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned scratch_bytes;
  Handle stream;
  const EarlyLaunch* attributes;
  unsigned attribute_count;
};

struct IpcHandle {
  char bytes[64];
};

struct Uuid {
  char bytes[16];
};

inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;
inline constexpr int kPeerAlreadyReached = 704;
inline constexpr int kLazyPeerAccess = 1;
inline constexpr int kPointerDevice = 9;
inline constexpr int kPointerMemoryType = 2;
inline constexpr int kDeviceMemoryType = 2;
inline constexpr int kCudaPeerAtomics = 3;
inline constexpr int kHipPeerAtomics = 2;
inline constexpr int kNonBlockingStream = 1;
inline constexpr int kEventWithoutTiming = 2;
inline constexpr int kRelaxedCapture = 2;
inline constexpr int kPortableMappedHost = 3;
inline constexpr int kIoMemory = 4;
inline constexpr int kCudaMultiprocessors = 16;
inline constexpr int kCudaRdmaToSegments = 110;
inline constexpr uint64_t kCudaRdmaCapable = 1 << 8;  // a bit of AllocationProperties::flags
inline constexpr int kCudaRdmaWritesOrdering = 118;
inline constexpr int kCudaOrderedForAllDevices = 200;  // a value of kCudaRdmaWritesOrdering
inline constexpr int kCudaDmaBuf = 1;
inline constexpr int kCudaWarpSize = 10;
inline constexpr int kCudaMajorVersion = 75;
inline constexpr int kHipMultiprocessors = 63;
inline constexpr int kHipWarpSize = 87;
inline constexpr int kHipWallClockKilohertz = 10017;
inline constexpr int kHipCopyAnyDirection = 4;
inline constexpr int kHipCoherentHost = 0x40000000;
inline constexpr int kHipUncached = 3;
inline constexpr int kHipEventWithoutSystemFence = 0x20000000;
inline constexpr int kNvmlAtomics = 3;
inline constexpr int kNvmlLinkOk = 0;

// X(member, CUDA's symbol, HIP's symbol, parameters)
#define MORI_GPU_FUNCTIONS(X)                                                                      \
  X(version, cuDriverGetVersion, hipRuntimeGetVersion, (int*))                                     \
  X(init, cuInit, hipInit, (unsigned))                                                             \
  X(error_string, cuGetErrorString, hipDrvGetErrorString, (int, const char**))                     \
  X(device_count, cuDeviceGetCount, hipGetDeviceCount, (int*))                                     \
  X(device_name, cuDeviceGetName, hipDeviceGetName, (char*, int, int))                             \
  X(device_bus_id, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, (char*, int, int))                   \
  X(device_uuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, (Uuid*, int))                               \
  X(device_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, (size_t*, int))                         \
  X(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, (int*, int, int))               \
  X(current_device, cuCtxGetDevice, hipGetDevice, (int*))                                          \
  X(allocate, cuMemAlloc_v2, hipMalloc, (void**, size_t))                                          \
  X(free, cuMemFree_v2, hipFree, (void*))                                                          \
  X(allocate_host, cuMemHostAlloc, hipHostMalloc, (void**, size_t, unsigned))                      \
  X(register_host, cuMemHostRegister_v2, hipHostRegister, (void*, size_t, unsigned))               \
  X(unregister_host, cuMemHostUnregister, hipHostUnregister, (void*))                              \
  X(host_address, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer,                           \
    (void**, void*, unsigned))                                                                     \
  X(fill, cuMemsetD8Async, hipMemsetD8Async, (void*, unsigned char, size_t, Handle))               \
  X(address_range, cuMemGetAddressRange_v2, hipMemGetAddressRange, (void**, size_t*, void*))       \
  X(pointer_attribute, cuPointerGetAttribute, hipPointerGetAttribute, (void*, int, void*))         \
  X(can_reach_peer, cuDeviceCanAccessPeer, hipDeviceCanAccessPeer, (int*, int, int))               \
  X(link_attribute, cuDeviceGetP2PAttribute, hipDeviceGetP2PAttribute, (int*, int, int, int))      \
  X(export_ipc, cuIpcGetMemHandle, hipIpcGetMemHandle, (IpcHandle*, void*))                        \
  X(open_ipc, cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, (void**, IpcHandle, unsigned))           \
  X(close_ipc, cuIpcCloseMemHandle, hipIpcCloseMemHandle, (void*))                                 \
  X(create_stream, cuStreamCreate, hipStreamCreateWithFlags, (Handle*, unsigned))                  \
  X(destroy_stream, cuStreamDestroy_v2, hipStreamDestroy, (Handle))                                \
  X(synchronize, cuStreamSynchronize, hipStreamSynchronize, (Handle))                              \
  X(query_stream, cuStreamQuery, hipStreamQuery, (Handle))                                         \
  X(create_event, cuEventCreate, hipEventCreateWithFlags, (Handle*, unsigned))                     \
  X(destroy_event, cuEventDestroy_v2, hipEventDestroy, (Handle))                                   \
  X(record_event, cuEventRecord, hipEventRecord, (Handle, Handle))                                 \
  X(wait_event, cuStreamWaitEvent, hipStreamWaitEvent, (Handle, Handle, unsigned))                 \
  X(query_event, cuEventQuery, hipEventQuery, (Handle))                                            \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode,      \
    (int*))                                                                                        \
  X(begin_capture, cuStreamBeginCapture_v2, hipStreamBeginCapture, (Handle, int))                  \
  X(end_capture, cuStreamEndCapture, hipStreamEndCapture, (Handle, Handle*))                       \
  X(is_capturing, cuStreamIsCapturing, hipStreamIsCapturing, (Handle, int*))                       \
  X(instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags,                        \
    (Handle*, Handle, uint64_t))                                                                   \
  X(launch_graph, cuGraphLaunch, hipGraphLaunch, (Handle, Handle))                                 \
  X(destroy_graph, cuGraphDestroy, hipGraphDestroy, (Handle))                                      \
  X(destroy_executable, cuGraphExecDestroy, hipGraphExecDestroy, (Handle))                         \
  X(load_module, cuModuleLoadData, hipModuleLoadData, (Handle*, const void*))                      \
  X(find_function, cuModuleGetFunction, hipModuleGetFunction, (Handle*, Handle, const char*))      \
  X(launch, cuLaunchKernel, hipModuleLaunchKernel,                                                 \
    (Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, \
     void**))

// X(member, symbol, parameters)
#define MORI_CUDA_FUNCTIONS(X)                                                                    \
  X(cuda_retain_context, cuDevicePrimaryCtxRetain, (Handle*, int))                                \
  X(cuda_current_context, cuCtxGetCurrent, (Handle*))                                             \
  X(cuda_set_context, cuCtxSetCurrent, (Handle))                                                  \
  X(cuda_push_context, cuCtxPushCurrent_v2, (Handle))                                             \
  X(cuda_pop_context, cuCtxPopCurrent_v2, (Handle*))                                              \
  X(cuda_launch, cuLaunchKernelEx, (const LaunchConfig*, Handle, void**, void**))                 \
  X(cuda_reach_peer, cuCtxEnablePeerAccess, (Handle, unsigned))                                   \
  X(cuda_upload_graph, cuGraphUpload, (Handle, Handle))                                           \
  X(cuda_granularity, cuMemGetAllocationGranularity, (size_t*, const AllocationProperties*, int)) \
  X(cuda_create, cuMemCreate, (Handle*, size_t, const AllocationProperties*, uint64_t))           \
  X(cuda_retain, cuMemRetainAllocationHandle, (Handle*, void*))                                   \
  X(cuda_release, cuMemRelease, (Handle))                                                         \
  X(cuda_export_fd, cuMemExportToShareableHandle, (void*, Handle, int, uint64_t))                 \
  X(cuda_import_fd, cuMemImportFromShareableHandle, (Handle*, void*, int))                        \
  X(cuda_reserve, cuMemAddressReserve, (void**, size_t, size_t, void*, uint64_t))                 \
  X(cuda_unreserve, cuMemAddressFree, (void*, size_t))                                            \
  X(cuda_map, cuMemMap, (void*, size_t, size_t, Handle, uint64_t))                                \
  X(cuda_unmap, cuMemUnmap, (void*, size_t))                                                      \
  X(cuda_set_access, cuMemSetAccess, (void*, size_t, const Access*, size_t))                      \
  X(cuda_export_range, cuMemGetHandleForAddressRange, (void*, void*, size_t, int, uint64_t))      \
  X(cuda_copy, cuMemcpyAsync, (void*, const void*, size_t, Handle))

#define MORI_HIP_FUNCTIONS(X)                                                   \
  X(hip_set_device, hipSetDevice, (int))                                        \
  X(hip_reach_peer, hipDeviceEnablePeerAccess, (int, unsigned))                 \
  X(hip_synchronize, hipDeviceSynchronize, ())                                  \
  X(hip_clear_error, hipGetLastError, ())                                       \
  X(hip_context_state, hipDevicePrimaryCtxGetState, (int, unsigned*, int*))     \
  X(hip_allocate_with_flags, hipExtMallocWithFlags, (void**, size_t, unsigned)) \
  X(hip_copy, hipMemcpyAsync, (void*, const void*, size_t, int, Handle))

// Functions of HSA, the library under the HIP runtime. They are null where it lacks them.
#define MORI_HSA_FUNCTIONS(X) \
  X(hsa_export_dmabuf, hsa_amd_portable_export_dmabuf, (const void*, size_t, int*, uint64_t*))

// Functions of NVML, NVIDIA's management library.
#define MORI_NVML_FUNCTIONS(X)                                          \
  X(init, nvmlInit_v2, ())                                              \
  X(find_gpu, nvmlDeviceGetHandleByPciBusId_v2, (const char*, Handle*)) \
  X(link_status, nvmlDeviceGetP2PStatus, (Handle, Handle, int, int*))

struct DriverApi {
  // Opens and starts the vendor's library once, or says why it cannot.
  static absl::StatusOr<const DriverApi*> Get(DeviceKind kind);

  absl::Status Check(int result, absl::string_view doing) const {
    return result == 0 ? absl::OkStatus() : Failure(result, doing);
  }
  [[gnu::cold]] absl::Status Failure(int result, absl::string_view doing) const;
  bool is_cuda() const { return kind == DeviceKind::kCuda; }

  DeviceKind kind = DeviceKind::kCuda;
  // NOLINTBEGIN(bugprone-macro-parentheses): these are declarations.
#define MORI_DECLARE_ONE(member, symbol, parameters) int(*member) parameters = nullptr;
#define MORI_DECLARE_BOTH(member, cuda, hip, parameters) MORI_DECLARE_ONE(member, cuda, parameters)
  // NOLINTEND(bugprone-macro-parentheses)
  MORI_GPU_FUNCTIONS(MORI_DECLARE_BOTH)
  MORI_CUDA_FUNCTIONS(MORI_DECLARE_ONE)
  MORI_HIP_FUNCTIONS(MORI_DECLARE_ONE)
  MORI_HSA_FUNCTIONS(MORI_DECLARE_ONE)
};

struct NvmlApi {
  MORI_NVML_FUNCTIONS(MORI_DECLARE_ONE)
};
#undef MORI_DECLARE_BOTH
#undef MORI_DECLARE_ONE

// One GPU of a driver.
struct Context {
  const DriverApi* driver = nullptr;
  int ordinal = 0;
  Handle cuda_context = nullptr;
  bool launches_early = false;
};

// Makes a GPU current on this thread while it lives. That is enough for what any thread may do
// during a graph capture: to launch, to record or wait for an event, and to ask whether a stream is
// captured.
class Current {
 public:
  explicit Current(const Context& context) : Current(context, false) {}
  ~Current();
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

  const DriverApi* operator->() const { return driver_; }

 protected:
  Current(const Context& context, bool always_switch);

 private:
  const DriverApi* driver_;
  int previous_ordinal_ = 0;
  bool switched_ = false;
};

// Like Current, but enough for any call of the driver. It keeps the calls from breaking a graph
// capture that is going on elsewhere, and restores the GPU that was current even if a callback has
// chosen another.
class Scope : public Current {
 public:
  explicit Scope(const Context& context);
  ~Scope();

 private:
  int capture_mode_ = kRelaxedCapture;
};

}  // namespace mori::gpu
