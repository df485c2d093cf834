// The CUDA stand-in's devices and contexts. It reads CUDA_VISIBLE_DEVICES as a list of numbers.
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "tests/multi_gpu/standins/cuda_driver.h"

namespace mori::testing::cuda {
namespace {

thread_local std::vector<CUcontext> context_stack;

// By ordinal. Empty until cuInit().
std::vector<CUctx_st>& Contexts() {
  static auto* const kContexts = new std::vector<CUctx_st>;
  return *kContexts;
}

Link LinkBetween(CUdevice from, CUdevice to) {
  return from == to ? Link::kNone
                    : TheMachine().LinkBetween(ContextOf(from)->gpu, ContextOf(to)->gpu);
}

}  // namespace

CUcontext ContextOf(CUdevice ordinal) {
  return ordinal >= 0 && ordinal < std::ssize(Contexts()) ? &Contexts()[ordinal] : nullptr;
}

CUcontext Current() { return context_stack.empty() ? nullptr : context_stack.back(); }

#define MORI_CUDA_ON_DEVICE(ordinal) \
  MORI_CUDA_REQUIRE(ContextOf(ordinal) != nullptr, CUDA_ERROR_INVALID_DEVICE)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): those are NVIDIA's names.
extern "C" {

CUresult cuDriverGetVersion(int* version) { return Answer(version, TheMachine().cuda_version); }

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  return Answer(text, "an error of the CUDA stand-in");
}

CUresult cuInit(unsigned flags) {
  const auto lock = LockMachine();
  MORI_CUDA_REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  if (!Contexts().empty()) return CUDA_SUCCESS;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): tests set it before they start a thread.
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible == nullptr ? "0,1,2,3,4,5,6,7" : visible);
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore())
    Contexts().push_back({gpu, static_cast<int>(Contexts().size())});
  // A process sees only one MIG instance.
  if (TheMachine().mig && Contexts().size() > 1) Contexts().resize(1);
  return Contexts().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  MORI_CUDA_REQUIRE(!Contexts().empty(), CUDA_ERROR_NOT_INITIALIZED);
  return Answer(count, static_cast<int>(Contexts().size()));
}

CUresult cuDeviceGetName(char* name, int room, CUdevice ordinal) {
  MORI_CUDA_ON_DEVICE(ordinal);
  std::snprintf(name, room, "NVIDIA stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* bus_id, int room, CUdevice ordinal) {
  MORI_CUDA_ON_DEVICE(ordinal);
  std::snprintf(bus_id, room, "%s", TheMachine().BusIdOf(ContextOf(ordinal)->gpu).c_str());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice ordinal) {
  MORI_CUDA_ON_DEVICE(ordinal);
  return Answer(uuid, {{'G', static_cast<char>(ContextOf(ordinal)->gpu)}});
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice ordinal) {
  MORI_CUDA_ON_DEVICE(ordinal);
  return Answer(bytes, size_t{80} << 30);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice ordinal) {
  MORI_CUDA_ON_DEVICE(ordinal);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return Answer(value, TheMachine().mig ? 16 : 132);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return Answer(value, 32);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return Answer(value, 9);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return Answer(value, 1);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return Answer(value, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
    default:
      NotStoodIn("answer to that question about a GPU");
  }
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice from, CUdevice to) {
  MORI_CUDA_ON_DEVICE(from);
  MORI_CUDA_ON_DEVICE(to);
  return Answer(can, LinkBetween(from, to) != Link::kNone);
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice from,
                                 CUdevice to) {
  MORI_CUDA_REQUIRE(ContextOf(from) && ContextOf(to) && from != to, CUDA_ERROR_INVALID_DEVICE);
  if (attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
    NotStoodIn("answer to that question about a link");
  return Answer(value, LinkBetween(from, to) == Link::kFabric);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  const auto lock = LockMachine();
  MORI_CUDA_ON_DEVICE(ordinal);
  ContextOf(ordinal)->retained = true;
  return Answer(context, ContextOf(ordinal));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return Answer(context, Current()); }

CUresult cuCtxGetDevice(CUdevice* ordinal) {
  return Current() == nullptr ? CUDA_ERROR_INVALID_CONTEXT : Answer(ordinal, Current()->ordinal);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  return context == nullptr ? CUDA_SUCCESS : cuCtxPushCurrent(context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const auto lock = LockMachine();
  MORI_CUDA_REQUIRE(context != nullptr && context->retained, CUDA_ERROR_INVALID_CONTEXT);
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  MORI_CUDA_IN_CONTEXT();
  *context = Current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

// It opens the peer's present and future allocations, but nothing of the virtual-memory calls.
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  MORI_CUDA_IN_CONTEXT();
  MORI_CUDA_REQUIRE(peer != nullptr && peer != Current() && flags == 0, CUDA_ERROR_INVALID_VALUE);
  if (LinkBetween(Current()->ordinal, peer->ordinal) == Link::kNone)
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if (peer->readers.test(Current()->gpu)) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  peer->readers.set(Current()->gpu);
  ForEachMapping([peer](Mapping& mapping) {
    if (mapping.kind == Mapping::Kind::kAllocation && mapping.block->traits().gpu == peer->gpu)
      mapping.access |= peer->readers;
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
}  // namespace mori::testing::cuda
