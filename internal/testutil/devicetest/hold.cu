__device__ static unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// hold runs until the host sets the flag, or for limit nanoseconds.
extern "C" __global__ void hold(const volatile unsigned *released, unsigned long long limit) {
  for (const auto start = nanoseconds(); *released == 0 && nanoseconds() - start < limit;) {
  }
}
