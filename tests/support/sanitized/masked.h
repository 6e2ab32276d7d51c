/* Goes before each kernel. AddressSanitizer does not see masked loads and stores, so the last byte that each one
 * reaches is first read in the plain way. Every mask in vector.h selects the first few lanes. */
#if defined(__AVX__)
#include <immintrin.h>

static void touch_lanes(const void *first, unsigned mask, int lane_bytes) {
  if (mask) (void)((const volatile char *)first)[__builtin_popcount(mask) * lane_bytes - 1];
}

#define TOUCH_256(p, m) touch_lanes(p, _mm256_movemask_ps((__m256)(m)), 4)
#define TOUCH_128(p, m) touch_lanes(p, _mm_movemask_ps((__m128)(m)), 4)
#define _mm512_maskz_loadu_ps(m, p) (touch_lanes(p, m, 4), _mm512_maskz_loadu_ps(m, p))
#define _mm512_maskz_loadu_pd(m, p) (touch_lanes(p, m, 8), _mm512_maskz_loadu_pd(m, p))
#define _mm512_mask_storeu_ps(p, m, x) (touch_lanes(p, m, 4), _mm512_mask_storeu_ps(p, m, x))
#define _mm512_mask_storeu_pd(p, m, x) (touch_lanes(p, m, 8), _mm512_mask_storeu_pd(p, m, x))
#define _mm256_maskload_ps(p, m) (TOUCH_256(p, m), _mm256_maskload_ps(p, m))
#define _mm256_maskload_pd(p, m) (TOUCH_256(p, m), _mm256_maskload_pd(p, m))
#define _mm256_maskstore_ps(p, m, x) (TOUCH_256(p, m), _mm256_maskstore_ps(p, m, x))
#define _mm256_maskstore_pd(p, m, x) (TOUCH_256(p, m), _mm256_maskstore_pd(p, m, x))
#define _mm_maskload_ps(p, m) (TOUCH_128(p, m), _mm_maskload_ps(p, m))
#define _mm_maskload_pd(p, m) (TOUCH_128(p, m), _mm_maskload_pd(p, m))
#define _mm_maskstore_ps(p, m, x) (TOUCH_128(p, m), _mm_maskstore_ps(p, m, x))
#define _mm_maskstore_pd(p, m, x) (TOUCH_128(p, m), _mm_maskstore_pd(p, m, x))
#endif
