/* Reading the weights file, which standalone/weights.py writes.
 *
 * It is a stamp, some arrays called *sections*, and a CRC-32, all little-endian. The program knows each section's
 * length and the range of its integers, so the file decides no size and no index that could lead out of bounds. */
#ifndef EBM_STANDALONE_WEIGHTS_H
#define EBM_STANDALONE_WEIGHTS_H

#include "pool.h"

enum { AS_BYTES, AS_INT32, AS_INT64, AS_FLOAT, AS_DOUBLE }; /* how a section is held in memory */
enum { TEXT_BYTES, TEXT_STARTS };                           /* the first two sections */
enum { MAGIC_BYTES = 8, STAMP_BYTES = 16, CHECKSUM_BYTES = 4 };

/* The file has an integer's excess over `low`; or if the section `is_rising`, over the integer before it. */
typedef struct {
  int type, stored_bytes, is_rising;
  i64 count, low, high;
} Section;

static inline u64 little_endian(const unsigned char *at, int bytes) {
  u64 value = 0;
  while (bytes--) value = value << 8 | at[bytes];
  return value;
}

static uint32_t checksum_of(const unsigned char *bytes, size_t count) {
  uint32_t table[256], crc = 0xFFFFFFFFu;
  for (uint32_t n = 0; n < 256; n++) {
    table[n] = n;
    for (int bit = 0; bit < 8; bit++) table[n] = table[n] >> 1 ^ (table[n] & 1 ? 0xEDB88320u : 0);
  }
  for (size_t n = 0; n < count; n++) crc = table[(crc ^ bytes[n]) & 0xFF] ^ crc >> 8;
  return ~crc;
}

static inline double stored_real(u64 bits, int bytes) {
  const uint32_t half = (uint32_t)bits;
  float narrow;
  double wide;
  memcpy(&narrow, &half, sizeof narrow), memcpy(&wide, &bits, sizeof wide);
  return bytes == sizeof wide ? wide : narrow;
}

static int refuse_weights(Call *call) { return fail(call, WEIGHTS_ARE_BAD, "the weights are cut short or damaged"); }

static const void *read_section(Call *call, const Section *section, const unsigned char *from) {
  static const size_t sizes[] = {1, sizeof(int32_t), sizeof(i64), sizeof(float), sizeof(double)};
  void *to = take_from(call, &call->scratch, (double)section->count, sizes[section->type]);
  i64 base = section->low;
  for (i64 n = 0; to && n < section->count; n++, from += section->stored_bytes) {
    const u64 bits = little_endian(from, section->stored_bytes);
    const i64 value = (i64)((u64)base + bits);
    if (section->type < AS_FLOAT && bits > (u64)section->high - (u64)base) return refuse_weights(call), NULL;
    if (section->is_rising) base = value;
    switch (section->type) {
      case AS_BYTES: ((unsigned char *)to)[n] = (unsigned char)value; break;
      case AS_INT32: ((int32_t *)to)[n] = (int32_t)value; break;
      case AS_INT64: ((i64 *)to)[n] = value; break;
      case AS_FLOAT: ((float *)to)[n] = (float)stored_real(bits, section->stored_bytes); break;
      default: ((double *)to)[n] = stored_real(bits, section->stored_bytes);
    }
  }
  return to;
}

/* Fills the model's sections and its pool of strings, in the call's scratch memory. */
static int read_weights(Call *call, Model *model, const Section *sections, const unsigned char *bytes, size_t size) {
  if (size < STAMP_BYTES || memcmp(bytes, STAMP, MAGIC_BYTES))
    return fail(call, WEIGHTS_ARE_BAD, "these are no weights that ebmdsl wrote for C");
  if (memcmp(bytes, STAMP, STAMP_BYTES))
    return fail(call, WEIGHTS_ARE_BAD, "these weights were written with another C file; build the one beside them");
  if (size != WEIGHTS_BYTES) return refuse_weights(call);
  size -= CHECKSUM_BYTES;
  if (checksum_of(bytes, size) != little_endian(bytes + size, CHECKSUM_BYTES)) return refuse_weights(call);
  bytes += STAMP_BYTES;
  for (int n = 0; n < SECTION_COUNT; bytes += sections[n].count * sections[n].stored_bytes, n++)
    if (!(model->sections[n] = read_section(call, sections + n, bytes))) return 0;

  const char *text = model->sections[TEXT_BYTES];
  const i64 *starts = model->sections[TEXT_STARTS], count = sections[TEXT_STARTS].count - 1;
  model->seed = scrambled((uintptr_t)model); /* it varies as addresses do, which makes collisions hard to plan */
  model->pool = (Pool){NEW(String, count), NULL, count, 0};
  if (!model->pool.strings) return 0;
  for (i64 n = 0; n < count; n++) model->pool.strings[n] = (String){text + starts[n], starts[n + 1] - starts[n]};
  return index_pool(call, &model->pool, MARK_COUNT, count, model->seed);
}

#endif
