// What goes wrong in one run, for whom and when. All of it follows from a seed.
#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace mori::testing {

enum class Fault : uint8_t {
  kKill,
  kBriefStop,
  kLongStop,  // past the deadline
  kBriefDelay,
  kLongDelay,
  kCut,  // one of the victim's connections is cut
  kNoMemory,
  kNoDescriptor,
  kBadRegistration,
};
inline constexpr const char* kFaultNames[] = {
    "a kill", "a brief stop", "a long stop",   "a brief delay",     "a long delay",
    "a cut",  "no memory",    "no descriptor", "a bad registration"};

// What happens to another rank while the survivors of the first fault regroup.
enum class SecondFault : uint8_t { kNone, kKill, kBriefStop, kLongStop, kNoDescriptor };
inline constexpr const char* kSecondFaultNames[] = {"nothing", "a kill", "a brief stop",
                                                    "a long stop", "no descriptor"};

struct Schedule {
  static constexpr int kSteps = 30;

  explicit Schedule(uint64_t its_seed) : seed(its_seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    fault = static_cast<Fault>(seed % std::size(kFaultNames));
    if (!is_harmless()) second = static_cast<SecondFault>(seed % std::size(kSecondFaultNames));
    ranks = (second == SecondFault::kNone ? 2 : 3) + below(3);
    nodes = below(2) == 0 ? 1 : 2 + below(ranks - 1);
    // With this many ranks on several nodes, some hear of each other only through relays.
    if (seed % 7 == 3) {
      ranks = 6 + 2 * below(2);
      nodes = 3 + below(ranks - 2);
    }
    agents_use_tcp = below(2) == 0;
    victim = below(ranks);
    step = below(kSteps / 2) - 1;
    moment = absl::Microseconds(1 + below(4000));
    pick = below(1 << below(7));
    second_victim = (victim + 1 + below(ranks - 1)) % ranks;
    // A regrouping has about this many rounds, with a message to each other rank. Relays send more.
    const int messages = (nodes == 1 ? 11 : 18) * (ranks - 1) * (ranks > 5 ? 3 : 1);
    second_pick = below(second == SecondFault::kNoDescriptor ? 4 : messages);
  }

  int NodeOf(int rank) const { return rank * nodes / ranks; }
  bool outlasts_deadline() const { return fault == Fault::kLongStop || fault == Fault::kLongDelay; }
  bool needs_short_deadline() const {
    return outlasts_deadline() || second == SecondFault::kLongStop;
  }
  bool is_harmless() const { return fault == Fault::kBriefStop || fault == Fault::kBriefDelay; }

  std::string Describe() const {
    return absl::StrCat("seed ", seed, ": ", kFaultNames[static_cast<int>(fault)], " for rank ",
                        victim, " of ", ranks, " on ", nodes, " nodes, from step ", step,
                        ", and then ", kSecondFaultNames[static_cast<int>(second)], " for rank ",
                        second_victim);
  }

  uint64_t seed;
  Fault fault;
  int ranks;
  int nodes;
  bool agents_use_tcp;
  int victim;
  int step;               // before which the fault is set off; -1 is the set-up
  absl::Duration moment;  // from then until a kill, a stop or a cut
  int pick;               // which connection is cut, or how many requests are granted first
  SecondFault second = SecondFault::kNone;
  int second_victim;
  int second_pick;  // how many of its messages or requests go through first
};

}  // namespace mori::testing
