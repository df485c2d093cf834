#include "tools/benchmarks/open_mpi.h"

#include <dlfcn.h>

#include <cstdlib>

#include "mori/base/dtype_name.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori::bench {
namespace {

// Open MPI's handles are the addresses of its objects. This is the ABI of versions 3 to 5.
using Handle = void*;
constexpr const char* kLibrary = "libmpi.so.40";

absl::Status Check(int code, const char* call) {
  return code == 0 ? absl::OkStatus()
                   : absl::InternalError(absl::StrCat(call, " gave error ", code));
}

const char* Variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any by now
}

}  // namespace

struct OpenMpi::Symbols {
  int (*init)(int*, char***);
  int (*finalize)();
  int (*library_version)(char*, int*);
  int (*all_reduce)(const void*, void*, int, Handle, Handle, Handle);
  int (*all_to_all)(const void*, int, Handle, void*, int, Handle, Handle);
  int (*all_to_all_v)(const void*, const int*, const int*, Handle, void*, const int*, const int*,
                      Handle, Handle);
  int (*contiguous)(int, Handle, Handle*);
  int (*commit)(Handle*);
  int (*free_type)(Handle*);
  Handle world, sum, byte, float32, float64, int32, int64;
};

absl::StatusOr<std::unique_ptr<OpenMpi>> OpenMpi::Start() {
  if (Variable("OMPI_COMM_WORLD_RANK") == nullptr)
    return InvalidArgument("to compare with MPI, start this command with Open MPI's mpirun");
  const char* directory = Variable("OMPI_LIBDIR_LOC");
  const std::string path = directory == nullptr ? kLibrary : absl::StrCat(directory, "/", kLibrary);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps dlerror()'s text for each thread.
    return absl::FailedPreconditionError(absl::StrCat("cannot open Open MPI: ", dlerror()));
  }
  absl::Status found;
  const auto find = [&]<class T>(T& symbol, const char* name) {
    symbol = reinterpret_cast<T>(dlsym(library, name));
    if (symbol == nullptr)
      found = absl::FailedPreconditionError(absl::StrCat(path, " has no ", name));
  };
  const auto mpi = std::make_shared<Symbols>();
  find(mpi->init, "MPI_Init");
  find(mpi->finalize, "MPI_Finalize");
  find(mpi->library_version, "MPI_Get_library_version");
  find(mpi->all_reduce, "MPI_Allreduce");
  find(mpi->all_to_all, "MPI_Alltoall");
  find(mpi->all_to_all_v, "MPI_Alltoallv");
  find(mpi->contiguous, "MPI_Type_contiguous");
  find(mpi->commit, "MPI_Type_commit");
  find(mpi->free_type, "MPI_Type_free");
  find(mpi->world, "ompi_mpi_comm_world");
  find(mpi->sum, "ompi_mpi_op_sum");
  find(mpi->byte, "ompi_mpi_byte");
  find(mpi->float32, "ompi_mpi_float");
  find(mpi->float64, "ompi_mpi_double");
  find(mpi->int32, "ompi_mpi_int32_t");
  find(mpi->int64, "ompi_mpi_int64_t");
  MORI_RETURN_IF_ERROR(found);
  MORI_RETURN_IF_ERROR(Check(mpi->init(nullptr, nullptr), "MPI_Init"));
  std::string version(8192, '\0');
  int length = 0;
  MORI_RETURN_IF_ERROR(
      Check(mpi->library_version(version.data(), &length), "MPI_Get_library_version"));
  auto peer = std::make_unique<OpenMpi>();
  peer->mpi_ = mpi;
  peer->version_ = version.substr(0, Min<size_t>(version.find(','), version.find('\0')));
  return peer;
}

absl::Status OpenMpi::Finish() { return Check(mpi_->finalize(), "MPI_Finalize"); }

absl::Status OpenMpi::CheckSummable(DType dtype) {
  if (SizeOf(dtype) >= 4) return absl::OkStatus();
  return InvalidArgument("MPI cannot sum ", DTypeName(dtype));
}

absl::Status OpenMpi::Sum(const void* input, void* output, int64_t count, DType dtype) const {
  MORI_RETURN_IF_ERROR(CheckSummable(dtype));
  MORI_RETURN_IF_ERROR(CheckRange("MPI's count", count, 0, INT32_MAX));
  const Handle type = dtype == DType::kFloat32   ? mpi_->float32
                      : dtype == DType::kFloat64 ? mpi_->float64
                      : dtype == DType::kInt32   ? mpi_->int32
                                                 : mpi_->int64;
  const void* const in_place = reinterpret_cast<void*>(1);
  return Check(mpi_->all_reduce(input == output ? in_place : input, output, static_cast<int>(count),
                                type, mpi_->sum, mpi_->world),
               "MPI_Allreduce");
}

absl::Status OpenMpi::AllToAll(const int* input, int* output) const {
  return Check(mpi_->all_to_all(input, 1, mpi_->int32, output, 1, mpi_->int32, mpi_->world),
               "MPI_Alltoall");
}

absl::Status OpenMpi::AllToAllV(Side input, Side output, int64_t row_bytes) const {
  Handle row = nullptr;
  MORI_RETURN_IF_ERROR(Check(mpi_->contiguous(static_cast<int>(row_bytes), mpi_->byte, &row),
                             "MPI_Type_contiguous"));
  MORI_RETURN_IF_ERROR(Check(mpi_->commit(&row), "MPI_Type_commit"));
  const int code = mpi_->all_to_all_v(input.data, input.counts, input.offsets, row, output.data,
                                      output.counts, output.offsets, row, mpi_->world);
  mpi_->free_type(&row);
  return Check(code, "MPI_Alltoallv");
}

}  // namespace mori::bench
