#include "mori/device/gpu_driver.h"

#include <dlfcn.h>

#include <span>

#include "mori/base/status.h"

namespace mori::gpu {
namespace {

constexpr const char* kCudaLibraries[] = {"libcuda.so.1"};
constexpr const char* kHipLibraries[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                         "/opt/rocm/lib/libamdhip64.so"};

absl::StatusOr<void*> OpenLibrary(std::span<const char* const> names, absl::string_view fix) {
  // A copy that the application has loaded comes first: two runtimes cannot share streams.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_NOW | flags)) return library;
    }
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  return absl::FailedPreconditionError(absl::StrCat(dlerror(), "; ", fix));
}

absl::StatusOr<DriverApi> Start(DeviceKind kind) {
  DriverApi driver{.kind = kind};
  const bool cuda = driver.is_cuda();
  MORI_ASSIGN_OR_RETURN(void* library,
                        cuda ? OpenLibrary(kCudaLibraries, "install the NVIDIA driver")
                             : OpenLibrary(kHipLibraries, "install ROCm 6.3 or later"));
  const char* missing = nullptr;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
#define MORI_FIND_ONE(member, symbol, parameters) find(driver.member, #symbol);
#define MORI_FIND_BOTH(member, for_cuda, for_hip, parameters) \
  find(driver.member, cuda ? #for_cuda : #for_hip);
  MORI_GPU_FUNCTIONS(MORI_FIND_BOTH)
  if (cuda) {
    MORI_CUDA_FUNCTIONS(MORI_FIND_ONE)
  } else {
    MORI_HIP_FUNCTIONS(MORI_FIND_ONE)
  }
  if (missing != nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("the driver is too old to have ", missing));
  }
  MORI_HSA_FUNCTIONS(MORI_FIND_ONE)
  MORI_RETURN_IF_ERROR(driver.Check(driver.init(0), "starting the driver"));
  if (int version = 0; !cuda && driver.hip_version(&version) == 0 && version < 60'300'000) {
    return absl::FailedPreconditionError("sharing memory needs ROCm 6.3 or later");
  }
  return driver;
}

template <DeviceKind kKind>
absl::StatusOr<const DriverApi*> StartOnce() {
  static const auto* const kDriver = new absl::StatusOr<DriverApi>(Start(kKind));
  if (kDriver->ok()) return &**kDriver;
  return absl::FailedPreconditionError(
      absl::StrCat(DeviceKindName(kKind), " is unavailable: ", kDriver->status().message()));
}

}  // namespace

absl::StatusOr<const DriverApi*> DriverApi::Get(DeviceKind kind) {
  return kind == DeviceKind::kCuda ? StartOnce<DeviceKind::kCuda>() : StartOnce<DeviceKind::kHip>();
}

absl::Status DriverApi::Failure(int result, absl::string_view doing) const {
  // HIP would show the error again to the application, at its next check.
  if (!is_cuda()) hip_clear_error();
  const char* text = nullptr;
  error_string(result, &text);
  return {
      result == kOutOfMemory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
      absl::StrCat(doing, ": ", text == nullptr ? "unknown error" : text, " (",
                   DeviceKindName(kind), " error ", result, ")")};
}

// A failure here shows in the next call of the driver.
Current::Current(const Context& context, bool always_switch) : driver_(context.driver) {
  if (driver_->is_cuda()) {
    Handle current = nullptr;
    driver_->cuda_current_context(&current);
    switched_ = always_switch || current != context.cuda_context;
    if (switched_) driver_->cuda_push_context(context.cuda_context);
  } else {
    driver_->current_device(&previous_ordinal_);
    switched_ = always_switch || previous_ordinal_ != context.ordinal;
    if (switched_) driver_->hip_set_device(context.ordinal);
  }
}

Current::~Current() {
  if (!switched_) return;
  if (driver_->is_cuda()) {
    Handle popped = nullptr;
    driver_->cuda_pop_context(&popped);
  } else {
    driver_->hip_set_device(previous_ordinal_);
  }
}

Scope::Scope(const Context& context) : Current(context, true) {
  (*this)->swap_capture_mode(&capture_mode_);
}

Scope::~Scope() { (*this)->swap_capture_mode(&capture_mode_); }

}  // namespace mori::gpu
