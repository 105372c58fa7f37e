/* The threads lent to NumPy callers, who have no host to borrow from. */
#ifndef KPGEMM_BINDINGS_PYTHON_POOL_H
#define KPGEMM_BINDINGS_PYTHON_POOL_H

#include "kpgemm.h"

/* An executor of up to `threads` threads (0: the limit), and no more than the caller's CPUs. */
kp_executor kp_pool_executor(size_t threads);

/* The CPUs whose time the container grants. No executor has more threads. */
void kp_pool_set_quota(size_t cpus);

/* Exported for threadpoolctl. The limit starts from OMP_NUM_THREADS. */
KP_API int kp_pool_get_threads(void);
KP_API void kp_pool_set_threads(int threads);

#endif
