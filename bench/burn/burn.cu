// The constants and the arithmetic are those of burn.go.
constexpr unsigned chains = 54;

// burn keeps enough values live that a block of 1,024 threads takes nearly all
// of a multiprocessor's registers.
extern "C" __global__ void __launch_bounds__(1024, 1) burn(unsigned *totals, unsigned rounds) {
  unsigned state[chains];
#pragma unroll
  for (unsigned c = 0; c < chains; c++) state[c] = threadIdx.x * chains + c;
#pragma unroll 1
  for (unsigned round = 0; round < rounds; round++) {
    // Left to itself, the compiler splits the multiply from the add, and spills.
#pragma unroll
    for (unsigned c = 0; c < chains; c++) asm("mad.lo.u32 %0, %0, 1664525, %1;" : "+r"(state[c]) : "r"(round));
  }
  unsigned folded = 0;
#pragma unroll
  for (unsigned c = 0; c < chains; c++) folded ^= state[c];
  totals[blockIdx.x * blockDim.x + threadIdx.x] += folded | 1;
}
