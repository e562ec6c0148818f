/* Runs the kernel without Python, so that it can be built for another processor.
 *
 * Arguments: a dtype code, and eps for the light pass or else -1. It reads the elements from its input, and writes
 * `Sums` and then the sketch. */
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

int main(int count, char **arguments) {
    static uint64_t data[1 << 20];
    static Totals totals;
    float sketch[SKETCH] = {0};
    if (count != 3) return 2;
    const double eps = atof(arguments[2]);
    const Task task = {(Dtype)atoi(arguments[1]), eps >= 0, eps >= 0 ? eps : 0};
    const int64_t size = (int64_t)fread(data, (size_t)ITEM_SIZE[task.dtype], sizeof data / 8, stdin);
    const Kernel *kernel = prepare_kernels();
    Cursor cursor;
    start(&cursor, data, ITEM_SIZE[task.dtype]);
    add_axis(&cursor, size, 1);
    kernel->add_tiles(&totals, &cursor, 0, (size + TILE - 1) / TILE, task);
    if (!task.light) kernel->mix_columns(sketch, &totals, size);
    fwrite(&totals.sums, sizeof totals.sums, 1, stdout);
    fwrite(sketch, sizeof sketch, 1, stdout);
    return 0;
}
