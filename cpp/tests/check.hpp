// The test harness. A *_test.cpp includes this once, declares TEST(name) { ... } and is then a
// program, which runs all its tests, or those whose names contain its first argument.
#pragma once

#include <cstdio>
#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace check {

struct Test {
  const char* name;
  void (*body)();
};

inline std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

// Not a std::exception, so that neither CHECK_THROWS nor the code under test can swallow it.
struct Failure {
  std::string message;
};

[[noreturn]] inline void fail(const char* file, int line, const std::string& what) {
  throw Failure{std::string(file) + ":" + std::to_string(line) + ": " + what};
}

template <typename T>
std::string show(const T& value) {
  std::ostringstream text;
  text.precision(17);
  if constexpr (std::is_arithmetic_v<T>) {
    text << +value;  // The plus prints a byte as a number.
  } else if constexpr (requires { text << value; }) {
    text << value;
  } else {
    text << "(not printable)";
  }
  return text.str();
}

template <typename T>
constexpr bool is_plain_integer =
    std::is_integral_v<T> && !std::is_same_v<T, bool> && !std::is_same_v<T, char>;

template <typename A, typename B>
void equal(const A& a, const B& b, const char* text, const char* file, int line) {
  bool same;
  if constexpr (is_plain_integer<A> && is_plain_integer<B>) {
    same = std::cmp_equal(a, b);
  } else {
    same = a == b;
  }
  if (!same) fail(file, line, std::string(text) + ": " + show(a) + " is not " + show(b));
}

inline void near(double a, double b, double within, const char* text, const char* file, int line) {
  if (a - b <= within && b - a <= within) return;
  fail(file, line, std::string(text) + ": " + show(a) + " is too far from " + show(b));
}

inline int run(std::string_view filter) {
  int ran = 0;
  int failed = 0;
  for (const Test& test : tests()) {
    if (std::string_view(test.name).find(filter) == std::string_view::npos) continue;
    ++ran;
    try {
      test.body();
    } catch (const Failure& failure) {
      ++failed;
      std::printf("FAILED %s\n  %s\n", test.name, failure.message.c_str());
    } catch (const std::exception& error) {
      ++failed;
      std::printf("FAILED %s\n  unexpected exception: %s\n", test.name, error.what());
    }
  }
  std::printf("%d of %d tests passed\n", ran - failed, ran);
  return ran > 0 && failed == 0 ? 0 : 1;
}

}  // namespace check

#define TEST(name)                                              \
  static void test_##name();                                    \
  [[maybe_unused]] static const bool registered_##name =        \
      (::check::tests().push_back({#name, test_##name}), true); \
  static void test_##name()

#define CHECK(...) ((__VA_ARGS__) ? void() : ::check::fail(__FILE__, __LINE__, #__VA_ARGS__))
#define CHECK_EQ(a, b) ::check::equal((a), (b), #a " == " #b, __FILE__, __LINE__)
#define CHECK_NEAR(a, b, within) ::check::near((a), (b), (within), #a " ~ " #b, __FILE__, __LINE__)

#define CHECK_THROWS(Error, ...)                                              \
  do {                                                                        \
    try {                                                                     \
      static_cast<void>(__VA_ARGS__);                                         \
    } catch (const Error&) {                                                  \
      break;                                                                  \
    }                                                                         \
    ::check::fail(__FILE__, __LINE__, #__VA_ARGS__ " did not throw " #Error); \
  } while (false)

int main(int argc, char** argv) { return check::run(argc > 1 ? argv[1] : ""); }
