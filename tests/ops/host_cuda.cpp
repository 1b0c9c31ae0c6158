// Runs segment_mean.cu on a CPU: the threads of a block are coroutines that take turns at __syncthreads.
#include <ucontext.h>

#include <cstring>
#include <string>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x, y; } blockIdx, threadIdx;
static ucontext_t scheduler, *running;
static void __syncthreads() { swapcontext(running, &scheduler); }
static float __uint_as_float(unsigned x) { float y; std::memcpy(&y, &x, 4); return y; }
static unsigned __float_as_uint(float x) { unsigned y; std::memcpy(&y, &x, 4); return y; }

#include "segment_mean.cu"

float widen(Half x) { _Float16 y; std::memcpy(&y, &x, 2); return y; }
void narrow(float x, Half& y) { _Float16 z = x; std::memcpy(&y, &z, 2); }

using Kernel = void (*)(void*, void*, void*, long long, long long, long long);
static Kernel kernel;
static long long* arguments;
static void thread() {
    kernel((void*)arguments[0], (void*)arguments[1], (void*)arguments[2], arguments[3], arguments[4], arguments[5]);
}

extern "C" void launch(const char* name, unsigned grid_x, unsigned grid_y, unsigned lanes, unsigned warps, long long* given) {
#define OFFER(...) if (std::string(name) == #__VA_ARGS__) kernel = (Kernel)__VA_ARGS__;
    KERNELS
    arguments = given;
    const unsigned count = lanes * warps, stack = 1 << 14;
    std::vector<ucontext_t> threads(count);
    std::vector<char> stacks(count * stack);
    for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
        for (blockIdx.y = 0; blockIdx.y < grid_y; ++blockIdx.y) {
            for (unsigned i = 0; i < count; ++i) {
                getcontext(&threads[i]);
                threads[i].uc_stack = {&stacks[i * stack], 0, stack};
                threads[i].uc_link = &scheduler;
                makecontext(&threads[i], thread, 0);
            }
            // The forward kernel has one barrier, and so two phases.
            for (int phase = 0; phase < (std::strstr(name, "forward") ? 2 : 1); ++phase)
                for (unsigned i = 0; i < count; ++i) {
                    threadIdx = {i % lanes, i / lanes};
                    swapcontext(&scheduler, running = &threads[i]);
                }
        }
}
