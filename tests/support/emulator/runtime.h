/* What a compiled kernel and the device process know of each other. */
#pragma once

struct EmuIndex {
  unsigned x, y, z;
};
extern "C" EmuIndex threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

typedef unsigned long long Word;

/* A parameter's type, as NumPy would write it. The kind '?' fits any array. */
struct Parameter {
  char is_pointer, kind, size;
};

struct Kernel {
  void (*run)(const Word *arguments);
  const Parameter *parameters;
  int parameter_count, most_threads;
};

/* `site` tells one call in the source from another. */
struct Site {
  int id, line;
};

extern unsigned char *dynamic_shared;

/* Announces a static shared variable. */
int declare_shared(const volatile void *variable, Word bytes);
/* Waits for the block, and returns how many of its threads voted. */
int meet_block(Site site, bool vote);
/* Waits for the warp, and returns the value of each lane. */
const Word *meet_warp(Site site, unsigned mask, Word value);
void fail(const char *format, ...);

}  // namespace emu
