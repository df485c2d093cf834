#include "mori/device/errands.h"

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/errand_kernel.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

static_assert(sizeof(ErrandList) <= Device::kHostPageBytes);

// A launch that has not ended after this long may be held up.
constexpr absl::Duration kLate = absl::Milliseconds(2);
// The kernel waits this long for another errand. It ends after its lifetime even if there is one,
// for what may be behind it in a hardware queue, or waiting for the whole GPU.
constexpr absl::Duration kPatience = absl::Microseconds(250);
constexpr absl::Duration kLifetime = absl::Milliseconds(1);
// The launching thread sleeps after this long without a request.
constexpr absl::Duration kSpin = absl::Milliseconds(2);
// A lane is a thousand times as slow as the kernel, so it takes little at a time.
constexpr int64_t kLongestCopy = 256 << 10;
constexpr int64_t kMaxLists = 4096;

// A list, and all that launching for it takes. A lane that has heard the bell may come to it at any
// later time, so it is never freed, but used again.
struct Station {
  Memory page;
  Stream stream;
  std::unique_ptr<Launcher> launcher;
  Kernel kernel;
};

// What a process has for each device.
struct Site {
  Memory bell;
  Memory turns;
  std::vector<std::unique_ptr<Station>> stations;
  std::vector<Station*> spares;
};

struct Sites {
  std::mutex mutex;
  std::map<Device*, Site> by_device;
  std::atomic<int> holds = 0;
};

Sites& All() {
  static auto* const kAll = new Sites;
  return *kAll;
}

absl::StatusOr<uint64_t*> Bell(Device& device) {
  const std::scoped_lock lock(All().mutex);
  Memory& bell = All().by_device[&device].bell;
  if (bell == nullptr) {
    MORI_ASSIGN_OR_RETURN(bell, device.AllocateHostPage());
  }
  return reinterpret_cast<uint64_t*>(bell.get());
}

absl::StatusOr<Station*> TakeStation(Device& device) {
  const std::scoped_lock lock(All().mutex);
  Site& site = All().by_device[&device];
  if (!site.spares.empty()) {
    Station* const spare = site.spares.back();
    site.spares.pop_back();
    return spare;
  }
  if (std::ssize(site.stations) == kMaxLists) {
    return absl::ResourceExhaustedError(
        absl::StrCat("more than ", kMaxLists, " proxies use ", device.name()));
  }
  auto station = std::make_unique<Station>();
  MORI_ASSIGN_OR_RETURN(station->kernel, device.Load(SourceOf<ErrandKernel>(kErrandImages)));
  MORI_ASSIGN_OR_RETURN(station->page, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(station->stream, device.NewStream());
  MORI_ASSIGN_OR_RETURN(station->launcher, device.NewLauncher(1));
  if (site.turns == nullptr) {
    const std::vector<uint64_t> zeros(kMaxLists);
    constexpr int64_t kBytes = kMaxLists * sizeof(uint64_t);
    MORI_ASSIGN_OR_RETURN(Memory turns, device.Allocate(kBytes));
    MORI_RETURN_IF_ERROR(device.Copy(turns.get(), zeros.data(), kBytes, station->stream.get()));
    MORI_RETURN_IF_ERROR(device.Synchronize(station->stream.get()));
    site.turns = std::move(turns);
  }
  reinterpret_cast<ErrandList*>(station->page.get())->turn =
      reinterpret_cast<uint64_t*>(site.turns.get()) + site.stations.size();
  return site.stations.emplace_back(std::move(station)).get();
}

void GiveBack(Device& device, Station* station) {
  const std::scoped_lock lock(All().mutex);
  All().by_device[&device].spares.push_back(station);
}

}  // namespace

// What the owner shares with the thread that launches for it. That thread can be held in the driver
// for as long as any kernel runs, so nobody waits for it.
class Errands::Desk {
 public:
  Desk(Device& device, Station& station, uint64_t& bell)
      : device_(device), station_(station), bell_(bell) {}
  Desk(const Desk&) = delete;
  Desk& operator=(const Desk&) = delete;
  ~Desk() {
    if (!failed_) GiveBack(device_, &station_);  // otherwise errands may be left in its list
  }

  ErrandList& list() const { return *reinterpret_cast<ErrandList*>(station_.page.get()); }
  uint64_t undone() const { return list().posted - CpuLane::LoadAcquire(&list().done); }
  absl::Status status() const { return failed_ ? failure_ : absl::OkStatus(); }

  // A launch covers all that is posted while it runs. Once it is old, the next is put behind it.
  void Request() {
    if (undone() == 0) return;
    const uint64_t running = requested_ - CpuLane::Load(&list().launches_ended);
    if (running > 1 || (running == 1 && !old_.passed())) return;
    // The second begins when the first has ended.
    old_ = Deadline(running == 0 ? kLifetime * 0.75 : kLifetime);
    late_ = Deadline(kLate);
    Tell([&] {
      ++requested_;
      is_ahead_ = running == 1;
    });
  }
  void Close() {
    Tell([this] { closing_ = true; });
  }

