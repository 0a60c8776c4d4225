// The pattern is that of pages.go.
typedef unsigned long long word;

static __attribute__((device)) word pattern(word index) {
  word x = (index + 1) * 0x9E3779B97F4A7C15ull;
  x = (x ^ x >> 31) * 0xBF58476D1CE4E5B9ull;
  return x ^ x >> 29;
}

// fill gives each word of the pool the pattern of its position. Each block takes one page.
extern "C" __global__ void fill(word *pool, word pageWords, word seed) {
  word first = blockIdx.x * pageWords;
  for (word w = threadIdx.x; w < pageWords; w += blockDim.x) pool[first + w] = pattern(seed + first + w);
}

// check sets *wrong unless each target page holds what fill gave its source page.
extern "C" __global__ void check(const word *pool, word pageWords, word seed, const unsigned *pairs, unsigned pairCount,
                                 word poolBlocks, unsigned *wrong) {
  const unsigned *pair = pairs + 2 * (blockIdx.x % pairCount);
  word tensor = blockIdx.x / pairCount * poolBlocks;
  word source = (tensor + pair[0]) * pageWords, target = (tensor + pair[1]) * pageWords;
  for (word w = threadIdx.x; w < pageWords; w += blockDim.x)
    if (pool[target + w] != pattern(seed + source + w)) *wrong = 1;
}
