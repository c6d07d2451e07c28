// What the processor can do. Nothing here uses an instruction that it may lack.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace moe {

// How an instruction set suits this machine. library.py has the same list.
enum class Fit { kGood, kSlower, kLacking, kRefused };

#ifdef __x86_64__

inline bool is_intel() { return __builtin_cpu_is("intel"); }

// F16C came before these, and every processor that has them has it too.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

// Older compilers have no name for AMX, so this asks the processor itself.
inline bool has_amx() {
  constexpr unsigned kBFloat16AndTiles = 1u << 22 | 1u << 24;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBFloat16AndTiles) == kBFloat16AndTiles;
}

// Linux must grant the tiles to a process. An old kernel, a sandbox or a small signal stack
// refuses.
inline bool request_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline bool has_bfloat16_matrix_instructions() { return has_amx() && request_tiles(); }

#else

inline bool is_intel() { return false; }

inline bool has_bfloat16_matrix_instructions() {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBFloat16 = 1 << 14;
  return getauxval(AT_HWCAP2) & kBFloat16;
#else
  return false;
#endif
}

#endif

}  // namespace moe
