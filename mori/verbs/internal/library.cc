#include "mori/verbs/internal/library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "mori/base/log.h"
#include "mori/base/mutex.h"

namespace mori::verbs {
namespace {

class Loader {
 public:
  Loader(const char* file, const char* packages)
      : packages_(packages), handle_(dlopen(file, RTLD_NOW)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    if (handle_ == nullptr) problem_ = dlerror();
  }

  template <class Function>
  void Find(Function*& function, const char* name, bool required = true) {
    if (!problem_.empty()) return;
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (function == nullptr && required) problem_ = absl::StrCat("rdma-core has no ", name);
  }

  template <class Table>
  absl::StatusOr<const Table*> Finish(const Table& table) const {
    if (problem_.empty()) return new Table(table);
    return absl::FailedPreconditionError(
        absl::StrCat("RDMA is unavailable: ", problem_,
                     "; install rdma-core 32 or later (on Debian, ", packages_, ")"));
  }

 private:
  const char* packages_;
  void* handle_;
  std::string problem_;
};

#define MORI_FIND(member, symbol) loader.Find(table.member, #symbol);

absl::StatusOr<const Library*> LoadVerbs() {
  Loader loader("libibverbs.so.1", "libibverbs1 and ibverbs-providers");
  Library table;
  MORI_VERBS_FUNCTIONS(MORI_FIND)
  loader.Find(table.reg_dmabuf_mr, "ibv_reg_dmabuf_mr", /*required=*/false);
  loader.Find(table.is_fork_initialized, "ibv_is_fork_initialized", /*required=*/false);
  Loader mlx5("libmlx5.so.1", "");
  mlx5.Find(table.create_mlx5_qp, "mlx5dv_create_qp");
  mlx5.Find(table.expose_mlx5, "mlx5dv_init_obj");
  mlx5.Find(table.is_mlx5, "mlx5dv_is_supported");
  return loader.Finish(table);
}

absl::StatusOr<const CmLibrary*> LoadCm() {
  Loader loader("librdmacm.so.1", "librdmacm1");
  CmLibrary table;
  MORI_RDMACM_FUNCTIONS(MORI_FIND)
  return loader.Finish(table);
}

}  // namespace

// Providers' files have names that change with rdma-core's version, and several can be installed.
void* FindInProvider(const ibv_context& context, const char* name) {
  Dl_info file{};
  if (dladdr(reinterpret_cast<void*>(context.ops.post_send), &file) == 0) return nullptr;
  void* const provider = dlopen(file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (provider == nullptr) return nullptr;
  void* const function = dlsym(provider, name);
  dlclose(provider);  // rdma-core keeps it
  return function;
}

absl::StatusOr<const Library*> Library::Get() {
  static const auto* const kLoaded = new auto(LoadVerbs());
  return *kLoaded;
}

absl::StatusOr<const CmLibrary*> CmLibrary::Get() {
  static const auto* const kLoaded = new auto(LoadCm());
  return *kLoaded;
}

void PrepareForFork(const Library& library) {
  struct ForkInit {
    Mutex mutex;  // ibv_fork_init() is not thread-safe
  };
  const MutexLock lock(PerProcess<ForkInit>().mutex);
  if (library.is_fork_initialized != nullptr && library.is_fork_initialized() != IBV_FORK_DISABLED)
    return;
  if (library.fork_init() == 0) return;
  WarnOnce(
      "rdma-core could not prepare for fork(), most likely since another library has registered "
      "memory already. Before Linux 5.9, a fork can then corrupt transfers; set RDMAV_FORK_SAFE=1");
}

absl::Status VerbsError(absl::string_view doing, int error) {
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  errno = error == 0 ? EIO : error;
  const absl::Status status = SystemError(doing);
  // The kernel says EPERM where the limit is zero.
  if (!limited || (error != ENOMEM && (error != EPERM || limit.rlim_cur != 0))) {
    // kUnavailable is for a peer that is lost.
    return absl::IsUnavailable(status) ? absl::InternalError(status.message()) : status;
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      status.message(), ". The memlock limit lets this process lock only ", limit.rlim_cur,
      " bytes in all. Raise it: `ulimit -l unlimited`, `--ulimit memlock=-1` for Docker, or "
      "LimitMEMLOCK=infinity for systemd"));
}

absl::Status MakeNonBlocking(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  if (flags >= 0 && fcntl(fd, F_SETFL, flags | O_NONBLOCK) == 0) return absl::OkStatus();
  return SystemError("setting up an event channel");
}

}  // namespace mori::verbs
