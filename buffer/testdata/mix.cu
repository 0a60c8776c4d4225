// mix_bytes sets every step-th byte of dst, below size, to src's plus amount.
extern "C" __global__ void mix_bytes(unsigned char *dst, const unsigned char *src, long long size, long long step, int amount) {
  for (long long i = threadIdx.x * step; i < size; i += blockDim.x * step) dst[i] = src[i] + amount;
}
