#include "mori/net/fabric/library.h"

#include <dlfcn.h>

#include "mori/verbs/internal/library.h"

namespace mori::net::fabric {
namespace {

static_assert(FI_MAJOR_VERSION == 1 && FI_MINOR_VERSION == 22,
              "other headers may have other structs, and so need other versions of the symbols");

absl::StatusOr<const Library*> Load() {
  void* const handle = dlopen("libfabric.so.1", RTLD_NOW);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    return absl::FailedPreconditionError(absl::StrCat("libfabric is unavailable: ", dlerror()));
  }
  const auto find = [handle]<class Function>(Function*& function, const char* name,
                                             const char* version) {
    function = reinterpret_cast<Function*>(dlvsym(handle, name, version));
    return function != nullptr;
  };
  Library table;
  if (find(table.getinfo, "fi_getinfo", "FABRIC_1.7") &&
      find(table.freeinfo, "fi_freeinfo", "FABRIC_1.7") &&
      find(table.fabric, "fi_fabric", "FABRIC_1.1") &&
      find(table.strerror, "fi_strerror", "FABRIC_1.0")) {
    return new Library(table);
  }
  return absl::FailedPreconditionError("libfabric is older than 1.20");
}

}  // namespace

absl::StatusOr<const Library*> Library::Get() {
  static const auto* const kLoaded = new auto(Load());
  return *kLoaded;
}

absl::Status Library::Check(ssize_t result, absl::string_view doing) const {
  if (result >= 0) return absl::OkStatus();
  if (result == -FI_ENOMEM) return verbs::VerbsError(doing, ENOMEM);  // which knows of memlock
  return {result == -FI_ENOKEY ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kInternal,
          absl::StrCat(doing, ": ", strerror(static_cast<int>(-result)))};
}

}  // namespace mori::net::fabric
