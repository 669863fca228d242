// The direct method with a thread for each path, in float64 on cuRAND. "model.h" holds the network.
// Prints the best time in seconds, and writes each path's middle row to the file that is named.
#include <chrono>
#include <cstdio>
#include <vector>
#include <curand_kernel.h>
#include "model.h"

__global__ void paths(double *records) {
    const long path = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (path >= N_PATHS) return;
    curandStatePhilox4_32_10_t generator;
    curand_init(1, path, 0, &generator);
    double x[N_SPECIES] = INITIAL, time = 0;
    for (int row = 0; row < N_TIMES;) {
        double sums[N_REACTIONS] = LAWS;
        for (int j = 1; j < N_REACTIONS; j++) sums[j] += sums[j - 1];
        const double2 uniform = curand_uniform2_double(&generator);
        const double total = sums[N_REACTIONS - 1];
        time = total > 0 ? time - log(uniform.x) / total : INFINITY;
        for (; row < N_TIMES && row * (UNTIL / (N_TIMES - 1)) < time; row++)
            for (int i = 0; i < N_SPECIES; i++) records[(path * N_TIMES + row) * N_SPECIES + i] = x[i];
        const double target = uniform.y * total;
        FIRE
    }
}

int main(int, char **arguments) {
    const size_t row_bytes = N_SPECIES * sizeof(double);
    double *records, best = INFINITY;
    if (cudaMalloc(&records, N_PATHS * N_TIMES * row_bytes)) return 1;
    for (int repeat = 0; repeat < 5; repeat++) {
        const auto start = std::chrono::steady_clock::now();
        paths<<<(N_PATHS + 127) / 128, 128>>>(records);
        if (cudaGetLastError() || cudaDeviceSynchronize()) return 1;
        best = fmin(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::vector<double> middles(N_PATHS * N_SPECIES);
    cudaMemcpy2D(middles.data(), row_bytes, records + N_TIMES / 2 * N_SPECIES, N_TIMES * row_bytes, row_bytes,
                 N_PATHS, cudaMemcpyDeviceToHost);
    FILE *file = fopen(arguments[1], "wb");
    fwrite(middles.data(), row_bytes, N_PATHS, file);
    printf("%.9g\n", best);
    return fclose(file);
}
