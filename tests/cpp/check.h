// All the framework that these tests need, so that they build with g++ alone.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>

#include "core/error.h"

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::opgraft::fail(__FILE__, ":", __LINE__, ": " #__VA_ARGS__))

// How many times their usual rounds the random tests make.
inline int fuzz_scale() {
  const char* given = std::getenv("OPGRAFT_FUZZ_SCALE");
  return given != nullptr ? std::stoi(given) : 1;
}

template <class Test>
int run_test(const Test& test) noexcept {
  try {
    test();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

template <class Action>
bool is_refused(const Action& action) {
  try {
    action();
    return false;
  } catch (const opgraft::Error&) {
    return true;
  }
}
