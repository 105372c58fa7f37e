/* SLOT(position in OrtApi, result, name, parameters...). From KP_ORT_NEWER_SLOTS on, an older
 * ONNX Runtime leaves them NULL. */
SLOT(0, OrtStatus *, CreateStatus, OrtErrorCode, const char *)
SLOT(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **)
SLOT(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *)
SLOT(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *)
SLOT(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **)
SLOT(57, OrtStatus *, CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo **)
SLOT(58, OrtStatus *, SetTensorElementType, OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType)
SLOT(59, OrtStatus *, SetDimensions, OrtTensorTypeAndShapeInfo *, const int64_t *, size_t)
SLOT(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *,
     ONNXTensorElementDataType *)
SLOT(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *)
SLOT(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t)
SLOT(63, OrtStatus *, GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo *, const char **,
     size_t)
SLOT(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **)
SLOT(87, OrtStatus *, KernelInfoGetAttribute_string, const OrtKernelInfo *, const char *, char *,
     size_t *)
SLOT(88, OrtStatus *, KernelContext_GetInputCount, const OrtKernelContext *, size_t *)
SLOT(89, OrtStatus *, KernelContext_GetOutputCount, const OrtKernelContext *, size_t *)
SLOT(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **)
SLOT(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t,
     OrtValue **)
SLOT(93, void, ReleaseStatus, OrtStatus *)
SLOT(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *)
SLOT(130, OrtStatus *, AddSessionConfigEntry, OrtSessionOptions *, const char *, const char *)
SLOT(232, OrtStatus *, KernelInfo_GetInputName, const OrtKernelInfo *, size_t, char *, size_t *)
SLOT(237, OrtStatus *, HasSessionConfigEntry, const OrtSessionOptions *, const char *, int *)
SLOT(244, OrtStatus *, KernelInfo_GetNodeName, const OrtKernelInfo *, char *, size_t *)
SLOT(249, OrtStatus *, KernelInfoGetConstantInput_tensor, const OrtKernelInfo *, size_t, int *,
     const OrtValue **)
SLOT(268, OrtStatus *, ShapeInferContext_GetInputTypeShape, const OrtShapeInferContext *, size_t,
     OrtTensorTypeAndShapeInfo **)
SLOT(269, OrtStatus *, ShapeInferContext_GetAttribute, const OrtShapeInferContext *, const char *,
     const OrtOpAttr **)
SLOT(270, OrtStatus *, ShapeInferContext_SetOutputTypeShape, const OrtShapeInferContext *, size_t,
     const OrtTensorTypeAndShapeInfo *)
SLOT(271, OrtStatus *, SetSymbolicDimensions, OrtTensorTypeAndShapeInfo *, const char **, size_t)
SLOT(272, OrtStatus *, ReadOpAttr, const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *)
SLOT(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *,
     void (*)(void *, size_t), size_t, size_t, void *)
SLOT(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, const OrtValue *,
     ONNXTensorElementDataType *, const int64_t **, size_t *)
