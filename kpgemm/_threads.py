"""Shows the thread pool to threadpoolctl, as one more BLAS."""

import threadpoolctl


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = "blas"
    internal_api = "kpgemm"
    filename_prefixes = ("_native.abi3",)
    check_symbols = ("kp_pool_get_threads",)

    def get_num_threads(self) -> int:
        return int(self.dynlib.kp_pool_get_threads())

    def set_num_threads(self, num_threads: int) -> None:
        self.dynlib.kp_pool_set_threads(num_threads)

    def get_version(self) -> None:
        return None


def register() -> None:
    threadpoolctl.register(_Controller)
