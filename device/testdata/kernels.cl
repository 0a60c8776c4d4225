// affine takes a parameter of every size.
kernel void affine(uint scale, global ulong *values, float addend, long count) {
  const long i = get_global_id(0);
  if (i < count) values[i] = values[i] * scale + (ulong)addend;
}

// NVIDIA's compiler cannot describe a kernel without parameters.
kernel void nothing(local uchar *unused) {}

kernel void add(global uchar *sum, global const uchar *addend) { sum[get_global_id(0)] += addend[get_global_id(0)]; }

kernel void divide(global int *value, int divisor) { *value /= divisor; }

// reverse turns each block's bytes round, through the grid's shared memory.
kernel void reverse(local uchar *shared, global uchar *bytes) {
  shared[get_local_id(0)] = bytes[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  bytes[get_global_id(0)] = shared[get_local_size(0) - 1 - get_local_id(0)];
}
