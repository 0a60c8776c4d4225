extern "C" __global__ void tick(unsigned *count) { ++*count; }
