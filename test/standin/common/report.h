// How every library of the stand-in reads its settings and reports a broken rule.
#pragma once

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace standin {

__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
  char text[1024];
  va_list args;
  va_start(args, pattern);
  vsnprintf(text, sizeof text, pattern, args);
  va_end(args);
  return text;
}

inline void report(const std::string& who, const std::string& what) {
  fprintf(stderr, "stand-in: %s: %s\n", who.c_str(), what.c_str());
}

// die is for what the stand-in cannot do. An error code could be mistaken for the real library's.
[[noreturn]] inline void die(const std::string& who, const std::string& what) {
  report(who, what);
  _Exit(70);
}

// Refusal is thrown where a rule is broken, and becomes a status code at the library's edge.
struct Refusal {
  int code;
  std::string why;
};

#define REQUIRE(condition, code, ...)                                                 \
  do {                                                                                \
    if (!(condition)) throw ::standin::Refusal{code, ::standin::format(__VA_ARGS__)}; \
  } while (0)

inline uint64_t setting(const char* name, uint64_t fallback) {
  const char* text = getenv(name);
  if (!text || !*text) return fallback;
  char* end;
  uint64_t value = strtoull(text, &end, 10);
  if (*end || *text == '-') die(name, format("\"%s\" is not a whole number", text));
  return value;
}

// Random makes the choices that hardware is free to make. LOCKSTEP_STANDIN_SEED varies them.
class Random {
 public:
  uint32_t below(uint32_t n) {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return (state_ >> 32) * n >> 32;
  }

  template <class T>
  void shuffle(T* items, uint32_t n) {
    for (; n > 1; n--) std::swap(items[n - 1], items[below(n)]);
  }

 private:
  uint64_t state_ = setting("LOCKSTEP_STANDIN_SEED", 1) * 0x9e3779b97f4a7c15;
};

// Bytes of this value are NaN in every floating-point type, and -1 in every integer type.
constexpr unsigned char kPoison = 0xff;

}  // namespace standin
