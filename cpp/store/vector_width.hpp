#pragma once

// For __GLIBC__.
#include <cstdint>

// The compiler makes a version of such a function for each vector width, and the loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif
