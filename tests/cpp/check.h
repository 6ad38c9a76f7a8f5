// All the framework that these tests need, so that they build with g++ alone.
#pragma once

#include <cstdio>
#include <exception>

#include "core/error.h"

#define CHECK(...) \
  ((__VA_ARGS__) ? void() : ::opgraft::fail(__FILE__, ":", __LINE__, ": " #__VA_ARGS__))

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
