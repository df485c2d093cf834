// Runs each target on its seeds, on inputs that once failed, and on seeded changes to the seeds.
#include <filesystem>
#include <fstream>
#include <random>

#include "gtest/gtest.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

std::string Changed(std::string input, std::mt19937& random) {
  constexpr int64_t kEdges[] = {0, 1, -1, 255, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
  for (int changes = 1 + random() % 3; changes > 0 && !input.empty(); --changes) {
    const size_t at = random() % input.size();
    switch (random() % 5) {
      case 0:
        input.resize(at);
        break;
      case 1:
        input.insert(at, 1, static_cast<char>(random()));
        break;
      case 2:
        input.replace(at, 8, BytesOf(kEdges[random() % std::size(kEdges)]));
        break;
      default:
        input[at] = static_cast<char>(input[at] ^ 1 << random() % 8);
    }
  }
  return input;
}

TEST(FuzzTest, EachParserTakesItsSeedsAndSurvivesChangesToThem) {
  ASSERT_FALSE(FuzzTargets().empty());
  for (const auto& [name, target] : FuzzTargets()) {
    std::mt19937 random(1);
    int refused = 0;
    for (const std::string& seed : target.seeds()) {
      EXPECT_TRUE(target.run(seed)) << name << ": " << ::testing::PrintToString(seed);
      for (int i = 0; i < 300; ++i) refused += target.run(Changed(seed, random)) ? 0 : 1;
    }
    EXPECT_GT(refused, 0) << name;
  }
}

// A file's name is its target's name, a dash, and what was wrong.
TEST(FuzzTest, WhatOnceBrokeAPromiseDoesNot) {
  int files = 0;
  for (const auto& file : std::filesystem::directory_iterator("tests/fuzz/found")) {
    const std::string name = file.path().filename();
    std::ifstream contents(file.path());
    FuzzTargets().at(name.substr(0, name.find('-'))).run({std::istreambuf_iterator(contents), {}});
    ++files;
  }
  EXPECT_GT(files, 0);
}

}  // namespace
}  // namespace mori::testing
