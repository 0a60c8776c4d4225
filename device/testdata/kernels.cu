// affine takes a parameter of every size, in an order that needs padding.
extern "C" __global__ void affine(unsigned scale, unsigned long long *values, float addend, long long count) {
  const long long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = values[i] * scale + static_cast<unsigned long long>(addend);
}

extern "C" __global__ void nothing() {}

extern "C" __global__ void fail() { asm volatile("trap;"); }
