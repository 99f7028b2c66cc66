// Whether this CPU has the instructions that an AOTInductor package was compiled for.
//
// All here is compiled for the first x86-64, and calls only the C and C++ libraries' own code: an inline function of
// theirs, such as std::string's, would be compiled with the package's flags.
#include <cpuid.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <stdexcept>

// To clang, `arch` alone leaves on what the command line has named.
#define DETOPS_ON_ANY_CPU __attribute__((target("arch=x86-64,no-sse3,no-popcnt,no-lzcnt,no-movbe,no-bmi,no-bmi2")))

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[];

namespace detops_cpu {
namespace {

enum Register { eax, ebx, ecx, edx };
// The registers that the system must save for a thread, as bits of XCR0.
enum State : uint32_t { none = 0, ymm = 0x6, zmm = 0xe6, tiles = 0x60000, apx = 0x80000 };

struct Extension {
  const char* name;
  bool is_used;
  uint32_t leaf, subleaf;
  Register word;
  int bit;
  State state;
};

// The compiler defines __NAME__ as 1 for each extension that it may use. Left out are those for the system, for
// ciphers and for random numbers: no kernel holds one, and virtual machines often hide them.
#define DETOPS_TEXT(macro) #macro
#define DETOPS_IS_ONE(macro) (DETOPS_TEXT(macro)[0] == '1')
#define DETOPS_USES(name) #name, DETOPS_IS_ONE(__##name##__)
constexpr Extension kExtensions[] = {
    {DETOPS_USES(SSE3), 1, 0, ecx, 0, none},
    {DETOPS_USES(SSSE3), 1, 0, ecx, 9, none},
    {DETOPS_USES(SSE4_1), 1, 0, ecx, 19, none},
    {DETOPS_USES(SSE4_2), 1, 0, ecx, 20, none},
    {DETOPS_USES(SSE4A), 0x80000001, 0, ecx, 6, none},
    {DETOPS_USES(POPCNT), 1, 0, ecx, 23, none},
    {DETOPS_USES(LAHF_SAHF), 0x80000001, 0, ecx, 0, none},
    {"CMPXCHG16B", DETOPS_IS_ONE(__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16), 1, 0, ecx, 13, none},
    {DETOPS_USES(LZCNT), 0x80000001, 0, ecx, 5, none},
    {DETOPS_USES(MOVBE), 1, 0, ecx, 22, none},
    {DETOPS_USES(BMI), 7, 0, ebx, 3, none},
    {DETOPS_USES(BMI2), 7, 0, ebx, 8, none},
    {DETOPS_USES(TBM), 0x80000001, 0, ecx, 21, none},
    {DETOPS_USES(ADX), 7, 0, ebx, 19, none},
    {DETOPS_USES(GFNI), 7, 0, ecx, 8, none},
    {DETOPS_USES(AVX), 1, 0, ecx, 28, ymm},
    {DETOPS_USES(AVX2), 7, 0, ebx, 5, ymm},
    {DETOPS_USES(F16C), 1, 0, ecx, 29, ymm},
    {DETOPS_USES(FMA), 1, 0, ecx, 12, ymm},
    {DETOPS_USES(FMA4), 0x80000001, 0, ecx, 16, ymm},
    {DETOPS_USES(XOP), 0x80000001, 0, ecx, 11, ymm},
    {DETOPS_USES(AVXVNNI), 7, 1, eax, 4, ymm},
    {DETOPS_USES(AVXIFMA), 7, 1, eax, 23, ymm},
    {DETOPS_USES(AVXVNNIINT8), 7, 1, edx, 4, ymm},
    {DETOPS_USES(AVXNECONVERT), 7, 1, edx, 5, ymm},
    {DETOPS_USES(AVXVNNIINT16), 7, 1, edx, 10, ymm},
    {DETOPS_USES(AVX512F), 7, 0, ebx, 16, zmm},
    {DETOPS_USES(AVX512BW), 7, 0, ebx, 30, zmm},
    {DETOPS_USES(AVX512CD), 7, 0, ebx, 28, zmm},
    {DETOPS_USES(AVX512DQ), 7, 0, ebx, 17, zmm},
    {DETOPS_USES(AVX512VL), 7, 0, ebx, 31, zmm},
    {DETOPS_USES(AVX512IFMA), 7, 0, ebx, 21, zmm},
    {DETOPS_USES(AVX512VBMI), 7, 0, ecx, 1, zmm},
    {DETOPS_USES(AVX512VBMI2), 7, 0, ecx, 6, zmm},
    {DETOPS_USES(AVX512VNNI), 7, 0, ecx, 11, zmm},
    {DETOPS_USES(AVX512BITALG), 7, 0, ecx, 12, zmm},
    {DETOPS_USES(AVX512VPOPCNTDQ), 7, 0, ecx, 14, zmm},
    {DETOPS_USES(AVX512VP2INTERSECT), 7, 0, edx, 8, zmm},
    {DETOPS_USES(AVX512BF16), 7, 1, eax, 5, zmm},
    {DETOPS_USES(AVX512FP16), 7, 0, edx, 23, zmm},
    {DETOPS_USES(AVX10_2), 0x24, 0, ebx, 1, zmm},  // The low byte is the version, so this holds for 2 and 3.
    {DETOPS_USES(AMX_TILE), 7, 0, edx, 24, tiles},
    {DETOPS_USES(AMX_BF16), 7, 0, edx, 22, tiles},
    {DETOPS_USES(AMX_INT8), 7, 0, edx, 25, tiles},
    {DETOPS_USES(AMX_FP16), 7, 1, eax, 21, tiles},
    {DETOPS_USES(APX_F), 7, 1, edx, 21, apx},
};

DETOPS_ON_ANY_CPU bool has_bit(uint32_t leaf, uint32_t subleaf, Register word, int bit) {
  uint32_t words[4];
  __cpuid(leaf & 0x80000000, words[eax], words[ebx], words[ecx], words[edx]);
  if (words[eax] < leaf) return false;
  __cpuid_count(leaf, subleaf, words[eax], words[ebx], words[ecx], words[edx]);
  return words[word] >> bit & 1;
}

DETOPS_ON_ANY_CPU bool is_missing(const Extension& each) {
  if (!each.is_used) return false;
  uint32_t saved = 0;
  if (has_bit(1, 0, ecx, 27)) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & each.state) != each.state || !has_bit(each.leaf, each.subleaf, each.word, each.bit);
}

// `load_package` takes an error that starts in other words for the sign of an outdated file.
DETOPS_ON_ANY_CPU void check(const char* built_for) {
  char missing[24 * sizeof(kExtensions) / sizeof(Extension)], message[sizeof(missing) + 256];
  int length = 0;
  for (const Extension& each : kExtensions)
    if (is_missing(each)) length += sprintf(missing + length, ", %s", each.name);
  if (length == 0) return;
  snprintf(message, sizeof(message),
           "Cannot load AOTInductor package for device cpu: it was built for %s, and this CPU lacks %s. Build it on "
           "this CPU, or export it with a cpu= level that this CPU has.",
           built_for, missing + 2);
  throw std::runtime_error(message);
}

#ifdef DETOPS_IS_A_LIBRARY
DETOPS_ON_ANY_CPU void nothing() {}

// The library's static initialisers are compiled with its flags too, and run while it is loaded, where nothing may
// throw. This is the first of them. On a CPU that `check` will refuse, it takes the others off the loader's list.
DETOPS_ON_ANY_CPU __attribute__((constructor(101))) void skip_initialisers() {
  bool is_refused = false;
  for (const Extension& each : kExtensions) is_refused |= is_missing(each);
  if (!is_refused) return;
  uintptr_t start = reinterpret_cast<uintptr_t>(__ehdr_start), size = 0;
  for (const ElfW(Dyn)* entry = _DYNAMIC; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_INIT_ARRAY) start += entry->d_un.d_ptr;
    if (entry->d_tag == DT_INIT_ARRAYSZ) size = entry->d_un.d_val;
  }
  const uintptr_t offset = start % getpagesize();
  if (mprotect(reinterpret_cast<void*>(start - offset), offset + size, PROT_READ | PROT_WRITE) != 0) return;
  for (uintptr_t place = start; place < start + size; place += sizeof(void*))
    *reinterpret_cast<void (*volatile*)()>(place) = nothing;
}
#endif

}  // namespace
}  // namespace detops_cpu
