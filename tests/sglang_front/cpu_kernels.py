"""Stands in for `sgl_kernel`, whose CPU build is not published. Import this before SGLang.

Without AMX, SGLang has plain torch for nearly everything. The kernels that it only imports fail if they are called.
"""

import sys
import types


class _Kernels(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name}")

        return missing


sys.modules.update({name: _Kernels(name) for name in ("sgl_kernel", "sgl_kernel.mamba")})
