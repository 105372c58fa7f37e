/* Running one tagged node. */
#ifndef KPGEMM_ONNXRUNTIME_KERNEL_H
#define KPGEMM_ONNXRUNTIME_KERNEL_H

#include "ort.h"

OrtStatus *kp_ort_create_kernel(const OrtCustomOp *type, const OrtApi *api,
                                const OrtKernelInfo *info, void **created);

OrtStatus *kp_ort_compute(void *state, OrtKernelContext *context);

void kp_ort_destroy_kernel(void *state);

/* Fails if a program has overridden one of the guard's inputs; see
 * annc_opt/formats/onnx/io/overrides.py. That is all its work, so it makes no kernel. */
OrtStatus *kp_ort_check_guard(const OrtCustomOp *type, const OrtApi *api, const OrtKernelInfo *info,
                              void **created);

#endif
