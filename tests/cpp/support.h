// The settings that these tests take from the environment.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

// The library built from tests/sample_ops.cu.
inline const std::string& sample_ops_path() {
  const char* path = std::getenv("OPGRAFT_SAMPLE_OPS");
  if (path == nullptr) throw std::runtime_error("run through ctest, or set OPGRAFT_SAMPLE_OPS");
  static const std::string kept = path;  // With a temporary, g++ 13 sees dangling references.
  return kept;
}

// Multiplies the number of rounds in the random tests.
inline int fuzz_scale() {
  const char* given = std::getenv("OPGRAFT_FUZZ_SCALE");
  return given != nullptr ? std::stoi(given) : 1;
}
