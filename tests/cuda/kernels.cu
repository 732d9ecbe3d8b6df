// The kernel of docs/devices.md, and one that outlasts a timeout.
extern "C" __global__ void twice(float *x) { x[blockIdx.x * 256 + threadIdx.x] *= 2; }

extern "C" __global__ void linger() {
    for (int i = 0; i < 5000; i++) __nanosleep(1000000);
}
