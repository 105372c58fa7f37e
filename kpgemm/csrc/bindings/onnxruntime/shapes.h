/* Shape inference, without which ONNX Runtime loses its own fusions after a tagged node. */
#ifndef KPGEMM_ONNXRUNTIME_SHAPES_H
#define KPGEMM_ONNXRUNTIME_SHAPES_H

#include "ort.h"

/* Claims nothing where it is unsure. Faults are left for the kernel to report. */
OrtStatus *kp_ort_infer_shape(const OrtCustomOp *type, OrtShapeInferContext *context);

#endif
