// These are the functions of pages.go.
typedef unsigned long long word;

constexpr word rowWords = 256, sampleWords = 1 << 19;

static __attribute__((device)) word pattern(word index) {
  word x = (index + 1) * 0x9E3779B97F4A7C15ull;
  x = (x ^ x >> 31) * 0xBF58476D1CE4E5B9ull;
  return x ^ x >> 29;
}

// content returns word w of the page whose first word has the number first.
static __attribute__((device)) word content(const word *sample, word mask, word first, word w) {
  return sample[(pattern(~first) * rowWords + w) % sampleWords] ^ (pattern(first + w) & mask);
}

// fill gives each word of the pool the content of its position. Each block takes one page.
extern "C" __global__ void fill(word *pool, word pageWords, word seed, const word *sample, word mask) {
  word first = blockIdx.x * pageWords;
  for (word w = threadIdx.x; w < pageWords; w += blockDim.x) pool[first + w] = content(sample, mask, seed + first, w);
}

// check sets *wrong unless each target page holds what fill gave its source page.
extern "C" __global__ void check(const word *pool, word pageWords, word seed, const word *sample, word mask,
                                 const unsigned *pairs, unsigned pairCount, word poolBlocks, unsigned *wrong) {
  const unsigned *pair = pairs + 2 * (blockIdx.x % pairCount);
  word tensor = blockIdx.x / pairCount * poolBlocks;
  word source = (tensor + pair[0]) * pageWords, target = (tensor + pair[1]) * pageWords;
  for (word w = threadIdx.x; w < pageWords; w += blockDim.x)
    if (pool[target + w] != content(sample, mask, seed + source, w)) *wrong = 1;
}
