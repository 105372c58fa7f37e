// The part of TensorFlow's C API that we use. A test checks it against the installed headers.
KP_TF(TF_NewStatus, TF_Status *())
KP_TF(TF_DeleteStatus, void(TF_Status *))
KP_TF(TF_SetStatus, void(TF_Status *, TF_Code, const char *))
KP_TF(TF_GetCode, TF_Code(const TF_Status *))

KP_TF(TF_DeleteTensor, void(TF_Tensor *))
KP_TF(TF_TensorType, TF_DataType(const TF_Tensor *))
KP_TF(TF_NumDims, int(const TF_Tensor *))
KP_TF(TF_Dim, int64_t(const TF_Tensor *, int))
KP_TF(TF_TensorData, void *(const TF_Tensor *))

KP_TF(TF_NewKernelBuilder,
      TF_KernelBuilder *(const char *, const char *, void *(*)(TF_OpKernelConstruction *),
                         void (*)(void *, TF_OpKernelContext *), void (*)(void *)))
KP_TF(TF_RegisterKernelBuilderWithKernelDef,
      void(const char *, const char *, TF_KernelBuilder *, TF_Status *))

KP_TF(TF_OpKernelConstruction_GetAttrString,
      void(TF_OpKernelConstruction *, const char *, char *, size_t, TF_Status *))
KP_TF(TF_OpKernelConstruction_GetAttrSize,
      void(TF_OpKernelConstruction *, const char *, int32_t *, int32_t *, TF_Status *))
KP_TF(TF_OpKernelConstruction_GetName, TF_StringView(TF_OpKernelConstruction *))
KP_TF(TF_OpKernelConstruction_Failure, void(TF_OpKernelConstruction *, TF_Status *))

KP_TF(TF_NumInputs, int(TF_OpKernelContext *))
KP_TF(TF_NumOutputs, int(TF_OpKernelContext *))
KP_TF(TF_GetInput, void(TF_OpKernelContext *, int, TF_Tensor **, TF_Status *))
KP_TF(TF_AllocateOutput, TF_Tensor *(TF_OpKernelContext *, int, TF_DataType, const int64_t *, int,
                                     size_t, TF_Status *))
KP_TF(TF_OpKernelContext_Failure, void(TF_OpKernelContext *, TF_Status *))
