// affine takes a parameter of every size, and the grid's shared memory.
kernel void affine(uint scale, global ulong *values, float addend, long count, local uchar *unused) {
  const long i = get_global_id(0);
  if (i < count) values[i] = values[i] * scale + (ulong)addend;
}

kernel void nothing() {}

kernel void add(global uchar *sum, global const uchar *addend) { sum[get_global_id(0)] += addend[get_global_id(0)]; }

kernel void divide(global int *value, int divisor) { *value /= divisor; }
