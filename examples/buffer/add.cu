extern "C" __global__ void add(unsigned char *bytes, int amount) { bytes[blockIdx.x] += amount; }