  void Await() {
    const auto own = reinterpret_cast<uint64_t>(&list());
    // Lists that are late together take the bell from each other, and so take turns.
    const auto ring = [&](bool rings) {
      if (rings) return CpuLane::StoreRelease(&bell_, own);
      if (CpuLane::Load(&bell_) == own)
        CpuLane::Atomic<uint64_t>(AtomicOp::kCompareSwap, &bell_, 0, own);
    };
    for (; undone() > 0 && !failed_; std::this_thread::yield()) {
      Request();
      ring(late_.passed());
    }
    ring(false);
  }

  // The thread.
  void Serve(uint64_t launched) {
    absl::Status status;
    while (status.ok() && AwaitRequest(launched, status)) {
      while (All().holds > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const ErrandKernel::Args args{&list(), list().turn, ++launched, Ticks(kPatience),
                                    Ticks(kLifetime)};
      // Half a team leaves room for another.
      const Grid grid{.scratch_bytes = sizeof(ErrandList::errands),
                      .workers = DivideUp(device_.info().workers_per_team, 2)};
      status = station_.launcher->Launch(station_.kernel, grid, &args, station_.stream.get());
    }
    failure_ = status;
    failed_ = !status.ok();
  }
  uint64_t requested() const { return requested_; }

 private:
  template <class Change>
  void Tell(Change change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_one();
  }

  uint64_t Ticks(absl::Duration time) const {
    return absl::ToInt64Microseconds(time * device_.info().ticks_per_second) / 1'000'000;
  }

  bool AwaitRequest(uint64_t launched, absl::Status& status) {
    const auto wanted = [&] { return requested_ != launched || closing_; };
    if (is_ahead_) {
      // So is the next likely to be, and then this thread has time to wake, and need not take a
      // core.
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, absl::ToChronoNanoseconds(kSpin), wanted);
    } else {
      for (const Deadline spin(kSpin); !wanted() && !spin.passed();) std::this_thread::yield();
    }
    // Only the driver can tell of a kernel that never will end.
    if (requested_ == launched && CpuLane::Load(&list().launches_ended) != launched)
      status = device_.Synchronize(station_.stream.get());
    if (!status.ok()) return false;
    if (!wanted()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, wanted);
    }
    return requested_ != launched;
  }

  Device& device_;
  Station& station_;
  uint64_t& bell_;
  Deadline old_{kLifetime};  // these two are the owner's
  Deadline late_{kLate};
  std::mutex mutex_;  // held to change the next three
  std::atomic<bool> is_ahead_ = false;
  std::atomic<uint64_t> requested_ = list().launches_ended;
  std::atomic<bool> closing_ = false;
  std::condition_variable changed_;
  absl::Status failure_;  // written before the next
  std::atomic<bool> failed_ = false;
};

absl::StatusOr<const uint64_t*> Errands::BellOf(Device& device) {
  if (device.info().workers_per_team == 1) return nullptr;
  return Bell(device);
}

std::shared_ptr<void> Errands::HoldUp() {
  ++All().holds;
  return {nullptr, [](void* /*nothing*/) { --All().holds; }};
}

absl::StatusOr<Errands> Errands::Create(Device& device) {
  MORI_ASSIGN_OR_RETURN(uint64_t* const bell, Bell(device));
  MORI_ASSIGN_OR_RETURN(Station* const station, TakeStation(device));
  auto desk = std::make_shared<Desk>(device, *station, *bell);
  MORI_ASSIGN_OR_RETURN(
      std::thread thread,
      StartThread("mori-errands", [desk, launched = desk->requested()] { desk->Serve(launched); }));
  thread.detach();
  return Errands(std::move(desk));
}

Errands::~Errands() {
  if (desk_ == nullptr) return;
  desk_->Await();
  desk_->Close();
}

void Errands::Post(const Errand& errand) {
  ErrandList& list = desk_->list();
  if (desk_->undone() == ErrandList::kDepth) desk_->Await();
  if (!desk_->status().ok()) return;
  list.errands[list.posted % ErrandList::kDepth] = errand;
  CpuLane::FlushWrites();  // the bytes to copy may have come by streaming stores
  CpuLane::StoreRelease(&list.posted, list.posted + 1);
}

void Errands::Copy(void* to, const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLongestCopy) {
    Post({static_cast<char*>(to) + at, static_cast<char*>(const_cast<void*>(from)) + at,
          static_cast<uint64_t>(Min(kLongestCopy, bytes - at))});
  }
}

void Errands::Store(void* word, int bytes, uint64_t value) {
  Post({word, nullptr, value, 0, Errand::Kind::kStore, {}, static_cast<uint8_t>(bytes)});
}

void Errands::Atomic(AtomicOp op, void* word, int bytes, uint64_t operand, uint64_t expected) {
  Post({word, &desk_->list().fetched, operand, expected, Errand::Kind::kAtomic, op,
        static_cast<uint8_t>(bytes)});
}

uint64_t Errands::fetched() const { return CpuLane::Load(&desk_->list().fetched); }

void Errands::Start() { desk_->Request(); }

absl::Status Errands::Finish() {
  desk_->Await();
  return desk_->status();
}

}  // namespace mori
