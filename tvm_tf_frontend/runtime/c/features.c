/* Whether this CPU has the instructions that the kernels may use. Features go by LLVM's names. */
#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX, EXTENDED = INT32_MIN + 1 };
/* The registers that the operating system must save. */
enum { AVX = 0x6, AVX512 = 0xE6, AMX = 3 << 17, APX = 1 << 19 };

static const struct Feature {
  const char* name;
  int leaf, subleaf, output, bit, saved;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, 0, 0}, {"ssse3", 1, 0, ECX, 9, 0}, {"sse4.1", 1, 0, ECX, 19, 0}, {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0}, {"popcnt", 1, 0, ECX, 23, 0}, {"bmi", 7, 0, EBX, 3, 0}, {"bmi2", 7, 0, EBX, 8, 0},
    {"gfni", 7, 0, ECX, 8, 0}, {"lzcnt", EXTENDED, 0, ECX, 5, 0}, {"sse4a", EXTENDED, 0, ECX, 6, 0},
    {"prfchw", EXTENDED, 0, ECX, 8, 0}, {"tbm", EXTENDED, 0, ECX, 21, 0},
    {"fma", 1, 0, ECX, 12, AVX}, {"avx", 1, 0, ECX, 28, AVX}, {"f16c", 1, 0, ECX, 29, AVX}, {"avx2", 7, 0, EBX, 5, AVX},
    {"xop", EXTENDED, 0, ECX, 11, AVX}, {"fma4", EXTENDED, 0, ECX, 16, AVX}, {"avxvnni", 7, 1, EAX, 4, AVX},
    {"avxifma", 7, 1, EAX, 23, AVX}, {"avxvnniint8", 7, 1, EDX, 4, AVX}, {"avxneconvert", 7, 1, EDX, 5, AVX},
    {"avxvnniint16", 7, 1, EDX, 10, AVX},
    {"avx512f", 7, 0, EBX, 16, AVX512}, {"avx512dq", 7, 0, EBX, 17, AVX512}, {"avx512ifma", 7, 0, EBX, 21, AVX512},
    {"avx512cd", 7, 0, EBX, 28, AVX512}, {"avx512bw", 7, 0, EBX, 30, AVX512}, {"avx512vl", 7, 0, EBX, 31, AVX512},
    {"avx512vbmi", 7, 0, ECX, 1, AVX512}, {"avx512vbmi2", 7, 0, ECX, 6, AVX512}, {"avx512vnni", 7, 0, ECX, 11, AVX512},
    {"avx512bitalg", 7, 0, ECX, 12, AVX512}, {"avx512vpopcntdq", 7, 0, ECX, 14, AVX512},
    {"avx512fp16", 7, 0, EDX, 23, AVX512}, {"avx512bf16", 7, 1, EAX, 5, AVX512}, {"avx10.1", 7, 1, EDX, 19, AVX512},
    {"amx-int8", 7, 0, EDX, 25, AMX}, {"egpr", 7, 1, EDX, 21, APX},
};

static unsigned saved_registers(void) {
  unsigned out[4], saved = 0;
  __cpuid(1, out[EAX], out[EBX], out[ECX], out[EDX]);
  /* Without volatile, the compiler moves it before the test. */
  if (out[ECX] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return saved;
}

static bool has(const struct Feature* feature) {
  unsigned out[4] = {0};
  __get_cpuid_count(feature->leaf, feature->subleaf, &out[EAX], &out[EBX], &out[ECX], &out[EDX]);
  return out[feature->output] >> feature->bit & 1 && !(feature->saved & ~saved_registers());
}

/* Linux kills a process that uses AMX without asking first. */
static bool is_granted(const struct Feature* feature) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return feature->saved != AMX || syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

#else
#include <sys/auxv.h>

static const struct Feature {
  const char* name;
  int word, bit;
} FEATURES[] = {
    {"neon", AT_HWCAP, 1}, {"lse", AT_HWCAP, 8}, {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},
    {"complxnum", AT_HWCAP, 14}, {"sha3", AT_HWCAP, 17}, {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},
    {"fp16fml", AT_HWCAP, 23}, {"sve2", AT_HWCAP2, 1}, {"fptoint", AT_HWCAP2, 8}, {"i8mm", AT_HWCAP2, 13},
    {"bf16", AT_HWCAP2, 14}, {"cssc", AT_HWCAP2, 34}, {"sve2p1", AT_HWCAP2, 36}, {"mops", AT_HWCAP2, 43},
    {"faminmax", AT_HWCAP2, 50},
};

static bool has(const struct Feature* feature) { return getauxval(feature->word) >> feature->bit & 1; }
static bool is_granted(const struct Feature* feature) { return (void)feature, true; }
#endif

int check_features(Json features) {
  for (Json name = json_first(features); name; name = json_next(name)) {
    for (size_t k = 0; k < sizeof FEATURES / sizeof *FEATURES; k++) {
      if (!json_is(name, FEATURES[k].name)) continue;
      if (!has(&FEATURES[k])) {
        return fail(NULL, TTF_LOAD_ERROR, "The model uses instructions that this CPU lacks (%s). Compile it here, or "
                    "for a portable target such as 'x86-64-v2'.", FEATURES[k].name);
      }
      if (!is_granted(&FEATURES[k])) {
        return fail(NULL, TTF_LOAD_ERROR, "The model uses AMX, which Linux refuses this process: a sandbox forbids it, or "
                    "a signal stack is too small for it. Compile it with arch='icelake-server'.");
      }
    }
  }
  return 0;
}
