/* The tensors that C can read. */
#pragma once

enum { MAX_DIMS = 64 };
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, UINT8, DTYPE_COUNT } Dtype; /* as in host.py */
static const int ITEM_SIZE[DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 1};
