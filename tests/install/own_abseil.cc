// A user's program that hands mori's errors to its own abseil, which is newer than mori's default.
#include <iostream>

#include "absl/base/config.h"
#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "mori/base/status.h"
#include "mori/bootstrap/bootstrap.h"

int main() {
  const auto ranks = mori::ThreadBootstraps(1);
  CHECK_OK(ranks);
  CHECK_OK(ranks->front()->Barrier(absl::Seconds(60)));

  const absl::Status refusal = mori::ThreadBootstraps(-1).status();
  CHECK(!mori::BlamedRank(refusal).has_value());
  // mori's default abseil has neither CHECK nor a StrCat() of a status.
  std::cout << absl::StrCat("abseil ", ABSL_LTS_RELEASE_VERSION, ": ", refusal, "\n");
}
